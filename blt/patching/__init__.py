"""Where patches end."""
