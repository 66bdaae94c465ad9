"""What everything else builds on: dtypes, shapes, layouts, and dealing with files and processes. It knows no Tensor."""
