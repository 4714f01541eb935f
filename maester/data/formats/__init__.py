"""The kinds of data file. Each has a reader, which describes a file and reads chunks of it."""
