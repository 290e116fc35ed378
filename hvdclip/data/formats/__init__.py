"""The formats of data on disk: each is one module here, and one line in `registry`."""
