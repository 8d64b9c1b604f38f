"""Whether rows, positions or padding meet in a call: a table, a trial, and the verdict."""
