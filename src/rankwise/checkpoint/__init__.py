"""The format of a saved state."""
