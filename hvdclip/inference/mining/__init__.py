"""`hvdclip mine`: finds hard negatives for pairs of texts."""
