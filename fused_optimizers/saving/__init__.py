"""The saved state, and conversion to and from other optimizers."""
