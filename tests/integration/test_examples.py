"""The examples run and reach a minimum accuracy. frameworks/test_ray.py tests the Ray example."""

import re
import sys

import pytest
import torch
from support.processes import ROOT_DIRECTORY, build_torchrun_command, run_command

import rankwise

pytestmark = pytest.mark.slow
EXAMPLES_DIRECTORY = ROOT_DIRECTORY / "examples"


def parse_accuracies(output):
    return [float(accuracy) for accuracy in re.findall(r"accuracy[a-z :]*([\d.]+)%", output)]


def test_digits_resumed_on_more_ranks_matches_single_rank_weights(tmp_path):
    run_command(
        build_torchrun_command(1, EXAMPLES_DIRECTORY / "digits.py", "--checkpoints", "uninterrupted"), cwd=tmp_path
    )
    stopped = run_command(build_torchrun_command(2, EXAMPLES_DIRECTORY / "digits.py", "--stop-after", 50), cwd=tmp_path)
    assert stopped.count("stopped after 50 steps") == 2
    resumed = run_command(build_torchrun_command(3, EXAMPLES_DIRECTORY / "digits.py", "--resume"), cwd=tmp_path)
    assert resumed.count("resuming in epoch 5, after 192 of its samples") == 2
    assert resumed.count("on 497 images") == resumed.count("rank 2  ") == 2
    shuffled_accuracy, balanced_accuracy = parse_accuracies(resumed)
    assert balanced_accuracy > max(shuffled_accuracy + 5, 70)
    for name in ("shuffled.pt", "balanced.pt"):
        weights = [torch.load(tmp_path / directory / name)["model"] for directory in ("checkpoints", "uninterrupted")]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_hard_examples_resumed_after_kill_matches_uninterrupted_weights(tmp_path):
    script = EXAMPLES_DIRECTORY / "hard_examples.py"
    uninterrupted = run_command(build_torchrun_command(2, script, "--checkpoint", "uninterrupted.pt"), cwd=tmp_path)
    run_command(build_torchrun_command(2, script, "--kill-after", 100), cwd=tmp_path, code=1)
    resumed = run_command(build_torchrun_command(2, script), cwd=tmp_path)
    step_counts = [int(re.findall(r"trained for (\d+) steps", output)[0]) for output in (uninterrupted, resumed)]
    assert step_counts[0] - step_counts[1] == 98
    assert re.findall("checksum.*", resumed) == re.findall("checksum.*", uninterrupted) != []
    assert parse_accuracies(resumed)[0] > 65


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers", "ignite"])
def test_framework_example_reaches_minimum_accuracy(framework, tmp_path):
    if framework == "ignite":
        pytest.importorskip("ignite", reason="Ignite has no build for Python 3.15")
    script = EXAMPLES_DIRECTORY / f"with_{framework}.py"
    command = [sys.executable, script] if framework == "lightning" else build_torchrun_command(2, script)
    assert parse_accuracies(run_command(command, cwd=tmp_path))[-1] > 65


def test_example_loader_has_no_findings():
    assert rankwise.check(f"{EXAMPLES_DIRECTORY / 'long_tail.py'}:make_loader").ok
