"""All that touches a `keras.Model`."""
