"""Random-access datasets, the keyed sample order, decoding and loading."""
