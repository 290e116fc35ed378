"""The layouts of data on disk. Each opens its files as a `Dataset`."""
