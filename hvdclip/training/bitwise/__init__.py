"""`--bitwise`: steps whose every bit is the same for any number of workers."""
