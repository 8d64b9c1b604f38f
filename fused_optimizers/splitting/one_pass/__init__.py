"""One pass: the loop over the micro-batches, the step on each, and their sum."""
