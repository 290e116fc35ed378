"""A user's own map-style dataset, such as a `torch.utils.data.Dataset`."""
