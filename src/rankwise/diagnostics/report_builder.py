"""Build the report from the traces of all processes."""

import numpy as np

from .config import CheckConfig
from .coverage import build_coverage_chart
from .findings import TraceAnalyzer
from .iterable_findings import IterableTraceAnalyzer
from .report import Report
from .report_entries import Finding
from .traces import RankTrace


def build_report(config: CheckConfig, rank_traces: list[RankTrace], reference_trace: RankTrace) -> Report:
    analyzer_class = IterableTraceAnalyzer if reference_trace.loader_info.iterable_info else TraceAnalyzer
    analyzer = analyzer_class(config, _select_data_parallel_ranks(rank_traces), reference_trace)
    findings_by_code: dict[str, Finding] = {}
    for finding in analyzer.iter_findings():
        findings_by_code.setdefault(finding.code, finding)  # Report only the first occurrence.
    if "own-data" in findings_by_code:
        findings_by_code.pop("same-data", None)
    chart_epoch = next((epoch for epoch, coverage in enumerate(analyzer.coverages) if not coverage.is_correct), 0)
    return Report(
        config.target_name,
        config.world_size,
        config.epochs,
        findings=[finding for finding in findings_by_code.values() if finding.cause],
        notes=[finding for finding in findings_by_code.values() if not finding.cause],
        samplers=rank_traces[0].loader_info.sampler_names,
        line=rank_traces[0].loader_info.call_site,
        picture=build_coverage_chart(
            chart_epoch,
            analyzer.shards_by_epoch[chart_epoch],
            analyzer.coverages[chart_epoch],
            reference_trace.epochs[chart_epoch],
        ),
    )


def _select_data_parallel_ranks(traces: list[RankTrace]) -> list[RankTrace]:
    """Keep one trace per data-parallel rank, because tensor-parallel peer ranks receive the same data by design."""
    first_traces = {trace.loader_info.rank_and_world_size: trace for trace in reversed(traces)}
    world_size = len(first_traces)
    expected_keys = [(rank, world_size) for rank in range(world_size)]
    peers_agree = all(
        np.array_equal(trace.epochs[0].indices, first_traces[trace.loader_info.rank_and_world_size].epochs[0].indices)
        for trace in traces
    )
    if world_size > 1 and first_traces.keys() == set(expected_keys) and peers_agree:
        return [first_traces[key] for key in expected_keys]
    return traces
