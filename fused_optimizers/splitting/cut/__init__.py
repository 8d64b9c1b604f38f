"""Cut calls: a call as a pure function, which runs in micro-batches and again for its gradient."""
