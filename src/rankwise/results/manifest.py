"""The manifest, which identifies the job that a result directory belongs to. docs/inference.md describes its keys."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..distributed.dataset_check import DatasetFingerprint
from ..errors import RankwiseError
from ..utils.hashing import hash_values

CURRENT_FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    sample_count: int
    stream_checksum: int  # Of the samples' dataset keys, in order.
    seed: int
    epoch: int
    dataset_size: int | None
    dataset_fingerprint: DatasetFingerprint

    def _to_fields(self) -> dict[str, Any]:
        fingerprint = {
            path: entry if isinstance(entry, int) else [entry[0], entry[1].hex()]
            for path, entry in self.dataset_fingerprint.items()
        }
        return {
            "format": CURRENT_FORMAT,
            "num_samples": self.sample_count,
            "stream_checksum": self.stream_checksum,
            "seed": self.seed,
            "epoch": self.epoch,
            "dataset_size": self.dataset_size,
            "dataset_fingerprint": fingerprint,
        }

    @cached_property
    def job_id(self) -> str:
        """The checksum of the manifest, which each result file repeats."""
        return f"{hash_values(json.dumps(self._to_fields(), sort_keys=True)):016x}"

    def serialize(self) -> bytes:
        return json.dumps({"job_id": self.job_id, **self._to_fields()}, indent=1).encode() + b"\n"


def parse_manifest(data: bytes, path: Path) -> Manifest:
    try:
        fields = json.loads(data)
        if fields["format"] > CURRENT_FORMAT:
            raise RankwiseError(
                f"{path} has format {fields['format']}, but this release reads up to {CURRENT_FORMAT}; upgrade rankwise"
            )
        fingerprint: DatasetFingerprint = {
            name: entry if isinstance(entry, int) else (entry[0], bytes.fromhex(entry[1]))
            for name, entry in fields["dataset_fingerprint"].items()
        }
        names = ("num_samples", "stream_checksum", "seed", "epoch", "dataset_size")
        manifest = Manifest(*(fields[name] for name in names), dataset_fingerprint=fingerprint)  # type: ignore[misc]
        if manifest.job_id != fields["job_id"] or fields["format"] != CURRENT_FORMAT:
            raise ValueError("its job_id does not match its other values")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RankwiseError(
            f"{path} is damaged ({type(error).__name__}: {error}). Restore it, or write to a new output_directory."
        ) from error
    return manifest
