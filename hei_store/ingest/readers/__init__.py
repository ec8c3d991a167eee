"""A file's bytes as a `Document`, for each kind of file. Converters load on first use."""
