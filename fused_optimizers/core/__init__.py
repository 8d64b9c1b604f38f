"""The window and the update. Nothing here knows of models or files."""
