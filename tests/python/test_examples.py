"""The examples, as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"
LAUNCH = ["gpulane", "launch", "-n", "2", "--"]


@pytest.mark.parametrize(
    ("before", "name", "needs", "expected"),
    [
        (LAUNCH, "hello", "numpy", "rank 1 has a column of rank 0, and the sum 3.0"),
        (LAUNCH, "tensors", "torch", "[1] [1.0, 2.0, 3.0] arrived by"),
        ([sys.executable, "-m", "gpulane.nixl", "--"], "nixl_blocks", "numpy", "read the blocks [200, 7, 41] with gpulane.nixl"),
        ([], "prefill_decode", "torch", "a prompt of 200 tokens"),
        (LAUNCH, "train", "torch", "FSDP2 on"),
    ],
    ids=["hello", "tensors", "nixl_blocks", "prefill_decode", "train"],
)
def test_an_example_runs(before, name, needs, expected):
    pytest.importorskip(needs)
    command = [*before, sys.executable, EXAMPLES / f"{name}.py"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=240, env={**os.environ, "OMP_NUM_THREADS": "1"})
    print(ran.stdout)
    assert ran.returncode == 0 and expected in ran.stdout, ran.stderr
