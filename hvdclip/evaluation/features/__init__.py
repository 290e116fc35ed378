"""From a data set to its features: shared among workers, elastic and cached."""
