"""From a dataset to its features: shared among workers, elastic and cached."""
