"""Rank discovery, seed synchronization and consistency checks between ranks."""
