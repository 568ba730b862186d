"""A misspelt parameter is refused however it arrives, and experiment.ipynb reports its notes."""

import sys
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from fslkit import lab
from fslkit.lab.notebooks import SHIPPED, read_notebook

TINY = {"epochs": 1, "local_steps": 1, "hidden_size": 8, "validation_windows": 64, "threads": 1}
TYPED = "\n".join(f"{name} = {value}" for name, value in TINY.items())
PLUGIN = """
import fslkit
from fslkit.split.methods import SplitFed

class Mine(SplitFed):
    def __init__(self, gentleness: float = 1.0): ...

fslkit.register_method("experimental", Mine)
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Stands in for a kernel, which would take seconds to import torch."""
    monkeypatch.chdir(tmp_path)
    main = sys.modules["__main__"]
    shell = InteractiveShell.instance(user_ns={})
    sys.modules["__main__"] = main
    with pd.option_context("display.max_colwidth", 50):
        yield shell
    InteractiveShell.clear_instance()


def cells(typed="", **injected):
    notebook = load_notebook_node(str(SHIPPED / "experiment.ipynb"))
    if injected:
        notebook = parameterize_notebook(notebook, injected)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return [f"{sources[0]}\n{typed}", *sources[1:]]


def run(shell, sources, until="lab.plot_run"):
    for source in sources:
        if until in source:
            break
        shell.run_cell(source, store_history=True).raise_error()
    return shell.user_ns


@pytest.mark.parametrize(
    ("typed", "injected"),
    [
        ("epoch = 1", {}),
        ("epoch: int = 1", {}),
        ("seed = 1; epoch = None", {}),
        ("import math\nseed, epoch = 1, math.ceil(0.5)", {}),
        ("epoch = 1", {"config": None}),
        ("", {"epoch": 1}),
    ],
)
def test_a_misspelt_parameter_is_named_with_the_nearest_setting(shell, typed, injected):
    with pytest.raises(ValueError, match="Unknown setting 'epoch'. Did you mean 'epochs'"):
        run(shell, cells(typed, **injected))
    assert not Path("runs").exists()


def test_so_is_one_in_a_cell_of_its_own_until_it_is_corrected(shell):
    parameters, train, *_ = cells()
    for typed in ([parameters, "codex = 'int8'", "%xmode Plain"], [], ["seed = 3"]):
        with pytest.raises(ValueError, match="'codex'. Did you mean 'codec'"):
            run(shell, [*typed, train])
    assert run(shell, [TYPED, "codec = 'int8'", train])["run"].settings.codec == "int8"


def test_an_earlier_experiment_in_the_kernel_leaves_nothing_behind(shell):
    run(shell, cells("epoch = 1", codex="int8", rho=2), until="fslkit.train")
    names = run(shell, cells("_half = 2\nepochs = 2 * _half"), until="fslkit.train")
    assert lab.given_settings(names) == {"epochs": 4}


def test_the_training_cell_takes_what_the_parameters_cell_says_now(shell):
    with pytest.raises(ValueError, match="'learning_rate'. Did you mean 'lr'"):
        run(shell, cells(f"{TYPED}\nlearning_rate = 0.5\nrho = 2"))
    for rate in (0.5, 0.25):
        settings = run(shell, cells(f"{TYPED}\n_rate = {rate}\nlr = _rate")[:2])["run"].settings
        assert (settings.lr, settings.rho) == (rate, 1)


def test_a_plugins_setting_passes_and_a_stations_assumptions_are_shown(shell, capsys):
    Path("mine.py").write_text(PLUGIN)
    times = pd.date_range("2024-01-01", periods=600, freq="h").strftime("%d/%m/%Y %H:%M")
    station = {"time": times, "temperature": 5 + np.arange(600) % 9, "rain": np.arange(600) % 2}
    pd.DataFrame(station).to_csv("roof.csv", index=False)
    settings = TINY | {"data": "roof.csv", "features": ["temperature", "rain"], "horizon": 1}
    settings |= {"plugins": ["mine.py"], "method": "experimental"}

    with pytest.raises(ValueError, match="'gentlenes'. Did you mean 'gentleness'"):
        run(shell, cells("gentlenes = 0.5", **settings))
    capsys.readouterr()
    assert run(shell, cells("gentleness = 0.5", **settings))["run"].settings.gentleness == 0.5
    shown = capsys.readouterr().out
    for assumption in ("in °C (assumed)", "roof: The times have no zone", "day, month, year"):
        assert assumption in shown


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["quick = True\nepoch = 3"], "'epoch'. Did you mean 'epochs'"),
        (["quik = True"], "'quik'. Did you mean 'quick'"),
        (["quick = False\nepochs = 8", "# Parameters\nmargn = 0.1"], "Did you mean 'margin'"),
    ],
)
def test_a_lesson_refuses_a_misspelt_parameter_too(shell, typed, meant):
    stored = read_notebook(SHIPPED / "06-sweeps.ipynb").cells[1].source
    begin = (
        "from fslkit import lab\nlab.begin('11-sweeps', globals())"  # a copy with its old number
    )
    with matplotlib.rc_context():
        with pytest.raises(ValueError, match=f"Unknown parameter.*{meant}"):
            run(shell, [stored, *typed, begin])
        names = run(shell, [f"{stored}\n_mine = 1\nepochs = 3", begin, "TARGET = 0.8", begin])
    assert not names["lab"].as_written()
