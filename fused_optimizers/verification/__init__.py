"""`verify`: find out whether a model's micro-batches give the large batch's gradient."""
