"""Checkpoints: their tensors, index, manifest and state, and the store that keeps them whole."""
