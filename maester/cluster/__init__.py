"""Running jobs under SLURM: submitting, requeueing, status, preflight and sweeps."""
