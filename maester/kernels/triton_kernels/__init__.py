"""Maester's own Triton kernels, each with the function that launches it.

Importing one of these modules imports Triton, so callers do that only once `has_triton` says that
the device can run them. Each kernel's plain form is beside its caller, in the package above.
"""
