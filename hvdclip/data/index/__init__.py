"""The index that gives random access to a dataset's samples, and its cache."""
