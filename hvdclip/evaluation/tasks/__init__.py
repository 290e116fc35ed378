"""The tasks of `hvdclip eval`, one a module."""
