"""The `fused-optimizers` command: training from a config file."""
