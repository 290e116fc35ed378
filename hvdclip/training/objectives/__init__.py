"""What the trainer minimises, one objective a module."""
