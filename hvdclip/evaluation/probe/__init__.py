"""Linear probes, MLP heads and fine-tuning."""
