"""The ways in which a plain decoder is spread over ranks. `parallelize.py` applies them."""
