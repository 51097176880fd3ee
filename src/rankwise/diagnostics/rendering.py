"""Render the sections of a report for a terminal.

Strings from user code are always wrapped in `Text`, so rich never parses them as markup.
"""

from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import chain

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from .report_entries import CoverageChart, Finding

_CELL_STYLES = {"#": "green", "x": "bold red", "p": "yellow", ".": "bold red"}
_CELL_LABELS = {"#": "new", "x": "repeat", "p": "padding", ".": "no step"}
_MAX_CHART_ROWS = 16


def escape_text(string: str, style: str = "") -> Text:
    """Return `string` as `Text`, with control characters escaped so that the terminal does not interpret them."""
    return Text("".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in string), style)


def group_sections(*sections: Iterable[RenderableType]) -> Group:
    return Group(*chain(*sections))


def render_plain_text(renderable: RenderableType) -> str:
    output = StringIO()
    Console(file=output, width=80, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render_summary(
    target: str, world_size: int, epoch_count: int, finding_count: int, sampler_names: list[str]
) -> Iterator[RenderableType]:
    if finding_count:
        badge = escape_text(f" {_format_count(finding_count, 'finding').upper()} ", "bold reverse red")
    else:
        badge = escape_text(" OK ", "bold reverse green")
    scope = f"{_format_count(world_size, 'rank')}, {_format_count(epoch_count, 'epoch')}"
    yield Text.assemble(badge, escape_text(f" {target}", "bold"), f" on {scope}")
    if sampler_names:
        yield escape_text(" > ".join(sampler_names), "dim")


def render_chart(chart: CoverageChart | None) -> Iterator[RenderableType]:
    if chart is None:
        return
    yield ""
    table = Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")
    table.add_column(f"epoch {chart.epoch}", no_wrap=True)
    table.add_column(f"{_format_count(chart.steps_per_cell, 'step')} per cell", no_wrap=True, overflow="crop")
    for header in ("steps", "samples"):
        table.add_column(header, justify="right", no_wrap=True)
    for rank, row in enumerate(chart.rows[:_MAX_CHART_ROWS]):
        cells = Text.assemble(*((cell, _CELL_STYLES[cell]) for cell in row))
        table.add_row(f"rank {rank}", cells, f"{chart.steps[rank]:,}", f"{chart.samples[rank]:,}")
    if len(chart.rows) > _MAX_CHART_ROWS:
        table.add_row("", f"and {len(chart.rows) - _MAX_CHART_ROWS} more ranks")
    table.add_row("one process", "", f"{chart.single_steps:,}", f"{chart.single_samples:,}", style="dim")
    yield table
    yield Text("  ").join(
        Text.assemble((cell, _CELL_STYLES[cell]), (f" {label}", "dim")) for cell, label in _CELL_LABELS.items()
    )


def render_findings(findings: list[Finding], call_site: str) -> Iterator[RenderableType]:
    for number, finding in enumerate(findings, 1):
        rows = [("detail", escape_text(finding.detail)), ("cause", escape_text(finding.cause))]
        if finding.fix:
            if call_site:
                rows.append(("line", escape_text(call_site)))
            rows.append(("fix", escape_text(finding.fix, "cyan")))
        yield ""
        yield escape_text(f"{number}. {finding.title}", "bold red")
        yield _build_grid([(f"   {label}", text) for label, text in rows])


def render_notes(notes: list[Finding]) -> Iterator[RenderableType]:
    if notes:
        yield ""
        yield _build_grid(
            [("note", Text.assemble((f"{note.title}. ", "bold"), escape_text(note.detail))) for note in notes]
        )


def _build_grid(rows: list[tuple[str, Text]]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
