"""Everything that can be checked before a model is built. Nothing here writes to the job folder."""
