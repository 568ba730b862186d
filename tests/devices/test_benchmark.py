import re
import subprocess
import sys
from pathlib import Path


def test_the_cards_benchmark_runs_and_a_step_reads_only_its_labels():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--small", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(re.findall(r"\d\.\d\d× \|", done.stdout)) == 3
    assert "| 100 `lenet` clients | True |" in done.stdout
    assert "| splitfed | 1.0 | 1.0 |\n| fedavg | 0.0 | 0.0 |" in done.stdout
