"""The frozen plan for a step: how it is chosen, and how it is printed."""
