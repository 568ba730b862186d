"""A lesson in JupyterLab in headless Chromium, and a user's hands. The tests use these too."""

import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from functools import partial

import nbformat
from jupyter_server.serverapp import list_running_servers
from playwright.sync_api import expect, sync_playwright

from fslkit.lab.lesson import PARTS
from fslkit.lab.notebooks import SHIPPED, read_notebook

LESSONS = [name for part in PARTS.values() for name in part]
NAMES = (os.environ.get("FSLKIT_BROWSER"), "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next((path for name in NAMES if name and (path := shutil.which(name))), None)
MINUTES = 60_000
PANELS = ("explore", "on_button", "serve")
OVERRIDES = {
    "@jupyterlab/notebook-extension/tracker": '{"windowingMode": "none"}',  # draw every cell
    "@jupyterlab/apputils-extension/notification": '{"fetchNews": "false"}',
}
# Timed inside the page, from the user's last touch to the frame that shows the new result.
STOPWATCH = """result => {
    window.seconds = null;
    for (const kind of ["keydown", "change", "click"])
        document.addEventListener(kind, event => window.touched = event.timeStamp, true);
    const before = result.innerHTML;
    const observer = new MutationObserver(async () => {
        if (result.innerHTML === before) return;
        observer.disconnect();
        await Promise.all([...result.querySelectorAll("img")].map(image => image.decode()));
        requestAnimationFrame(() => window.seconds = (performance.now() - window.touched) / 1000);
    });
    observer.observe(result, {childList: true, subtree: true});
}"""


@contextmanager
def browser_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        yield browser.new_page(viewport={"width": 1300, "height": 1100})
        browser.close()


@contextmanager
def jupyter_lab(folder, **variables):
    """Serve `folder` on loopback, with none of the user's own settings. Yield its address."""
    home, token = folder / ".jupyter", secrets.token_hex()
    for name, text in OVERRIDES.items():
        path = home / "lab" / "user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    variables |= {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (log := home / "log.txt").open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=folder,
            env={**os.environ, **variables, "JUPYTER_TOKEN": token},
            stdout=output,  # with no terminal of its own, JupyterLab opens login shells
            stderr=output,
        )
    try:
        while not (running := list(list_running_servers(str(home)))):
            assert server.poll() is None, f"JupyterLab did not start:\n{log.read_text()}"
            time.sleep(0.2)
        yield f"{running[0]['url']}lab/tree/lesson.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def write_lesson(name, folder, quick):
    """Save the lesson with no outputs, and return its code cells."""
    notebook = read_notebook(SHIPPED / f"{name}.ipynb")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.outputs, cell.execution_count = [], None
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += f"\nquick = {quick}"
    nbformat.write(notebook, folder / "lesson.ipynb")
    return code


def run_all(page, address, code):
    """Open the lesson and run it. Return the seconds that the run took, and its widgets."""
    page.goto(address)
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.status === 'idle'", timeout=2 * MINUTES)
    started = time.monotonic()
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    seconds = time.monotonic() - started
    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")
    assert errors.all_inner_texts() == []
    expect(page.locator(".jp-CodeCell .jp-InputPrompt", has_text=f"[{len(code)}]")).to_have_count(1)
    count = sum(cell.source.count(f"lab.{f}(") for cell in code for f in PANELS)
    panels = page.locator(".fslkit-panel")
    if count:
        expect(panels.nth(count - 1)).to_be_attached(timeout=MINUTES)
    return seconds, panels.all()


def moves(panel):
    """For each control of a panel, a function that changes it as a user would."""
    for upload in panel.locator(".fslkit-upload button").all():
        yield partial(upload_a_file, upload)
    for handle in panel.locator(".noUi-handle").all():
        value, top = (float(handle.get_attribute(f"aria-value{end}")) for end in ("now", "max"))
        yield partial(handle.press, "End" if value < top else "Home")
    for menu in panel.locator(".widget-dropdown select").all():
        index = menu.evaluate("menu => (menu.selectedIndex + 1) % menu.length")
        yield partial(menu.select_option, index=index)
    for box in panel.locator(".widget-checkbox input").all():
        yield box.click
    for field in panel.locator(".widget-text", has_not_text="or a path").locator("input").all():
        yield lambda field=field: (field.fill(field.input_value() + " "), field.press("Enter"))


def long_clip():
    """Speech, then silence to just past the five minutes that lesson 14 shows at first."""
    import numpy as np
    import soundfile

    from fslkit.audio import SPEECH_SAMPLE

    samples, rate = soundfile.read(SPEECH_SAMPLE / "austen-0890.flac")
    file = io.BytesIO()
    soundfile.write(file, np.pad(samples, (0, 305 * rate - len(samples))), rate, format="FLAC")
    return file.getvalue()


def decisions():
    """So many questions about one state that each budget needs another number of requests."""
    for number in range(1000):
        asked = {"state": "A grey sky.", "questions": {"decision": f"Rain in hour {number}?"}}
        record = {"id": number, "input": asked, "target": "yes", "option_keys": ["yes", "no"]}
        yield json.dumps(record | {"metadata": {"state_hash": "sky"}})


def photos():
    """A zipped folder of two classes, with what a Mac adds to it."""
    from PIL import Image

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("__MACOSX/things/._red", "")
        for number in range(60):
            colour = ("red", "green")[number % 2]
            with archive.open(f"things/{colour}/{number}.jpg", "w") as photo:
                Image.new("RGB", (60 + number, 40), colour).save(photo, "JPEG")
    return file.getvalue()


def upload_a_file(upload):
    """A clip, photos or records where the button asks for them, and otherwise a station's file."""
    from _federation import station

    with upload.page.expect_file_chooser() as chooser:
        upload.click()
    accepted = chooser.value.element.get_attribute("accept") or ""
    if ".flac" in accepted:
        name, content = "talk.flac", long_clip()
    elif accepted == ".zip":
        name, content = "things.zip", photos()
    elif ".jsonl" in accepted:
        name, content = "mine.jsonl", "\n".join(decisions()).encode()
    else:
        name, content = "roof.csv", station(hours=1500).to_csv(index=False).encode()
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})


def answer(panel, move, minutes=0.5):
    """Make a move, wait for the result to change, and return the seconds that it took."""
    panel.scroll_into_view_if_needed()
    panel.locator(".fslkit-result").evaluate(STOPWATCH)
    move()
    seconds = panel.page.wait_for_function("window.seconds", timeout=minutes * MINUTES)
    assert panel.locator(".fslkit-error").all_inner_texts() == []
    return seconds.json_value()


def button_of(panel):
    """The button that starts slow work, or None where each move redraws."""
    button = panel.locator("button.mod-primary")
    return button if button.count() else None
