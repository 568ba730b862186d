import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("tests", ["results", "not results"])
def test_a_pretend_card_passes_what_a_real_one_must(tests):
    file = Path(__file__).with_name("test_against_the_cpu.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        file,
        "-k",
        tests,
    ]
    environment = os.environ | {"FSLKIT_TEST_DEVICE": "pretend"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=590)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
