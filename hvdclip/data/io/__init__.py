"""Bytes by path or by URL: local and remote storage, retries, read-ahead and tar members."""
