"""Ranks, their mesh, and the ways in which a plain decoder is spread over it."""
