"""`trim_padding`: each micro-batch runs at about its own width."""
