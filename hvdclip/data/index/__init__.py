"""The index that gives random access to a data set's samples, and its cache."""
