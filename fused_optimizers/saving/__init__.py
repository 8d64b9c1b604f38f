"""Saves and loads an optimizer's state, and converts it to and from stock optimizers."""
