"""LoaderCoordinator, the object behind each loader or distributed sampler, and its view of the caller."""
