"""The files of an output directory. A file gets its final name only when it is complete, and never changes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RankwiseError
from .manifest import Manifest, parse_manifest
from .result_file import FileContents, write_result_file

MANIFEST_NAME = "rankwise-results.json"
_RESULT_FILE_PATTERN = "results-*.safetensors"
_STAGING_DIRECTORY_NAME = ".rankwise-staging"


class ResultDirectory:
    def __init__(self, output_directory: Any) -> None:
        if not isinstance(output_directory, (str, os.PathLike)):
            raise TypeError(f"output_directory must be a path, but got {output_directory!r:.60}")
        if "://" in os.fspath(output_directory):
            raise ValueError(f"output_directory must be on a mounted file system, but got the URL {output_directory!r}")
        self.path = Path(output_directory).absolute()
        self._staging_path = self.path / _STAGING_DIRECTORY_NAME

    def list_result_files(self) -> list[Path]:
        return sorted(self.path.glob(_RESULT_FILE_PATTERN))

    def read_manifest(self) -> Manifest | None:
        """Return None if no job has used the directory."""
        path = self.path / MANIFEST_NAME
        try:
            return parse_manifest(path.read_bytes(), path)
        except FileNotFoundError:
            if result_paths := self.list_result_files():
                raise RankwiseError(
                    f"{self.path} has {result_paths[0].name} but no {MANIFEST_NAME}, so it is damaged or was written "
                    "by another job. Restore that file, or write to a new output_directory."
                ) from None
            return None
        except OSError as error:
            raise RankwiseError(f"cannot read output_directory={str(self.path)!r}: {error}") from error

    def create_manifest(self, manifest: Manifest) -> None:
        """Keep a manifest that another job has created in the meantime."""
        path = self.path / MANIFEST_NAME
        with self._stage_file(self.path) as temporary_path:
            temporary_path.write_bytes(manifest.serialize())
            _flush_to_disk(temporary_path)
            try:
                os.link(temporary_path, path)
            except OSError:  # It exists, or the file system has no hard links.
                if not path.exists():
                    temporary_path.rename(path)

    def commit_results(self, job_id: str, contents: FileContents) -> None:
        first_position = np.append(contents.samples.positions, contents.failed_samples.positions).min()
        with self._stage_file(self._staging_path) as temporary_path:
            write_result_file(temporary_path, job_id, contents)
            _flush_to_disk(temporary_path)
            file_id = f"{first_position:012d}-{uuid.uuid4().hex[:12]}"
            temporary_path.rename(self.path / _RESULT_FILE_PATTERN.replace("*", file_id))

    def delete_staged_files(self) -> None:
        """Delete what killed ranks were writing."""
        for path in self._staging_path.glob("*"):
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def _stage_file(self, parent_path: Path) -> Iterator[Path]:
        temporary_path = parent_path / f".{uuid.uuid4().hex}.tmp"
        try:
            parent_path.mkdir(parents=True, exist_ok=True)
            yield temporary_path
        except OSError as error:
            raise RankwiseError(
                f"cannot write to output_directory={str(self.path)!r}: {error}. The committed results are intact. "
                "Free some space or correct the permissions, and run the job again."
            ) from error
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def _flush_to_disk(path: Path) -> None:
    """Otherwise a power failure could leave the final name without the data."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def require_equal_tree_specs(first: tuple[Path, Any], second: tuple[Path, Any]) -> None:
    """Each argument is a result file and its tree spec."""
    if first[1] != second[1]:
        raise RankwiseError(
            f"{first[0]} has {first[1]}, but {second[0].name} has {second[1]}. Every rank must write the same "
            "structure, dtypes and row shapes; for rows of unequal shape pass lists. Write to a new output_directory."
        )
