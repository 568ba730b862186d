import ast
import csv
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import tomli_w
from filelock import FileLock
from hypothesis import given, settings, strategies as st
from scipy import stats

import fslkit
from fslkit import lab
from fslkit._support.ray_guard import keeping_ray_local
from fslkit.cli import main
from fslkit.lab.grid import plan
from fslkit.lab.hosts import ThisMachine
from fslkit.lab.notebooks import SHIPPED, read_notebook

FIXTURES = Path(__file__).parents[1] / "fixtures" / "lab"
TINY = {"epochs": 1, "local_steps": 2, "hidden_size": 8, "validation_windows": 64}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def started(monkeypatch):
    """The parameters of each run started, on a host that only writes a summary."""
    calls = []

    def run(self, parameters, folder, cwd, timeout):
        calls.append(parameters)
        if parameters.get("codec") == "broken":
            raise RuntimeError("=It broke.")
        (folder / "run").mkdir(parents=True)
        summary = {"validation_score": -parameters["seed"], "bytes_by_kind": {"weights": 5}}
        summary |= {"error": 0.25, "folder": 0.5, "rho": 0.75}  # a task's metrics
        (folder / "run" / "summary.json").write_text(json.dumps(summary))

    monkeypatch.setattr(ThisMachine, "run", run)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    return calls


def test_a_plan_is_variants_by_grid_by_seeds():
    variants = {"a": {"codec": "int8"}, "b": {}}
    trials = plan({"seeds": [3, 4], "grid": {"rho": [1, 2]}, "variants": variants})
    assert len({trial.key for trial in trials}) == 8
    assert trials[0].labels == {"variant": "a", "codec": "int8", "rho": 1, "seed": 3}
    assert trials[-1].labels == {"variant": "b", "codec": "float32", "rho": 2, "seed": 4}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("sweeps/*.toml")), ids=lambda path: path.stem)
def test_shipped_sweeps_are_valid(path, capsys):
    main(["sweep", path.stem, "--dry-run"])
    assert capsys.readouterr().out.count("seed=0") >= 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "nothing to run"),
        ("version = 2", "reads version 1"),
        ("seed = 1", "Did you mean 'seeds'"),
        ("epochs = 1", "under [settings]"),
        ("seeds = 3", "seeds must be a list"),
        ("seeds = [1, 1]", "twice"),
        ("seeds = [1, '1']", "twice"),
        ("grid = 1", "must be a table"),
        ("[grid]\nrho = []", "rho must be a list"),
        ("[grid]\nrho = [1, 0]", "rho=0"),
        ("[grid]\nrho = [1]\nseeds = [1]", "above the first"),
        ("[grid]\ncodex = ['int8']", "Did you mean 'codec'"),
        ("[grid]\nrho = [1]\n[settings]\nrho = 2", "Keep one"),
        ("[settings]\nout = 'x'", "--out"),
        ("[variants]\nrho = 2", "[variants.rho] must be a table"),
        (f"seeds = {list(range(200))}\n[grid]\nrho = {list(range(1, 200))}", "limit is 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_before_anything_runs(text, words, started):
    Path("grid.toml").write_text(text)
    with pytest.raises(ValueError, match=f"grid.toml.*{re.escape(words)}"):
        lab.run_sweep("grid.toml", "out")
    assert not started and not Path("out").exists()


KEYS = st.sampled_from(["seeds", "grid", "settings", "variants", "rho", "codec", "link", "version"])
VALUES = st.recursive(
    st.integers(-1, 3) | st.text(max_size=4) | st.booleans() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_table_is_a_plan_or_a_message(parts):
    try:
        trials = plan(parts)
    except ValueError:
        return
    assert trials and all(re.fullmatch(r"[\w.-]+", trial.name) for trial in trials)


def test_an_object_cannot_reach_another_process():
    with pytest.raises(ValueError, match="plugins"):
        plan({"grid": {"codec": [object()]}})


def test_failures_are_recorded_and_only_unfinished_runs_start_again(started):
    sweep = {"seeds": [0, 1], "grid": {"codec": ["broken", "int8"]}}
    results = lab.run_sweep(sweep, "out")
    assert list(results["status"]) == ["failed", "failed", "finished", "finished"]
    assert list(results["bytes_weights"].dropna()) == [5, 5]
    started.clear()
    sweep["grid"]["rho"] = [1, 2]  # 1 is the default, so those runs exist
    lab.run_sweep(sweep, "out")
    assert len(started) == 6
    assert [point["rho"] for point in started if point["codec"] == "int8"] == [2, 2]


def test_editing_a_plugin_or_the_data_reruns(started):
    Path("stations").mkdir()
    sweep = {"settings": {"plugins": ["mine.py"], "data": "stations"}}
    for name, text in [("mine.py", "1"), ("mine.py", "1"), ("mine.py", "2"), ("stations/a", "3")]:
        Path(name).write_text(text)
        lab.run_sweep(sweep, "out")
    assert len(started) == 3


@pytest.mark.parametrize(("workers", "runs", "threads"), [(None, 9, 1), (2, 9, 4), (None, 2, 4)])
def test_workers_share_the_cores(started, workers, runs, threads):
    lab.run_sweep({"seeds": range(runs)}, "out", workers=workers)
    assert {point["threads"] for point in started} == {threads}


def test_names_stay_text_in_the_csv_and_in_paths(started):
    variants = {"=1+1": {"codec": "broken"}, "../../@a:b": {}, "-x": {"rho": 2}}
    results = lab.run_sweep({"seeds": [1], "variants": variants}, "out")
    assert list(results["variant"]) == list(variants)
    with open("out/results.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["variant"] for row in rows] == ["'=1+1", "../../@a:b", "'-x"]
    assert rows[0]["error"] == "'=It broke." and float(rows[1]["validation_score"]) == -1
    assert all(re.fullmatch(r"\w[\w.-]+", row["folder"]) for row in rows)


def test_a_metric_named_like_one_of_our_columns_is_kept(started):
    (row,) = lab.run_sweep({"grid": {"rho": [2]}}, "out").to_dict("records")
    assert [row[f"own_{name}"] for name in ("error", "folder", "rho")] == [0.25, 0.5, 0.75]
    assert (row["error"], row["rho"]) == ("", 2)


def test_two_sweeps_cannot_share_a_folder(started):
    with FileLock("out/.lock"), pytest.raises(RuntimeError, match="Another sweep"):
        lab.run_sweep({"seeds": [0]}, "out")


def test_a_stored_sweep_is_still_finished(started):
    shutil.copytree(FIXTURES / "sweep-v1", "out")
    (trial,) = plan("out/sweep.toml", version=1)
    Path("out/stored").rename(Path("out", trial.name))
    results = lab.run_sweep("out/sweep.toml", "out")
    assert not started and results["bytes_total"][0] > 0


def test_the_command_shows_the_test_score_of_runs_that_never_validate(monkeypatch, capsys):
    row = {"codec": "int8", "seed": 0, "status": "finished", "bytes_total": 1200}
    row |= {"validation_score": None, "test_score": 0.875}
    monkeypatch.setattr(lab, "run_sweep", lambda *args, **options: pd.DataFrame([row]))
    main(["sweep", "niid_bench"])
    shown = capsys.readouterr().out
    assert "0.875" in shown and "1,200" in shown and "validation_score" not in shown


def test_a_killed_sweep_resumes_and_matches_plain_training(capsys):
    Path("halves.py").write_text(
        "import fslkit\nfrom fslkit.compression import make_codec\n"
        "fslkit.register_codec('mine', lambda: make_codec('float16'))\n"
    )
    grid = {"codec": ["mine", "no-such-codec"]}
    sweep = {"settings": TINY | {"plugins": ["halves.py"], "threads": 1}, "grid": grid}
    Path("grid.toml").write_text(tomli_w.dumps(sweep))
    command = ["sweep", "grid.toml", "--workers", "1"]
    with subprocess.Popen([sys.executable, "-m", "fslkit", *command]) as first:
        while not (finished := list(Path("runs/grid").glob("*/status.json"))):
            assert first.poll() is None
            time.sleep(0.05)
        first.kill()
    written = finished[0].stat().st_mtime_ns

    with pytest.raises(SystemExit):
        main(command)
    out, err = capsys.readouterr()
    assert "1 of 2 runs are finished" in out and "no-such-codec" in err
    assert finished[0].stat().st_mtime_ns == written
    plain = fslkit.train(**TINY, codec="float16", threads=1)
    swept = fslkit.load_run(finished[0].with_name("run"))
    assert swept.summary["weights_hash"] == plain.summary["weights_hash"]
    assert "image/png" in finished[0].with_name("report.ipynb").read_text("utf-8")


def test_runs_share_a_kernel_until_one_fails_and_leave_no_trace_in_it():
    Path("log.py").write_text("import os\nprint(os.getpid(), file=open('pids', 'a'), flush=True)\n")
    variants = {
        "a": {"rho": 2, "codec": "int8"},
        "b": {},
        "c": {"data": "nowhere"},
        "d": {"rho": 3},
    }
    sweep = {"settings": TINY | {"plugins": ["log.py"], "threads": 1}, "variants": variants}
    results = lab.run_sweep(sweep, "out", workers=1)
    assert list(results["status"]) == ["finished", "finished", "failed", "finished"]
    assert results["weights_hash"][1] == fslkit.train(**TINY, threads=1).summary["weights_hash"]
    a, b, c, d = map(int, Path("pids").read_text().split())
    assert a == b == c != d
    if os.name == "posix":
        with pytest.raises(ProcessLookupError):
            os.kill(d, 0)


def test_no_workers_means_this_process(shown):
    Path("log.py").write_text(
        "import os, pathlib\npathlib.Path('pid').write_text(str(os.getpid()))"
    )
    sweep = {"settings": TINY | {"plugins": ["log.py"], "threads": 1}}
    results = lab.run_sweep(sweep | {"grid": {"data": ["nowhere", "nyc"]}}, "out", workers=0)
    assert list(results["status"]) == ["failed", "finished"]
    assert results["weights_hash"][1] == fslkit.train(**TINY, threads=1).summary["weights_hash"]
    assert Path("pid").read_text() == str(os.getpid())
    log = Path("out", results["folder"][0], "traceback.txt")
    assert "nowhere is not a file" in log.read_text("utf-8") and str(log) in results["error"][0]
    assert any("Sweeping" in str(output.data) for output in shown())


def test_an_interrupt_in_this_process_leaves_a_table(monkeypatch):
    def interrupted(**settings):
        raise KeyboardInterrupt

    monkeypatch.setattr("fslkit.api.train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lab.run_sweep({"seeds": [0, 1]}, "out", workers=0)
    assert Path("out/results.csv").read_text().count("pending") == 2


@pytest.mark.parametrize(
    "options",
    [{"workers": -1}, {"workers": 0, "timeout": 5}, {"workers": 0, "ray_address": "127.0.0.1:1"}],
)
def test_workers_that_cannot_be_had_are_refused(options):
    with pytest.raises(ValueError, match="workers"):
        lab.run_sweep({"seeds": [0]}, "out", **options)
    assert not Path("out").exists()


@pytest.fixture
def lesson():
    """Lesson 06's functions, and a table with more settings and seeds than there are markers."""
    names = {"np": np, "stats": stats, "itertools": itertools, "plt": plt, "GREY": "grey"}
    for cell in read_notebook(SHIPPED / "06-sweeps.ipynb").cells:
        if cell.source.startswith(("def every_run", "def interval", "def escaped")):
            body = [n for n in ast.parse(cell.source).body if isinstance(n, ast.FunctionDef)]
            exec(compile(ast.Module(body, []), "lesson", "exec"), names)
    columns = ["[a]", "local_loss", "R&D", "5%", "#1", "*b", "{c", "d\\e", "f^2~<|>", "$g"]
    yield names, pd.DataFrame(np.random.default_rng(0).random((9, 10)) / 100, columns=columns)
    plt.close("all")


def test_the_lesson_draws_every_setting_and_seed(lesson):
    names, table = lesson
    for axes in names["every_run"](table).axes:
        assert [list(line.get_xdata()) for line in axes.lines[:-1]] == table.to_numpy().tolist()


def test_the_lessons_table_escapes_any_name(lesson):
    names, table = lesson
    text = names["latex_table"](table, table.mean())
    assert [row.split(" & ")[0] for row in text.splitlines()[4:-2]] == [
        *("{[a]}", r"{local\_loss}", r"{R\&D}", r"{5\%}", r"{\#1}", "{*b}", r"{\{c}"),
        r"{d\textbackslash{}e}",
        r"{f\textasciicircum{}2\textasciitilde{}\textless{}\textbar{}\textgreater{}}",
        r"{\$g}",
    ]
    if shutil.which("pdflatex"):
        start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        Path("paper.tex").write_text(start + text + r"\end{document}")
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_an_interrupt_stops_the_kernels_and_leaves_a_table():
    Path("hangs.py").write_text(
        "import os, pathlib, time\npathlib.Path(f'{os.getpid()}.pid').touch()\ntime.sleep(600)\n"
    )
    Path("grid.toml").write_text("seeds = [0, 1]\n[settings]\nplugins = ['hangs.py']")
    command = [sys.executable, "-m", "fslkit", "sweep", "grid.toml", "--workers", "1"]
    default_handler = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, preexec_fn=default_handler) as sweep:
        while not (kernels := list(Path().glob("*.pid"))):
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(120) != 0
    with pytest.raises(ProcessLookupError):
        os.kill(int(kernels[0].stem), 0)
    assert Path("runs/grid/results.csv").read_text().count("pending") == 2


def test_plain_papermill_refuses_a_misspelt_setting():
    command = [sys.executable, "-m", "papermill", SHIPPED / "experiment.ipynb", "report.ipynb"]
    done = subprocess.run([*command, "-p", "epoch", "1"], capture_output=True, encoding="utf-8")
    assert done.returncode and "Did you mean 'epochs'" in done.stderr


@pytest.fixture
def guarded_ray():
    pytest.importorskip("ray")
    with keeping_ray_local():
        yield pytest.importorskip("ray.cluster_utils")


def test_a_sweep_spreads_over_the_nodes_of_a_ray_cluster(guarded_ray):
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80_000_000}
    cluster = guarded_ray.Cluster(True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        sweep = {"settings": TINY, "grid": {"codec": ["int8", "no-such-codec"]}}
        results = lab.run_sweep(sweep, "out", ray_address=cluster.address)
    finally:
        cluster.shutdown()
    assert list(results["status"]) == ["finished", "failed"]
    assert fslkit.load_run(Path("out", results["folder"][0], "run")).settings.codec == "int8"
    report = Path("out", results["folder"][1], "report.ipynb")
    assert report.exists() and str(report) in results["error"][1]
