"""What each framework supplies, with the defaults that they share."""
