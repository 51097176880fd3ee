"""Iterable datasets.

An epoch is the sequence of batches that torch's DataLoader yields in one process with
`num_workers=num_logical_workers`, and each step is its next `world_size` batches.

Each logical worker runs on one rank. A round is one batch from each logical worker that has not ended. The ranks
report where their logical workers end, so that all compute the same schedule. A rank that holds several batches of a
step transfers the surplus to the ranks that hold none.
"""
