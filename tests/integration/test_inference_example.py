"""examples/inference.py is killed, and finishes on another number of ranks."""

import re

import pytest
from sklearn.datasets import load_digits
from support.processes import ROOT_DIRECTORY, build_torchrun_command, run_command

import rankwise

pytestmark = pytest.mark.slow


def test_inference_example_finishes_on_one_rank_after_kill_on_two(tmp_path):
    script = ROOT_DIRECTORY / "examples" / "inference.py"
    run_command(build_torchrun_command(2, script, "--kill-after", 45), cwd=tmp_path, code=1)
    with pytest.raises(rankwise.RankwiseError, match="incomplete"):
        rankwise.read_results(tmp_path / "embeddings")
    output = run_command(build_torchrun_command(1, script), cwd=tmp_path)
    assert 0 < int(re.findall(r"has (\d+) batches", output)[0]) <= 113 - 40
    assert re.search("Embedding on rank 0 .* 100%", output)
    assert float(re.findall(r"1797 embeddings; nearest-neighbor accuracy ([\d.]+)%", output)[0]) > 95
    assert rankwise.read_results(tmp_path / "embeddings")["label"].tolist() == load_digits().target.tolist()
