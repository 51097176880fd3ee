"""The components of a `Report`. Their field names are keys in `Report.to_json()`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A defect of the loader, or an informational note if `cause` is empty."""

    code: str
    title: str
    detail: str  # The observed values.
    cause: str = ""
    fix: str = ""  # A suggested line of code.


@dataclass(frozen=True)
class CoverageChart:
    """One epoch, with a row per rank. A cell is "#" (new samples), "x" (repeats), "p" (padding) or "." (no step)."""

    epoch: int
    steps_per_cell: int
    rows: list[str]
    steps: list[int]  # Per rank.
    samples: list[int]  # Per rank.
    single_steps: int  # In the reference process.
    single_samples: int  # In the reference process.
