"""Image and audio encoders without a text tower: the baselines of a probe."""
