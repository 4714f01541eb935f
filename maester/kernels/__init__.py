"""The hot operations: one function each, which picks the best way for its device."""
