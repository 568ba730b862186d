import html
import os
import re
import runpy
import sys
import time
from pathlib import Path

import ipywidgets
import matplotlib
import pandas as pd
import pytest
import torch
from IPython import get_ipython
from IPython.display import display
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import fslkit
from fslkit import lab
from fslkit.lab.widgets import PANELS, WIDGET
from fslkit.split import Task


@pytest.fixture(autouse=True)
def no_earlier_panels():
    PANELS.clear()


def work_the_panels():
    runpy.run_path(str(Path(__file__).with_name("work_the_panels.py")))


def line(slope=2):
    figure = Figure(figsize=(2, 1))
    figure.subplots().plot([0, slope / (9 - slope)])
    return figure


def test_alt_text_is_required_and_stays_text(shown):
    lab.show(line(), alt='A "line" <script>')
    (output,) = shown()
    assert 'alt="A &quot;line&quot; &lt;script&gt;"' in output.data["text/html"]
    assert output.metadata["image/png"]["alt"] == 'A "line" <script>'
    with pytest.raises(ValueError, match="alt text"):
        lab.show(line(), alt=" ")


def test_a_widget_starts_at_the_default_and_leaves_a_static_figure(shown):
    lab.explore(line, alt="A line.", slope=(1, 8))
    widget, picture, advice = (output.data for output in shown())
    assert WIDGET in widget and "image/png" in picture and "from the top" in advice["text/plain"]
    (panel,) = PANELS
    before = panel.result.value
    assert panel.controls["slope"].value == 2
    panel.controls["slope"].value = 5
    assert panel.result.value != before
    work_the_panels()


def test_an_error_in_a_callback_is_shown_and_fails_the_lesson_test(shown):
    lab.explore(line, alt="A line.", slope=(1, 9))
    with pytest.raises(ZeroDivisionError):
        work_the_panels()
    assert "fslkit-error" in PANELS[0].result.value
    PANELS[0].controls["slope"].value = 3
    assert PANELS[0].error is None and "<img" in PANELS[0].result.value


def test_a_dead_control_fails_the_lesson_test(shown):
    lab.explore(lambda mode="a": "always the same", alt="Text.", mode=["a", "b"])
    with pytest.raises(AssertionError, match="mode changes nothing"):
        work_the_panels()


def test_a_misspelt_control_is_refused(shown):
    with pytest.raises(ValueError, match="Did you mean 'slope'"):
        lab.explore(line, alt="A line.", slop=(1, 8))


def test_slow_work_waits_for_its_button(shown):
    calls = []

    def work(progress, name):
        progress(0.5)
        calls.append(name)
        return name, pd.DataFrame({"name": [name]})

    lab.on_button(work, alt="A table.", name=ipywidgets.Text("a"))
    PANELS[0].controls["name"].value = "<b>"
    assert calls == []
    PANELS[0].button.click()
    assert calls == ["<b>"] and not PANELS[0].button.disabled
    assert PANELS[0].result.value.count("&lt;b&gt;") == 2


def test_a_click_during_the_work_is_ignored_and_an_interrupt_is_shown(shown, monkeypatch):
    calls = []

    def work(progress):
        calls.append(time.sleep(0.2))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return "trained"

    lab.on_button(work, alt="Text.")
    (panel,) = PANELS
    for sent, count, says in [
        (100.0, 1, "trained"),
        (100.1, 1, "trained"),
        (900.0, 2, "Interrupted"),
    ]:
        monkeypatch.setattr("fslkit.lab.widgets._clicked_at", lambda sent=sent: sent)
        panel.button.click()
        assert len(calls) == count and says in panel.result.value and not panel.button.disabled


def upload(control, name, content):
    """Set the state that the browser sends, which differs between ipywidgets 7 and 8."""
    about = {"name": name, "type": "text/csv", "size": len(content)}
    if ipywidgets.__version__.startswith("7."):
        control.metadata, control.data, control._counter = [about], [content], control._counter + 1
    else:
        file = about | {"content": memoryview(content), "last_modified": 0}
        control.set_state({"value": [file]})


def test_a_view_gets_an_upload_in_one_form(shown):
    def view(files):
        return str([(file["name"], bytes(file["content"])) for file in files])

    lab.explore(view, alt="The files.", files=ipywidgets.FileUpload())
    (panel,) = PANELS
    assert "[]" in panel.result.value
    upload(panel.controls["files"], "a.csv", b"1,2")
    assert html.escape("[('a.csv', b'1,2')]") in panel.result.value


def send(files, *messages):
    for step, name, content in [("start", "", b""), *messages]:
        files._uploader._handle_custom_msg({"step": step, "name": name}, [content])


def test_a_view_gets_whole_uploads_by_name_or_a_path(shown, tmp_path):
    def view(files):
        return " ".join(f"{path.name}={path.read_text()}" for path in files)

    lab.explore(view, alt="The files.", files=(files := lab.Files(accept=".csv")))
    result = PANELS[0].result
    send(files, ("piece", "lost.csv", b"0"))  # the page was closed half-way
    assert "lost" not in result.value
    pieces = [("piece", "../a.csv", b"1"), ("piece", "../a.csv", b"2"), ("piece", "b.csv", b"")]
    send(files, *pieces, ("end", "", b""))
    assert ">a.csv=12 b.csv=<" in result.value

    for name in ("C.CSV", ".hidden.csv", "notes.txt"):
        (tmp_path / name).write_text("3")
    files.path.value = f' "{tmp_path}" '
    assert ">C.CSV=3<" in result.value
    files.path.value = str(tmp_path / "absent.csv")
    assert "There is no" in result.value and "absent.csv" in result.value
    send(files, ("piece", "d.csv", b"4"), ("end", "", b""))
    assert ">d.csv=4<" in result.value and files.path.value == ""


def test_a_lesson_says_once_which_parameters_were_changed(shown):
    with matplotlib.rc_context():
        lab.begin("00-start-here", {"quick": True, "unrelated": 1})
        assert not lab.as_written()
        lab.begin("00-start-here", {"quick": False})
    (note,) = shown()
    assert note.data["text/plain"].startswith("You changed quick to True (from False). The text")
    assert lab.as_written()


@pytest.mark.parametrize(
    ("purpose", "name"), [("int8, seed 0", "int8-seed-0"), ("../../x", "x"), ("..", "run")]
)
def test_a_run_folder_is_new_and_stays_under_runs(purpose, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fslkit.lab.lesson._current.name", "02-compression")
    first = Path(lab.run_folder(purpose))
    first.mkdir(parents=True)
    assert first == Path("runs", "02-compression", name)
    assert lab.run_folder(purpose) == f"{first}-2"
    os.utime(first, (0, 0))
    assert lab.run_folder(purpose, latest=True) == str(first)
    Path(f"{first}-2").mkdir()
    Path(f"{first}-other").mkdir()
    assert lab.run_folder(purpose, latest=True) == f"{first}-2"


def test_a_diagram_colours_a_group_by_its_role_wherever_it_stands():
    groups = {"Server": ["a"], "Notes": ["b"], "Client 2, for the server": ["c"]}
    figure = lab.diagram({"a": (0, 0), "b": (1, 0), "c": (2, 0)}, groups=groups)
    colours = [to_hex(patch.get_facecolor()).upper() for patch in figure.axes[0].patches[:3]]
    assert colours == [lab.ROLES[role] for role in ("server", "baseline", "client")]


def test_the_output_names_its_widget_as_ipywidgets_does(shown):
    lab.explore(line, alt="A line.", slope=(1, 8))
    view = shown()[0].data[WIDGET]
    box = ipywidgets.widget_serialization["from_json"](f"IPY_MODEL_{view['model_id']}", None)
    assert PANELS[0].result in box.children
    display(box)
    assert shown()[-1].data[WIDGET] == view


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (None, "passed", "is right"),
        (NotImplementedError(), "unsolved", "not solved yet.\nHint: Think."),
        (AssertionError("Got <3>."), "failed", "Got <3>.\nHint: Think."),
        (TypeError("bad"), "failed", "TypeError: bad"),
    ],
)
def test_a_check_reports_and_goes_on(shown, error, status, words):
    with lab.check("Exercise 1", hint="Think."):
        if error:
            raise error
    (output,) = shown()
    assert output.metadata["fslkit"]["exercise"] == status
    assert words in output.data["text/plain"] and "<3>" not in output.data["text/html"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("def f(x):\n    y = 2 * x", "f ended without a `return`.*line 2 of its cell: y = 2 . x"),
        ("def f(x) -> int:\n    if x > 9:\n        return x", "f ended without a `return`"),
        ("def f(x) -> int:\n    return str(2 * x)", "'4', of type str, but .* int.*return str"),
        (
            "def f(x):\n    return [2 * x]",
            r"\[4\], of type list, and the check then raised TypeError",
        ),
        ("def f(x):\n    y = x\n    return z", "It raised NameError.*In f, line 3 .*: return z$"),
        ("def f(x):\n    assert x < 0\n    return x", "It raised AssertionError.*assert x < 0$"),
        ("import torch\ndef f(x):\n    torch.nn.Module()(x)", "raised NotImplementedError.*line 3"),
        ("import numpy\ndef f(x) -> int:\n    return numpy.float32(x)", "Not doubled.\nHint"),
    ],
)
def test_a_check_says_what_kind_of_slip_it_met_and_where(shown, answer, words):
    check = """with lab.check("Exercise 1", hint="Think."):
    prepare()
    found = f(2)
    assert found is not None and found != "4" and found - 4 == 0, "Not doubled."
    """
    for cell in ("from fslkit import lab\ndef prepare():\n    pass", answer, check):
        get_ipython().run_cell(cell, store_history=True).raise_error()
    (output,) = shown()
    text = output.data["text/plain"]
    assert output.metadata["fslkit"]["exercise"] == "failed" and re.search(words, text, re.DOTALL)
    assert ("Hint" in text) == ("Hint" in words) and sys.getprofile() is None


def test_a_dollar_in_a_name_is_no_formula(tmp_path):
    rows = torch.utils.data.TensorDataset(torch.randn(60, 2), torch.randn(60, 1))
    loss, name = torch.nn.functional.mse_loss, r"cost in $\x^$"
    task = Task(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), {name: rows}, loss, {name: loss})
    run = fslkit.train(task=task, epochs=1, out=tmp_path / "run")
    run.summary["validation_baselines"] = {name: 1.0}
    curves = lab.plot_curves({name: run})
    for figure in (curves, lab.plot_run(run)):
        figure.draw_without_rendering()
    assert curves.axes[0].get_ylabel() == f"validation {name}"


def test_a_check_raises_under_nbgrader(shown, monkeypatch):
    monkeypatch.setenv("NBGRADER_EXECUTION", "autograde")
    with pytest.raises(NotImplementedError), lab.check("Exercise 1", hint="Think."):
        raise NotImplementedError


def test_a_diagram_names_a_missing_box():
    with pytest.raises(ValueError, match="Did you mean 'server'"):
        lab.diagram({"client": (0, 0), "server": (1, 0)}, [("client", "sever")])


def test_live_loss_ends_with_the_last_epoch(shown, monkeypatch):
    monkeypatch.setattr("fslkit.lab.plots.REDRAW_SECONDS", 1e9)
    history = pd.DataFrame({"epoch": [1, 2, 3], "loss": [3, 2, 1], "validation_score": 0.5})
    live = lab.LiveLoss()
    for epochs in (1, 2, 3):
        live(history[:epochs])
    assert len(shown()) == 1
    for _ in range(2):
        get_ipython().events.trigger("post_execute")
    lab.LiveLoss()(history)
    first, last, whole = (output.data["image/png"] for output in shown())
    assert first != last == whole


def test_a_script_gets_plain_text(capsys):
    lab.show(line(), alt="A line.")
    assert capsys.readouterr().out == "A line.\n"
