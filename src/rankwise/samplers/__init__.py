"""torch samplers that are independent of the rank. When sharded, each rank computes only its own shard."""

from .mixture import MixtureSampler
from .shuffle import ShuffleSampler
from .token_batch import TokenBatchSampler
from .weighted import WeightedSampler

__all__ = ["MixtureSampler", "ShuffleSampler", "TokenBatchSampler", "WeightedSampler"]
