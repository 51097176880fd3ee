"""Run the benchmark suites, and write their tables into the docs."""

import argparse
import re
import warnings
from importlib import import_module
from pathlib import Path

from rich.console import Console

from . import ROOT_DIRECTORY

SUITES = (
    "sampling",
    "stepping",
    "loading",
    "iterable",
    "transport",
    "state",
    "scale",
    "mixing",
    "tokens",
    "token_windows",
    "training",
    "optimizer_steps",
    "inference",
    "frameworks",
    "command",
    "store",
    "dataset_check",
    "peers",
)


def write_table(name: str, rows: list[list[str]]) -> str:
    """Replace the text between `<!-- name -->` and `<!-- end -->` in the docs, and return the Markdown table."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    for page in (ROOT_DIRECTORY / "README.md", ROOT_DIRECTORY / "docs" / "benchmarks.md"):
        pattern = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(pattern, lambda match: f"{match[1]}{table}\n{match[2]}", page.read_text()))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--lengths", type=Path, metavar="DIRECTORY", help="real lengths; see docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown_suites := set(arguments.suites) - set(SUITES):
        parser.error(f"SUITE must be one of {', '.join(SUITES)}, but got {unknown_suites.pop()!r}")
    warnings.simplefilter("ignore")
    console, suites = Console(markup=False, highlight=False, soft_wrap=True), arguments.suites or SUITES
    for suite_number, suite_name in enumerate(suites, 1):
        console.rule(f"{suite_name} ({suite_number} of {len(suites)})")
        for table_name, rows in import_module(f".{suite_name}", __package__).run_suite(arguments.lengths):
            console.print(write_table(table_name, rows), end="\n\n")


if __name__ == "__main__":
    main()
