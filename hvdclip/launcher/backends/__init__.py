"""Where a job's hosts come from, and how the agent is started on each."""
