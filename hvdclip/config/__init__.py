"""Settings, as frozen dataclasses. Nothing here imports a heavy library."""
