import pytest


def slow(*values):
    """A case that CI leaves out. Others that it runs take the same code."""
    return pytest.param(*values, marks=pytest.mark.slow)
