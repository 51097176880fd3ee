"""The time of `rankwise check`, compared with processes that only iterate the sampler."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from .measure import Tables, format_duration, log_progress, measure_min_times, run_on_first_rank

SCRIPT = """
import sys
from torch.utils.data import DataLoader, DistributedSampler

def make_loader():
    return DataLoader(range({size}), 32, sampler=DistributedSampler(range({size})))

if __name__ == "__main__":
    for _ in DistributedSampler(range({size}), 4, int(sys.argv[1])):
        pass
"""


def measure_check(size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "train.py")
        script.write_text(SCRIPT.format(size=size))

        def run_check() -> None:
            command = [sys.executable, "-m", "rankwise", "check", f"{script}:make_loader", "--world-size", "4"]
            subprocess.run(command, check=True, capture_output=True)

        def run_baseline() -> None:
            for process in [subprocess.Popen([sys.executable, script, str(rank)]) for rank in range(4)]:
                process.wait()

        check_time, baseline_time = measure_min_times(run_check, run_baseline)
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    ratio = check_time / baseline_time
    return [
        f"{size:,}",
        format_duration(check_time),
        format_duration(baseline_time),
        f"{ratio:.2f}",
        f"{peak_mib:.0f} MiB",
    ]


def run_suite(lengths_directory: Path | None) -> Tables:
    rows = [["samples", "check", "baseline", "check / baseline", "largest process"]]
    for size in (10**3, 10**6, 3 * 10**6, 10**7):
        log_progress(f"{size:,} samples")
        rows.append(run_on_first_rank(1, measure_check, size))
    yield "command", rows
