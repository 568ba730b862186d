"""Handing the course out, with `fslkit lessons` and with `./run`."""

import os
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from fslkit.cli import main
from fslkit.lab import course, site
from fslkit.lab.notebooks import SHIPPED

ROOT = Path(__file__).parents[2]
SOLVED = "def f():\n    ### BEGIN SOLUTION\n    return 42\n    ### END SOLUTION"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The notebooks of a course with one small lesson, and an empty folder to work in."""
    folder = tmp_path / "notebooks"
    (folder / "sweeps").mkdir(parents=True)
    claims = new_code_cell("if lab.as_written():\n    assert f()", metadata={"tags": ["claims"]})
    cells = [new_markdown_cell("# Sweeps"), new_code_cell(SOLVED), claims]
    nbformat.write(new_notebook(cells=cells), folder / "06-sweeps.ipynb")
    (folder / "sweeps" / "published.toml").write_text("seeds = 3")
    monkeypatch.setattr(course, "SHIPPED", folder)
    monkeypatch.setattr(site, "reference_pages", lambda notebooks: {})  # these two are slow
    monkeypatch.setattr("fslkit.cli.notebooks._commands_page", str)
    monkeypatch.chdir(tmp_path)
    return folder


def texts(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}


def test_solutions_become_nbgrader_stubs():
    code = f"{SOLVED}\n\nkept = 1"
    prose = "Why?\n<!-- BEGIN SOLUTION points=3 -->\nBecause.\n<!-- END SOLUTION -->"
    lesson = new_notebook(cells=[new_code_cell(f"{code}\n{code}"), new_markdown_cell(prose)])
    stub = "def f():\n    # YOUR CODE HERE\n    raise NotImplementedError()\n\nkept = 1"
    sources = [cell.source for cell in course.without_solutions(lesson).cells]
    assert sources == [f"{stub}\n{stub}", "Why?\nYOUR ANSWER HERE"]
    with pytest.raises(ValueError, match="do not pair up"):
        course.without_solutions(new_notebook(cells=[new_code_cell("### BEGIN SOLUTION\n42")]))


def test_students_get_the_lessons_and_the_sweeps(tmp_path, capsys):
    main(["lessons", str(tmp_path)])
    files = texts(tmp_path)
    assert {"00-start-here.ipynb", "project.ipynb", "experiment.ipynb"} <= set(files)
    assert not any("SOLUTION" in text for text in files.values())
    sweeps = {f"sweeps/{path.name}" for path in SHIPPED.glob("sweeps/*.toml")}
    assert sweeps <= set(files), "List it in SWEEPS, in fslkit/lab/course.py."
    main(["lessons", str(tmp_path)])
    said = capsys.readouterr()
    assert "Kept" not in said.out and said.err == ""


def test_handing_out_again_keeps_a_students_work(checkout, capsys):
    lesson = Path("class", "06-sweeps.ipynb")
    main(["lessons", "class"])
    assert "as_written" not in lesson.read_text("utf-8")
    lesson.write_text("my answers")
    main(["lessons", "class"])
    assert lesson.read_text() == "my answers"
    assert "Kept what differs: 06-sweeps.ipynb." in capsys.readouterr().out
    main(["lessons", "class", "--solutions", "--overwrite"])
    assert "return 42" in lesson.read_text("utf-8") and "as_written" in lesson.read_text("utf-8")


def test_a_copy_with_an_earlier_number_is_kept_and_named(checkout, capsys):
    earlier = Path("class", "11-sweeps.ipynb")
    earlier.parent.mkdir()
    earlier.write_text(f"my answers, and {SOLVED}")
    main(["lessons", "class", "--overwrite"])
    assert earlier.read_text().startswith("my answers") and Path("class/06-sweeps.ipynb").exists()
    said = capsys.readouterr().err
    assert "11-sweeps.ipynb is now 06-sweeps.ipynb" in said
    assert "still hold solutions: 11-sweeps.ipynb. Delete them" in said


def test_a_teachers_own_files_are_not_handed_out(checkout):
    nbformat.write(new_notebook(cells=[new_markdown_cell("# Exam")]), checkout / "17-exam.ipynb")
    nbformat.write(new_notebook(), checkout / "Untitled.ipynb")
    (checkout / "empty.ipynb").touch()
    (checkout / "sweeps" / "exam.toml").touch()
    main(["lessons", "class"])
    assert set(texts("class")) == {"06-sweeps.ipynb", "sweeps/published.toml"}
    pages = site.sources(solutions=True, commands="")
    assert [name for name in pages if name.endswith(".ipynb")] == ["06-sweeps.ipynb"]


def test_solutions_that_stay_in_the_folder_are_named(checkout, capsys):
    main(["lessons", "class", "--solutions"])
    assert capsys.readouterr().err == ""
    main(["lessons", "class"])
    assert "still hold solutions: 06-sweeps.ipynb. Add --overwrite" in capsys.readouterr().err

    backup = Path("class", ".ipynb_checkpoints", "06-sweeps-checkpoint.ipynb")  # Jupyter's doing
    backup.parent.mkdir()
    shutil.copy("class/06-sweeps.ipynb", backup)
    main(["lessons", "class", "--overwrite"])
    assert f"solutions: .ipynb_checkpoints/{backup.name}. Delete them" in capsys.readouterr().err


def test_a_site_for_students_replaces_one_with_solutions(checkout, monkeypatch, capsys):
    def build(files):
        """In place of Sphinx, which test_site.py runs: a page for each source, and an index."""
        sources = {name: text for name, text in files.items() if name.endswith((".md", ".ipynb"))}
        pages = {f"{name.rpartition('.')[0]}.html": text for name, text in sources.items()}
        return pages | {"searchindex.js": pages["06-sweeps.html"].replace(b"SOLUTION", b"")}

    monkeypatch.setattr(site, "build", build)
    main(["lessons", "site", "--html", "--solutions"])
    solved = texts("site")
    assert "return 42" in solved["06-sweeps.html"] and "as_written" not in solved["06-sweeps.html"]
    assert "leaves it out" not in solved["docs/marking-guide.html"]

    main(["lessons", "site", "--html"])
    names = "06-sweeps.html, docs/marking-guide.html, searchindex.js"
    assert f"still hold solutions: {names}. Add --overwrite" in capsys.readouterr().err

    main(["lessons", "site", "--html", "--overwrite"])
    main(["lessons", "fresh", "--html"])
    assert texts("site") == texts("fresh") and capsys.readouterr().err == ""


def test_a_failed_fetch_says_what_to_do(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SystemExit, match="1"):
        main(["lessons", "--fetch-models"])
    message = capsys.readouterr().err
    assert "openai/whisper-tiny" in message and "while connected" in message


@pytest.fixture
def run(tmp_path):
    """Call a copy of `./run` whose environment is ready, and whose programs note their words."""
    if os.name != "posix":
        pytest.skip("./run needs bash")
    root = tmp_path / "my checkout"
    (programs := root / ".env" / "bin").mkdir(parents=True)
    shutil.copy(ROOT / "run", root)
    (root / "environment.yml").touch()
    stamp = subprocess.check_output(["cksum"], input=f"{root}\n".encode())
    (root / ".env" / ".fslkit-ready").write_bytes(stamp)
    for name in ("fslkit", "jupyter"):
        note = f'#!/usr/bin/env bash\nIFS="|"; echo "{name}|$*" >>"$CALLS"\n'
        (programs / name).write_text(note)
        (programs / name).chmod(0o755)

    def call(*words):
        variables = {"PATH": os.environ["PATH"], "CALLS": str(tmp_path / "calls")}
        subprocess.run(["bash", root / "run", *words], env=variables, check=True)
        return (tmp_path / "calls").read_text().replace(str(root), ".").splitlines()

    return call


@pytest.mark.parametrize(
    ("words", "calls"),
    [
        (["lab"], ["fslkit|lessons|./course", "jupyter|lab|--notebook-dir|./course"]),
        (
            ["lab", "--port", "9"],
            ["fslkit|lessons|./course", "jupyter|lab|--notebook-dir|./course|--port|9"],
        ),
        (
            ["lab", "--browser", "my browser", "--solutions", "-y"],
            ["jupyter|lab|--notebook-dir|./notebooks|--browser|my browser|-y"],
        ),
        (["site", "--solutions"], ["fslkit|lessons|./site|--html|--overwrite|--solutions"]),
    ],
)
def test_run_gives_student_copies_unless_asked(run, words, calls):
    assert run(*words) == calls
