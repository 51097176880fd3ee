"""The `rankwise` command. Exit codes: 0 if there are no findings, 1 if there are, 2 if the check could not run."""

import argparse
import json

from rich.console import Console

from .. import __version__
from . import CheckError, check
from .rendering import escape_text
from .traces import INITIAL_STATUS


def main() -> int:
    arguments = _build_parser().parse_args()
    error_console = Console(stderr=True)
    try:
        with error_console.status(INITIAL_STATUS) as spinner:
            report = check(
                arguments.target,
                arguments.world_size,
                arguments.epochs,
                max_steps=arguments.max_steps,
                timeout=arguments.timeout,
                progress=lambda status: spinner.update(escape_text(status)),
            )
    except (CheckError, ValueError, KeyboardInterrupt) as error:
        message = str(error) or "interrupted; all ranks were terminated"
        error_console.print(escape_text("Could not run:", "bold red"), escape_text(message), soft_wrap=True)
        if arguments.json:
            print(json.dumps({"ok": False, "error": message}, indent=2))
        return 2
    if arguments.json:
        print(report.to_json())
    else:
        Console().print(report)
    return 0 if report.ok else 1


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankwise")
    parser.add_argument("--version", action="version", version=__version__)
    check_parser = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="report the indices that each rank receives from a loader",
        description="Iterate a loader on several CPU ranks and in a single process, and compare the indices.",
        epilog="Exit codes: 0 no findings, 1 findings, 2 the check could not run.",
    )
    add_argument = check_parser.add_argument
    add_argument("target", help="file.py:function or module:function that returns a loader, sampler or batch sampler")
    add_argument("--world-size", type=int, default=2, metavar="N", help="number of ranks (default: 2)")
    add_argument("--epochs", type=int, default=2, metavar="N", help="number of epochs (default: 2)")
    add_argument("--max-steps", type=int, metavar="N", help="truncate each epoch to N steps, for infinite samplers")
    add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="abort if the ranks make no progress for this long (default: 60)",
    )
    add_argument("--json", action="store_true", help="print the report as JSON")
    return parser
