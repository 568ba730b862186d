import json
import os
import runpy
import socket
import tempfile
from pathlib import Path

import nbformat
import pytest
from hypothesis import given, settings, strategies as st
from jupyter_client.provisioning import LocalProvisioner
from nbformat.v4 import new_code_cell, new_notebook

from fslkit.cli import main
from fslkit.lab.notebooks import SHIPPED, defaults, find_notebook, parse_value, read_notebook
from fslkit.settings import Settings

REFRESH = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "refresh_lessons.py"))
PARAMETERS = "quick = True\nname: str = 'a=b'  # two = signs\nshift = 0\nsizes = [1]"


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(code):
        cells = [new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}), new_code_cell(code)]
        nbformat.write(new_notebook(cells=cells), "my {own} é.ipynb")
        return "my {own} é.ipynb"

    return write


@pytest.mark.parametrize("value", ['["b"]', '["b", "c"]', "[]", '[{"a": 1}]', '{"a": [1]}'])
def test_a_value_that_looks_like_json_reaches_the_notebook_whole(tmp_path, monkeypatch, value):
    cell = new_code_cell("items = None", metadata={"tags": ["parameters"]})
    nbformat.write(new_notebook(cells=[cell]), tmp_path / "a.ipynb")
    given = []
    monkeypatch.setattr("fslkit.lab.notebooks.run_notebook", lambda *a, **_: given.append(a[1]))
    main(["notebook", str(tmp_path / "a.ipynb"), "-p", "items", value])
    assert given == [{"items": json.loads(value)}]


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 1
    return capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="elsewhere, kernels use ports")
def test_a_kernel_has_no_port_for_another_program_to_take(notebook, monkeypatch):
    launch, seen = LocalProvisioner.launch_kernel, {}

    async def launch_second(self, *arguments, **options):
        seen.update(self.connection_info)
        if seen["transport"] == "tcp":
            rival.bind((seen["ip"], seen["shell_port"]))
        return await launch(self, *arguments, **options)

    monkeypatch.setattr(LocalProvisioner, "launch_kernel", launch_second)
    with socket.socket() as rival:
        main(["notebook", notebook("6 * 7"), "--out", "a.ipynb"])
    assert read_notebook(Path("a.ipynb")).cells[-1].outputs[0].data["text/plain"] == "42"
    assert not Path(seen["ip"]).parent.exists()


def test_a_kernel_starts_where_a_socket_s_path_would_be_too_long(notebook, tmp_path, monkeypatch):
    (deep := tmp_path / ("a" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    main(["notebook", notebook("6 * 7"), "--out", "a.ipynb"])
    assert read_notebook(Path("a.ipynb")).cells[-1].outputs[0].data["text/plain"] == "42"


def test_a_kernel_that_dies_as_it_starts_is_reported_as_that(notebook, monkeypatch, capsys):
    Path("ipykernel_launcher.py").write_text("raise SystemExit(1)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    said = refusal(capsys, "notebook", notebook("1"), "--out", "a.ipynb")
    assert "Kernel died" in said and "ZMQError" not in said


def test_parameters_arrive_with_their_types(notebook):
    pairs = {"quick": "false", "name": "007", "shift": "-2", "sizes": "(3, 4)"}
    flags = [word for pair in pairs.items() for word in ("-p", *pair)]
    main(["notebook", notebook("[quick, name, shift, sizes]"), *flags, "--out", "a {b}.ipynb"])
    result = read_notebook(Path("a {b}.ipynb")).cells[-1].outputs[0]
    assert result.data["text/plain"] == "[False, '007', -2, [3, 4]]"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-p", "quik", "true"], "Did you mean 'quick'"),
        (["-p", "quick", "perhaps"], "quick must be true or false"),
        (["-p", "shift", "three"], "shift must be a value like 0"),
        (["--out", "my {own} é.ipynb"], "which is an input"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(notebook, capsys, flags, words):
    assert words in refusal(capsys, "notebook", notebook("1"), *flags)
    assert not Path("runs").exists()


def test_a_failing_cell_is_one_sentence_and_the_notebook_is_kept(notebook, capsys):
    message = refusal(capsys, "notebook", notebook("1 / shift"), "--out", "out.ipynb")
    assert message == "fslkit: ZeroDivisionError: division by zero. See cell [2] of out.ipynb.\n"
    assert read_notebook(Path("out.ipynb")).cells[-1].outputs[0].ename == "ZeroDivisionError"


def test_a_cell_that_hangs_is_stopped(notebook, capsys):
    hanging = notebook("import time; time.sleep(600)")
    assert "timeout of 2 s" in refusal(capsys, "notebook", hanging, "--timeout", "2")


@pytest.mark.parametrize("text", ["", "[]", "{}", "print(1)", '{"nbformat": 4}'])
def test_other_files_are_not_notebooks(tmp_path, capsys, text):
    (tmp_path / "a.ipynb").write_text(text)
    assert "is not a Jupyter notebook" in refusal(capsys, "notebook", str(tmp_path / "a.ipynb"))


@settings(derandomize=True, max_examples=100, database=None)
@given(st.text(), st.sampled_from([None, True, 0, 0.5, [1]]))
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_any_text_is_a_value_or_a_message(text, default):
    assert parse_value("name", text, "") == text
    try:
        parse_value("name", text, default)
    except ValueError as error:
        assert str(error).startswith("name must be")


@pytest.mark.parametrize("name", ["6", "06", "sweeps", "06-sweeps.ipynb", "11-sweeps"])
def test_a_lesson_has_several_names(name):
    assert find_notebook(name) == SHIPPED / "06-sweeps.ipynb"


def test_the_experiment_takes_every_setting():
    found = defaults(read_notebook(SHIPPED / "experiment.ipynb"))
    expected = dict.fromkeys(["config", *Settings.model_fields])
    assert found == expected, "Run: python scripts/refresh_lessons.py experiment"


def test_a_stamp_notices_an_edit_to_code_or_output():
    for edit in (
        lambda cell: cell.update(source=cell.source + " "),
        lambda cell: cell.outputs.append(nbformat.v4.new_output("stream", text="42")),
    ):
        lesson = read_notebook(SHIPPED / "06-sweeps.ipynb")
        cell = REFRESH["code_cells"](lesson)[3]
        edit(cell)
        assert REFRESH["first_stale_cell"](lesson) is cell
