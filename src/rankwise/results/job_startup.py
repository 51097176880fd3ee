"""The start-up of a ResultWriter, in which the ranks agree on the job and on its committed results.

Each step ends with a collective that shares its errors, so either all ranks raise or none does. No rank commits before
every rank has listed the directory, and nothing in the directory changes before the job is known to be the same.
"""

import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..distributed.dataset_check import find_dataset_mismatch
from ..distributed.mismatch_errors import format_dataset_mismatch
from ..errors import RanksDisagreeError, RankwiseError
from .collectives import ByteExchange
from .manifest import Manifest
from .position_ranges import PositionRanges, find_ranges, merge_ranges
from .result_directory import MANIFEST_NAME, ResultDirectory, require_equal_tree_specs
from .result_file import open_result_file

_FIELD_NAMES = {  # As error messages name them, in the order of comparison.
    "dataset_size": "len(dataset)",
    "seed": "seed",
    "epoch": "epoch",
    "sample_count": "the number of samples in the epoch",
    "stream_checksum": "the checksum of the sampler's indices",
}


class JobStartup:
    def __init__(self, directory: ResultDirectory, group: Any) -> None:
        """`group` is None if there is only one rank."""
        self._directory, self._exchange = directory, ByteExchange(group, "ResultWriter") if group else None
        self._rank: int = group.rank() if group else 0
        self._world_size: int = group.size() if group else 1

    def _run_step[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function`, and return each rank's value."""
        if self._exchange is None:
            return [function()]
        local_error = None
        local_outcome: Any
        try:
            local_outcome = function(), None
        except Exception as error:
            local_error, local_outcome = error, (None, (str(error), isinstance(error, RanksDisagreeError)))
        remote_outcomes = self._exchange.all_gather_objects(self._exchange.serialize_object(local_outcome))
        if local_error:
            raise local_error
        outcomes = [outcome or local_outcome for outcome in remote_outcomes]
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                message, is_disagreement = failure
                error_type = RanksDisagreeError if is_disagreement else RankwiseError
                raise error_type(f"ResultWriter could not start on rank {rank}: {message}")
        return [value for value, _ in outcomes]

    def read_manifest(self) -> Manifest | None:
        """Only rank 0 reads it. On the other nodes, NFS would cache that it does not exist yet."""
        return self._run_step(lambda: None if self._rank else self._directory.read_manifest())[0]

    def find_committed_results(self, manifest: Manifest | None, *, retry_failed: bool) -> tuple[PositionRanges, Any]:
        """Return the positions that need no work, and the results' tree spec. Each rank reads a part of the files."""
        if manifest is None:
            return merge_ranges([]), None

        def scan_files() -> tuple[PositionRanges, list[tuple[Path, Any]]]:
            range_sets, tree_specs = [], list[tuple[Path, Any]]()
            for path in self._directory.list_result_files():
                if zlib.crc32(path.name.encode()) % self._world_size == self._rank:
                    with open_result_file(path, manifest.job_id) as file:
                        range_sets.append(find_ranges(file.read_samples().positions))
                        if not retry_failed:
                            range_sets.append(find_ranges(file.read_samples(is_failed=True).positions))
                        tree_specs[1:] = [(path, file.read_tree_spec())]
                    require_equal_tree_specs(tree_specs[0], tree_specs[-1])
            return merge_ranges(range_sets), tree_specs[:1]

        scans = self._run_step(scan_files)
        tree_specs = [entry for _, entries in scans for entry in entries]
        for entry in tree_specs:
            require_equal_tree_specs(tree_specs[0], entry)
        return merge_ranges(ranges for ranges, _ in scans), tree_specs[0][1] if tree_specs else None

    def claim_directory(
        self,
        describe_job: Callable[[], Manifest],
        saved_manifest: Manifest | None,
        dataset: Any,
        *,
        verify_dataset: bool,
    ) -> Manifest:
        """Verify that all ranks and `saved_manifest` describe one job. Return the manifest, which is created if new."""
        manifests = self._run_step(describe_job)
        manifest = saved_manifest or manifests[0]

        def verify_job() -> None:
            _require_equal_on_ranks(
                manifests[0], manifests[self._rank], self._rank, dataset if verify_dataset else None
            )
            if saved_manifest and self._rank == 0:
                self._require_same_job(saved_manifest, manifests[0], verify_dataset=verify_dataset)

        def prepare_directory() -> None:
            if self._rank == 0:
                self._directory.delete_staged_files() if saved_manifest else self._directory.create_manifest(manifest)

        def verify_directory() -> None:
            if (visible_manifest := self._directory.read_manifest()) is None:
                raise RankwiseError(
                    f"rank {self._rank} does not see the {MANIFEST_NAME} of rank 0 in {self._directory.path}. Pass the "
                    "same output_directory on every rank, on a file system that all nodes share."
                )
            if visible_manifest != manifest:
                raise self._create_other_job_error("job_id", visible_manifest.job_id, manifest.job_id)

        for step in (verify_job, prepare_directory, verify_directory):
            self._run_step(step)
        return manifest

    def _require_same_job(self, saved: Manifest, current: Manifest, *, verify_dataset: bool) -> None:
        if name := _find_different_field(saved, current):
            advice = {
                "seed": f"pass seed={saved.seed} or no seed",
                "epoch": f"call loader.set_epoch({saved.epoch})",
            }.get(name, "build the dataset and sampler as it did; a sampler that cannot be seeded cannot resume")
            raise self._create_other_job_error(_FIELD_NAMES[name], getattr(saved, name), getattr(current, name), advice)
        mismatch = find_dataset_mismatch(None, current.dataset_fingerprint, saved.dataset_fingerprint)
        if mismatch and verify_dataset:
            advice = "pass verify_dataset=False if the samples are the same, as after moving their files"
            raise self._create_other_job_error(mismatch.path, "one set of values", "another", advice)

    def _create_other_job_error(self, name: str, saved: Any, current: Any, advice: str = "") -> RankwiseError:
        return RankwiseError(
            f"output_directory={str(self._directory.path)!r} was written by another job: {name} was {saved}, but here "
            f"it is {current}. Nothing was changed. Pass a new output_directory."
            + (f" To continue that job, {advice}." if advice else "")
        )


def _find_different_field(first: Manifest, second: Manifest) -> str | None:
    return next((name for name in _FIELD_NAMES if getattr(first, name) != getattr(second, name)), None)


def _require_equal_on_ranks(first: Manifest, local: Manifest, rank: int, dataset: Any) -> None:
    """`first` is rank 0's. As in a loader's own check, different rows only warn: they may be rank-local paths."""
    if name := _find_different_field(first, local):
        raise RanksDisagreeError(
            f"ranks disagree: {_FIELD_NAMES[name]} is {getattr(first, name)} on rank 0, but {getattr(local, name)} on "
            f"rank {rank}. Build the same dataset and sampler on every rank."
        )
    if dataset is not None:
        mismatch = find_dataset_mismatch(dataset, local.dataset_fingerprint, first.dataset_fingerprint)
        if mismatch and mismatch.cause != "rows":
            raise RanksDisagreeError(format_dataset_mismatch(rank, 0, mismatch))
        if mismatch:
            warnings.warn(format_dataset_mismatch(rank, 0, mismatch), stacklevel=1)
