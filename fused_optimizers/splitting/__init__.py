"""`split_batches`: a Keras step stays the large batch, and is cut into micro-batches inside."""
