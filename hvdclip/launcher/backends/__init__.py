"""How a worker's process is started on its host."""
