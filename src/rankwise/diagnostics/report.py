"""The result of `check`."""

import json
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from .report_entries import CoverageChart, Finding

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class Report:
    target: str
    world_size: int
    epochs: int
    findings: list[Finding]  # Defects.
    notes: list[Finding] = field(default_factory=list)  # Informational; they do not affect `ok`.
    samplers: list[str] = field(default_factory=list)  # Class names, outermost first.
    line: str = ""  # The source line that builds the loader.
    picture: CoverageChart | None = None  # The field names are the JSON keys, so they must not change.

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def __rich__(self) -> "RenderableType":
        from . import rendering  # Imported lazily, so that the child processes do not load rich.

        return rendering.group_sections(
            rendering.render_summary(self.target, self.world_size, self.epochs, len(self.findings), self.samplers),
            rendering.render_chart(self.picture),
            rendering.render_findings(self.findings, self.line),
            rendering.render_notes(self.notes),
        )

    def __str__(self) -> str:
        from . import rendering

        return rendering.render_plain_text(self)
