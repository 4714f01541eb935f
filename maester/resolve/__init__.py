"""Turns a `Config` into a `RunSpec`: all that is decided and checked before a model has memory.

`run.py` has the pass. Nothing here writes to the job's folder.
"""
