"""The memory model against the tensors that strop's passes make, on a SIMULATED GPU of fake tensors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.fake_gpu

LORA = {"rank": 32}
CASES = [
    ("training", "1.7B", None, "auto", "h100", 8192, False),
    ("training", "8B", LORA, "auto", "h100", 8192, False),
    ("training", "8B", LORA, "auto", "rtx4090", 16384, True),
    ("training", "1.7B", None, "plain", "h100", 13000, False),
    ("training", "8B", LORA, "plain", "h100", 32768, False),
    ("training", "8B", LORA, "plain", "h100", 32768, True),
    ("training", "0.5B", LORA, "auto", "t4", 4096, False),
    ("decoding", "1.7B", None, False),
    ("decoding", "8B", LORA, True),
]


@pytest.fixture(scope="module")
def results():
    command = [sys.executable, "-m", "support.fake_gpu", json.dumps(CASES)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize("number", range(len(CASES)), ids=[" ".join(map(str, case)) for case in CASES])
def test_tensors_stay_under_the_estimate_which_is_not_far_above(results, number):
    found = results[number]
    print(f"{found['taken'] / 1e9:.1f} GB of an estimated {found['estimate'] / 1e9:.1f} GB")
    assert found["estimate"] / 4 < found["taken"] <= found["estimate"]
    assert not found.get("waits"), "a decode step waits for the host"
