"""Random-access sources, the keyed sample order, decoding and loading."""
