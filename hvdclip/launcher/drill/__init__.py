"""`hvdclip drill`: the same run with and without faults, compared."""
