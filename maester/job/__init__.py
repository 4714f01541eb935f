"""A job's folder on disk: its paths, identity and history."""
