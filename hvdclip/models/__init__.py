"""One two-tower interface over the model libraries."""
