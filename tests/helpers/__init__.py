"""What more than one test file uses. No test file imports another."""
