"""`"auto"`: the largest micro-batch that fits."""
