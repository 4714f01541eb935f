"""What a job tells about itself: lines, metrics, FLOP counts and profiles."""
