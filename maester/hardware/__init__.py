"""What the device is, and what it can do."""
