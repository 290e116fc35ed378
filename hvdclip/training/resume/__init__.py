"""Whether a job starts a run or continues one, and what must not change if it continues."""
