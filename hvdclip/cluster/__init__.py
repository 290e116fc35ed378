"""Installing Horovod, and starting and supervising workers."""
