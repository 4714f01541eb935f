"""The kinds of data file. Each has a reader, which describes a file and reads pieces of it."""
