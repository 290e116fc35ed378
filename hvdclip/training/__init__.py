"""The one trainer. It is handed its objective and its evaluators."""
