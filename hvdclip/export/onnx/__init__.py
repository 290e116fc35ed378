"""`export --format onnx`: a graph for each tower, with its preprocessing beside it."""
