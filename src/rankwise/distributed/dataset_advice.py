"""The fixes for datasets that differ between ranks. `rankwise check` imports them without importing torch."""

SHARDED_DATASET_ADVICE = (
    "If each rank's dataset is already a separate shard, pass num_replicas=1, and neither group= nor rank=."
)
SAME_ORDER_ADVICE = (
    "Sort the rows, as in sorted(os.listdir(directory)), or shuffle them with the same seed on every rank."
)
SAME_SPLIT_ADVICE = "Use the same split on every rank: pass generator=torch.Generator().manual_seed(0) to random_split."
