"""CSV, TSV, JSON lines and Parquet: a row for each sample."""
