import sys

import pytest
from support.processes import ROOT_DIRECTORY, run_command


@pytest.mark.slow
def test_example_resumes_on_three_ranks_and_reads_each_sample_once(tmp_path):
    output = run_command([sys.executable, ROOT_DIRECTORY / "examples" / "streaming.py"], cwd=tmp_path)
    assert "2 ranks, 20 steps: 640 samples so far, 640 of 1683 distinct" in output
    assert "3 ranks, 22 steps: 1683 samples so far, 1683 of 1683 distinct, weight 3.00" in output
