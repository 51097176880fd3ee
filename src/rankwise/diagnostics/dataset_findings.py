"""Findings about the dataset, which the indices alone do not reveal."""

from collections.abc import Iterator

from ..distributed.dataset_advice import SAME_SPLIT_ADVICE, SHARDED_DATASET_ADVICE
from .report_entries import Finding
from .traces import RankTrace


def iter_dataset_findings(rank_traces: list[RankTrace]) -> Iterator[Finding]:
    loader_info = rank_traces[0].loader_info
    if loader_info.unreachable_samples_message:
        yield Finding(
            "uncovered",
            "Some samples are unreachable",
            f"{loader_info.unreachable_samples_message}.",
            "The sampler requires one value per sample, not one per class.",
            "weights = class_weights[labels]  # one weight, or length, per sample of the dataset",
        )
    rank_checksums = [trace.sample_checksums for trace in rank_traces if trace.sample_checksums]
    if not rank_checksums:
        return
    if load_error := next((checksums.load_error for checksums in rank_checksums if checksums.load_error), None):
        yield Finding("unloaded", "Samples were not compared", f"The dataset could not be loaded ({load_error}).")
        return
    expected = rank_checksums[0].by_index
    for rank, checksums in enumerate(rank_checksums):
        mismatched_paths = [
            path
            for index, field_checksums in expected.items()
            for path, checksum in sorted(field_checksums.items())
            if checksums.by_index.get(index, {}).get(path, checksum) != checksum
        ]
        if mismatched_paths:
            yield _build_sample_mismatch_finding(mismatched_paths[0], rank, is_sharded=loader_info.is_sharded)
            return
    if expected and not any(expected.values()):
        yield Finding("unloaded", "Samples were not compared", "They differ between two loads with the same seed.")


def _build_sample_mismatch_finding(path: str, rank: int, *, is_sharded: bool) -> Finding:
    detail = f"{path} differs between rank 0 and rank {rank}, although both loaded it with the same seed."
    if not is_sharded:
        detail += " Equal indices may be distinct samples. A rankwise loader for such a dataset needs num_replicas=1."
        return Finding("own-data", "Each rank has its own dataset", detail)
    return Finding(
        "different-data",
        "An index refers to different samples on different ranks",
        detail,
        "The dataset shuffles, splits or lists its rows differently on each rank, so the shards overlap. "
        f"{SAME_SPLIT_ADVICE} {SHARDED_DATASET_ADVICE}",
        "rows = sorted(rows); random.Random(0).shuffle(rows)  # where the dataset is built",
    )
