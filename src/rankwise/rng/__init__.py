"""Seeds, and access to the state of each type of RNG."""
