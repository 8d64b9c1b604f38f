"""`positions`: the model's head, the loss and the metrics, on a few positions at a time."""
