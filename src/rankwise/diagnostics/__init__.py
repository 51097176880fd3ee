"""`rankwise check`: report the indices that each rank receives from any loader.

Only the child processes import torch, so that the command starts quickly.
"""

from collections.abc import Callable
from typing import Any

from .config import CheckConfig
from .errors import CheckError
from .launcher import collect_traces
from .report import Report
from .report_builder import build_report
from .report_entries import Finding
from .traces import RankDisagreement

__all__ = ["CheckError", "Finding", "Report", "check"]


def check(
    make_loader: Callable[[], Any] | str,
    world_size: int = 2,
    epochs: int = 2,
    *,
    max_steps: int | None = None,
    timeout: float = 60,
    progress: Callable[[str], None] | None = None,
) -> Report:
    """Call `make_loader` on `world_size` CPU ranks and in a single reference process, and compare their indices.

        assert rankwise.check(make_loader, world_size=4).ok

    A callable runs in forked processes. "file.py:function" or "module:function" runs in new interpreters.
    `max_steps` truncates each epoch. `timeout` is the number of seconds that the ranks may make no progress.
    `progress` receives status messages. Raises CheckError if the check cannot run.
    """
    config = CheckConfig.from_arguments(make_loader, world_size, epochs, max_steps, timeout)
    traces = collect_traces(config, progress or (lambda status: None))
    if isinstance(traces, RankDisagreement):
        cause = "rankwise raised RanksDisagreeError, as it would in training."
        finding = Finding("ranks-disagree", "The ranks disagree", traces.message, cause)
        return Report(config.target_name, config.world_size, config.epochs, [finding])
    *rank_traces, reference_trace = traces
    return build_report(config, rank_traces, reference_trace)
