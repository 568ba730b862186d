"""The lessons and their widgets in JupyterLab, as Chromium shows them."""

import hashlib
import os
import random
import time
from pathlib import Path

import nbformat
import pytest
from _browser import (
    CHROMIUM,
    LESSONS,
    answer,
    browser_page,
    button_of,
    jupyter_lab,
    moves,
    run_all,
    write_lesson,
)
from _federation import free_port
from playwright.sync_api import expect

from fslkit import load_run

KIT = [
    "import hashlib\nfrom matplotlib.figure import Figure\nfrom fslkit import lab",
    """def line(slope=2):
    return Figure(figsize=(3, 1)).subplots().plot([0, 1, slope])[0].figure
lab.explore(line, alt="A line.", slope=(1, 8))""",
    """def digests(files):
    return " ".join(f"{f.name}={hashlib.sha256(f.read_bytes()).hexdigest()}" for f in files)
lab.explore(digests, alt="Digests.", files=lab.Files())""",
    "server = lab.serve(port=0, clients=2, out='class')",
]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the PATH or in FSLKIT_BROWSER")


def screenshot(target, name):
    if folder := os.environ.get("FSLKIT_SCREENSHOTS"):
        target.screenshot(path=Path(folder, f"{name}.png"))


def write_cells(sources, folder):
    """As `write_lesson`, for a notebook of these code cells."""
    code = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), folder / "lesson.ipynb")
    return code


def work(panel):
    """Every move must change the result. Behind a button, it does so on the next press."""
    if button := button_of(panel):
        answer(panel, button.click, minutes=10)
    for move in moves(panel):
        if button:
            move()
            panel.page.wait_for_timeout(1000)  # an upload is read before it is sent
        yield answer(panel, button.click if button else move, minutes=10 if button else 0.5)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", LESSONS)
def test_lesson_runs_and_every_widget_answers(name, tmp_path, request):
    if not request.config.getoption("--full"):
        pytest.skip("only --full opens every lesson in the browser")
    code = write_lesson(name, tmp_path, quick=False)
    with jupyter_lab(tmp_path, OMP_NUM_THREADS="1") as address, browser_page() as page:
        _, panels = run_all(page, address, code)
        for number, panel in enumerate(panels):
            assert list(work(panel)), "This widget has no control that the test can work."
            screenshot(page, f"{name}-{number}")
        assert page.locator(".jp-OutputArea img:not([alt])").count() == 0


def test_widgets_work_and_leave_a_picture_when_reopened(tmp_path):
    code = write_cells(KIT, tmp_path)
    large = tmp_path / "long walk.wav"
    large.write_bytes(random.Random(0).randbytes(12_000_000))
    expect.set_options(timeout=60_000)
    with jupyter_lab(tmp_path, OMP_NUM_THREADS="1") as address, browser_page() as page:
        _, (slider, files, server) = run_all(page, address, code)
        advice = page.get_by_text("run it from the top").locator("visible=true")
        pictures = page.get_by_alt_text("A line.").locator("visible=true")
        assert list(work(slider)) and (advice.count(), pictures.count()) == (0, 1)

        with page.expect_file_chooser() as chooser:
            files.get_by_role("button", name="Upload").click()
        chooser.value.set_files(large)
        expect(files).to_contain_text(
            f"{large.name}={hashlib.sha256(large.read_bytes()).hexdigest()}"
        )

        expect(server).to_contain_text("fslkit join --server 127.0.0.1:")
        expect(server.locator("img")).to_be_visible()
        screenshot(page, "live")
        server.get_by_text("Stop the server").click()
        expect(server).to_contain_text("Stopped.")

        page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.reload()
        expect(page.get_by_text("model not found")).to_have_count(3)
        assert page.get_by_text("model not found").locator("visible=true").count() == 0
        assert (advice.count(), pictures.count()) == (3, 1)
        screenshot(page, "reopened")


@pytest.mark.skipif(os.name != "posix", reason="a login shell")
def test_the_join_line_works_in_a_terminal_that_forgets_the_environment(tmp_path):
    serve = "from fslkit import lab\nserver = lab.serve(port=0, clients=1, epochs=1, out='class')"
    code = write_cells([serve], tmp_path)
    (tmp_path / ".bash_profile").write_text("PATH=/bin; touch ~/logged-in")
    variables = {"HOME": str(tmp_path), "SHELL": "/bin/bash", "OMP_NUM_THREADS": "1"}
    with jupyter_lab(tmp_path, **variables) as address, browser_page() as page:
        _, (server,) = run_all(page, address, code)
        line = server.locator("pre", has_text="join --server").inner_text().splitlines()[-1]
        page.evaluate("window.jupyterapp.commands.execute('terminal:create-new').then(() => {})")
        page.locator(".jp-Terminal").click()
        page.keyboard.type(f"{line} --shard 1/3\n")
        deadline = time.monotonic() + 120
        while not (tmp_path / "class" / "summary.json").exists() and time.monotonic() < deadline:
            page.wait_for_timeout(500)
        screenshot(page, "terminal")
    assert load_run(tmp_path / "class").summary["epochs"] == 1
    assert (tmp_path / "logged-in").exists()


def test_a_server_can_be_replaced_and_stopped_and_a_button_works_once(tmp_path):
    slow = """import time
from fslkit import lab
presses = []
def work(progress):
    presses.append(1)
    progress(0.5)
    time.sleep(1 if len(presses) < 3 else 100)
    return f"press {len(presses)}"
lab.on_button(work, alt="A count.", label="Train")"""
    serve = f"server = lab.serve(port={free_port()}, clients=%d)"
    code = write_cells([slow, serve % 2, "pass"], tmp_path)
    expect.set_options(timeout=60_000)

    def edit_and_run(place, source):
        page.evaluate(
            """([place, source]) => {
                const notebook = window.jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = place;
                notebook.activeCell.model.sharedModel.setSource(source);
                window.jupyterapp.commands.execute("notebook:run-cell");
            }""",
            [place, source],
        )

    with jupyter_lab(tmp_path, OMP_NUM_THREADS="1") as address, browser_page() as page:
        _, (training, server) = run_all(page, address, code)
        button = button_of(training)
        button.evaluate("button => { button.click(); button.click(); }")
        expect(training).to_contain_text("press 1")
        page.wait_for_timeout(2000)
        expect(training).to_contain_text("press 1")
        button.click()
        expect(training).to_contain_text("press 2")
        button.click()
        expect(button).to_be_disabled()
        page.evaluate("window.jupyterapp.commands.execute('notebook:interrupt-kernel')")
        expect(training).to_contain_text("Interrupted")

        edit_and_run(1, serve % 3)
        expect(server).to_contain_text("still running, with clients=2 in place of 3")
        screenshot(page, "in-the-way")
        server.get_by_text("Replace it").click()
        expect(server).to_contain_text("--shard I/3")

        edit_and_run(2, "print('begun', flush=True)\nprint('It was', server.wait().status)")
        output = page.locator(".jp-OutputArea").last
        expect(output).to_contain_text("begun")
        page.wait_for_timeout(1000)
        server.get_by_text("Stop the server").click()
        expect(output).to_contain_text("It was interrupted")
        expect(server).to_contain_text("Stopped.")
