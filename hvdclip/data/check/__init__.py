"""`hvdclip check`: a summary and a preview of a dataset."""
