"""Argument validation, hashing, checksums, pickling and wait logging. Any other package may import these."""
