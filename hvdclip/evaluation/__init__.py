"""Features, metrics, tasks and probes, shared among workers."""
