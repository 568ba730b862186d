"""Every notebook keeps the conventions of docs/writing-lessons.md, and works as students use it."""

import ast
import re
import runpy
import tomllib
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from fslkit.lab.course import without_solutions
from fslkit.lab.lesson import PARTS
from fslkit.lab.notebooks import SHIPPED, defaults, read_notebook, run_notebook

ROOT = Path(__file__).parents[1]
REFRESH = runpy.run_path(str(ROOT / "scripts" / "refresh_lessons.py"))
LESSONS = [name for part in PARTS.values() for name in part]
NOTEBOOKS = [*LESSONS, "experiment"]
ALWAYS_SUGGESTED = ("03-parameters", "05-methods")
THOROUGH = ("--suggestions", "--full")
WORK_THE_PANELS = (ROOT / "tests" / "lab" / "work_the_panels.py").read_text(encoding="utf-8")


def trials(name):
    """The wrong answers and the changes of parameters that a lesson is tried with."""
    path = ROOT / "tests" / "lessons" / f"{name}.toml"
    return tomllib.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


SUGGESTIONS = [(name, each) for name in LESSONS for each in trials(name).get("suggestion", [])]
code_cells = REFRESH["code_cells"]


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", [])


def stored(name):
    return read_notebook(SHIPPED / f"{name}.ipynb")


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def verdicts(notebook):
    """The status and the message of each exercise."""
    marked = [output for output in outputs(notebook) if "fslkit" in output.get("metadata", {})]
    return [(output.metadata.fslkit.exercise, output.data["text/plain"]) for output in marked]


def run(notebook, folder, **parameters):
    return run_notebook(
        notebook,
        parameters,
        folder / "executed.ipynb",
        cwd=folder,
        timeout=1800,
        environment={"OMP_NUM_THREADS": "1"},  # the tests already run on every core
    )


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_outputs_belong_to_their_source(name):
    stale = REFRESH["first_stale_cell"](stored(name))
    assert stale is None, f"Run: python scripts/refresh_lessons.py {name}"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_reads_well_on_a_code_host(name):
    notebook = stored(name)
    nbformat.validate(notebook)
    assert (SHIPPED / f"{name}.ipynb").stat().st_size < 1_000_000
    assert "widgets" not in notebook.metadata
    for output in outputs(notebook):
        assert output.output_type != "error"
        if "image/png" in output.get("data", {}):
            assert output.metadata.get("image/png", {}).get("alt"), "Use lab.show(figure, alt)."
        else:
            assert not re.search(r"(?<![\w+/.>])/(home|root|tmp|Users|opt)/", str(output))
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)[^)]*\)", prose):
        assert (SHIPPED / link).exists(), f"{link} is a broken link."
        assert not link.startswith(".."), f"{link} is not there in a student's copy."


@pytest.mark.parametrize("name", LESSONS)
def test_has_the_parts_of_a_lesson(name):
    notebook = stored(name)
    for part in ("**Objectives.**", "**Time:**", "**Before this:**"):
        assert part in notebook.cells[0].source
    for heading in ("## Exercises", "## What this does not show", "## What to read"):
        assert any(heading in cell.source for cell in notebook.cells), f"Add {heading}."
    for cell in notebook.cells:  # a student would overwrite whatever shares an answer's cell
        assert not ("BEGIN SOLUTION" in cell.source and "\n## " in cell.source), cell.source
    prose = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    assert any("$$" in text for text in prose), "State the mathematics."
    assert any("BEGIN SOLUTION" in text for text in prose), "Ask a question to answer in words."
    following = LESSONS[(LESSONS.index(name) + 1) % len(LESSONS)]
    assert f"]({following}.ipynb" in prose[-1].partition("**Next:**")[2]
    assert defaults(notebook)["quick"] is False
    assert any("image/png" in output.get("data", {}) for output in outputs(notebook))
    assert {status for status, _ in verdicts(notebook)} == {"passed"}


@pytest.mark.parametrize("name", LESSONS)
def test_both_maps_repeat_its_time_and_what_comes_before(name):
    head = " ".join(stored(name).cells[0].source.split())
    number, unit = re.search(r"\*\*Time:\*\*\D*(\d+) (minutes|hours)", head).groups()
    minutes = int(number) * (60 if unit == "hours" else 1)
    before = set(re.findall(r"\]\((\d\d)-", head.partition("**Before this:**")[2]))
    assert before <= {earlier[:2] for earlier in LESSONS[: LESSONS.index(name)]}
    first_lesson = "\n".join(cell.source for cell in stored(LESSONS[0]).cells)
    for page in (first_lesson, (ROOT / "README.md").read_text(encoding="utf-8")):
        rows = re.findall(r"([\w-]+)\.ipynb\) \|[^|]+\| (\d+) \|([^|]*)\|", page)
        assert [row[0] for row in rows] == LESSONS
        _, time, listed = rows[LESSONS.index(name)]
        assert (int(time), set(re.findall(r"\d\d", listed))) == (minutes, before)


def test_the_numbers_give_the_order():
    numbers = [name[:2] for name in LESSONS if name not in PARTS["Projects"]]
    assert numbers == [f"{number:02}" for number in range(len(numbers))]
    assert all(stored(name).cells[0].source.startswith(f"# {name[:2]} ·") for name in LESSONS[:-2])


@pytest.mark.parametrize("name", PARTS["Projects"])
def test_marking_restores_all_given_code_of_a_project(name):
    page = without_solutions(stored(name), keep_figures=True)
    code = [cell for cell in page.cells if cell.cell_type == "code"]
    assert all(cell.metadata.nbgrader.locked != ("YOUR CODE" in cell.source) for cell in code)
    assert any("image/png" in output.get("data", {}) for output in outputs(page))
    assert verdicts(page) == []


@pytest.mark.parametrize("name", LESSONS)
def test_students_see_no_check_of_the_prose(name):
    notebook = stored(name)
    code = "\n".join(cell.source for cell in code_cells(without_solutions(notebook)))
    assert f'lab.begin("{name}", globals())' in code
    assert not re.search(r"as_written|assert quick or|tqdm", code)
    for cell in filter(lambda cell: has_tag(cell, "claims"), notebook.cells):
        [guard] = ast.parse(cell.source).body
        assert ast.unparse(guard.test) == "lab.as_written()" and not cell.outputs, cell.source
    for parameter in defaults(notebook):
        assert len(re.findall(rf"\b{parameter}\b", code)) > 1, f"Nothing reads {parameter}."


@pytest.mark.parametrize("name", LESSONS)
def test_each_check_has_three_wrong_answers(name):
    checks = re.findall(
        r'lab\.check\(\s*"([^"]+)"', "\n".join(c.source for c in stored(name).cells)
    )
    tried = Counter(wrong["check"] for wrong in trials(name)["wrong"])
    assert sorted(tried) == sorted(checks) and min(tried.values()) >= 3


def each_twice(cells):
    """A second parameters cell would undo the values that papermill injects after the first."""
    return [cell for cell in cells for _ in range(1 if has_tag(cell, "parameters") else 2)]


def with_mistake(notebook, wrong):
    """An answer with the mistake in it, its check, and the right answer again."""
    cells = code_cells(notebook)
    answers = [cell for cell in cells if "BEGIN SOLUTION" in cell.source]
    assert sum(cell.source.count(wrong["old"]) for cell in answers) == 1, wrong["old"]
    [answer] = [cell for cell in answers if wrong["old"] in cell.source]
    [check] = [c for c in cells if "lab.check(" in c.source and f'"{wrong["check"]}"' in c.source]
    return [new_code_cell(answer.source.replace(wrong["old"], wrong["new"])), check, answer]


SLIPS = {
    "unused = 1": "ended without a `return`",
    "return slice(1)": "of type slice",
    "unused = 1 / 0": "of its cell: unused = 1 / 0",
}


def with_slips(notebook):
    """For each answer and each slip: the cells to run, as in `with_mistake`, and the report."""
    cells = code_cells(notebook)
    for place, answer in enumerate(cells):
        check = next((cell for cell in cells[place:] if "lab.check(" in cell.source), None)
        for slip, says in SLIPS.items() if "BEGIN SOLUTION" in answer.source else ():
            if "-> None" not in answer.source or "/" in slip:
                source = re.sub(r"### BEGIN SOLUTION(?s:.*?)END SOLUTION", slip, answer.source)
                yield [new_code_cell(source), check, answer], {"mistake": slip, "says": says}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", LESSONS)
def test_a_student_works_through_it(name, tmp_path):
    """One kernel: each cell twice unsolved, the right answers, the wrong ones, then the widgets."""
    notebook, mistakes = stored(name), trials(name)["wrong"]
    count, cells = len(verdicts(notebook)), code_cells(notebook)
    first_answer = next(n for n, cell in enumerate(cells) if "BEGIN SOLUTION" in cell.source)
    visit = [*each_twice(code_cells(without_solutions(notebook))), *cells[first_answer:]]
    visit += [cell for wrong in mistakes for cell in with_mistake(notebook, wrong)]
    last = [WORK_THE_PANELS, trials(name).get("afterwards", "")]
    for slipped, mistake in with_slips(notebook):
        visit, mistakes = [*visit, *slipped], [*mistakes, mistake]
    notebook.cells = [
        new_code_cell(cell.source, metadata={"tags": cell.metadata.get("tags", [])})
        for cell in [*visit, *map(new_code_cell, last)]
    ]
    found = verdicts(run(notebook, tmp_path, quick=True))

    expected = ["unsolved"] * 2 * count + ["passed"] * count + ["failed"] * len(mistakes)
    about = [""] * 3 * count + [wrong["mistake"] for wrong in mistakes]
    for (status, text), wanted, mistake in zip(found, expected, about, strict=True):
        assert status == wanted, f"{mistake} {text}"
    for (_, text), wrong in zip(found[3 * count :], mistakes, strict=True):
        assert wrong["says"] in text.partition("\nHint:")[0], wrong["mistake"]
    sweeps = list(tmp_path.glob("runs/*/*/results.csv"))
    assert len(sweeps) <= 1, "A sweep must go on in its folder. Give run_folder latest=True."
    assert not list(tmp_path.glob("runs/20??????-*")), "Give out=lab.run_folder(purpose)."


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("name", "changes"), SUGGESTIONS, ids=str)
def test_a_suggestion_can_be_followed(name, changes, tmp_path, request):
    if name not in ALWAYS_SUGGESTED and not any(map(request.config.getoption, THOROUGH)):
        pytest.skip("--suggestions or --full tries those of every lesson")
    done = run(stored(name), tmp_path, **{"quick": True} | changes)
    assert [text for status, text in verdicts(done) if status != "passed"] == []
    [note] = [output for output in outputs(done) if "fslkit_note" in output.get("metadata", {})]
    assert any(parameter in note.data["text/plain"] for parameter in changes)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", LESSONS)
def test_the_prose_holds_at_full_size(name, tmp_path, request):
    if not request.config.getoption("--full"):
        pytest.skip("only --full runs the lessons at full size")
    done = run(stored(name), tmp_path)
    assert {status for status, _ in verdicts(done)} == {"passed"}
    assert not any("fslkit_note" in output.get("metadata", {}) for output in outputs(done))
