"""What a job will need, worked out from its config: memory, traffic, and a layout that fits."""
