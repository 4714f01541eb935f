"""How each trainer is started on a job. Each runs in its own environment."""
