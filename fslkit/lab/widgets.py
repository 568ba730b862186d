"""Widgets around a plain view function, which also leave a static picture in the notebook."""

import html
import inspect
import tempfile
import time
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fslkit._support.messages import require, unknown
from fslkit.lab.style import figure_output, in_notebook, publish

WIDGET = "application/vnd.jupyter.widget-view+json"
RUN_THE_CELL = "To use the controls, open this notebook in Jupyter and run it from the top."
_HIDE_STILL = "<style>.%s {display: none}</style>"
_HIDE_DEAD = """<style>.jp-OutputArea-child:has(+ * .fslkit-still)
.jp-OutputArea-output.jupyter-widgets:not(:has(.fslkit-panel)) {display: none}</style>"""
PANELS: list["Panel"] = []  # every panel of this kernel, so that tests can work its controls


def _uploader(accept: str) -> Any:
    """ipywidgets' own FileUpload loses a file of over 10 MB, and stops working after that."""
    anywidget, traitlets = require("anywidget", "lab"), require("traitlets", "lab")

    class Uploader(anywidget.AnyWidget):  # type: ignore[name-defined]
        _esm = Path(__file__).with_name("upload.js").read_text(encoding="utf-8")
        accept = traitlets.Unicode().tag(sync=True)
        replaced = traitlets.Int().tag(sync=True)

    return Uploader(accept=accept).add_class("fslkit-upload")


class Files:
    """A control for a student's own files: an upload of any size, or a path.

    It suits `explore` and `on_button`. The view gets a list of paths, at first empty.
    `accept` lists the endings to offer, as in ".csv,.txt". A folder's path gives its files with
    those endings, or with `folders` the folder itself. Uploads keep their names, in a folder that
    lasts as long as the kernel.

    >>> Path("garden.csv").touch()
    >>> files = Files(accept=".csv")
    >>> files.path.value = "garden.csv"
    >>> [path.name for path in files.value]
    ['garden.csv']
    """

    def __init__(self, accept: str = "", *, folders: bool = False) -> None:
        widgets = require("ipywidgets", "lab")
        self._takes_folders = folders
        self._endings = tuple(ending.strip().lower() for ending in accept.split(","))
        self._store = tempfile.TemporaryDirectory(prefix="fslkit-uploads-")
        self._arriving = Path(self._store.name)
        self._uploaded: list[Path] = []
        self._listeners: list[Callable[[Any], None]] = []
        self.path = widgets.Text(description="or a path", continuous_update=False)
        self.path.observe(self._changed, names="value")
        self._uploader = _uploader(accept)
        self._uploader.on_msg(self._receive)
        layout = widgets.Layout(flex_flow="row wrap", align_items="center")
        self.widget = widgets.HBox([self._uploader, self.path], layout=layout)

    @property
    def value(self) -> list[Path]:
        typed = self.path.value.strip().strip("\"'")  # Windows copies a path with its quotes
        if not typed:
            return self._uploaded
        path = Path(typed).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"There is no {path}. A relative path starts at {Path.cwd()}.")
        if self._takes_folders or not path.is_dir():
            return [path]
        files = [file for file in sorted(path.glob("[!.]*")) if file.is_file()]
        if not (found := [file for file in files if file.name.lower().endswith(self._endings)]):
            raise FileNotFoundError(f"{path} has no {' or '.join(self._endings)} files.")
        return found

    def observe(self, listener: Callable[[Any], None], names: str = "value") -> None:
        """Call `listener` whenever the files change, as an ipywidget would."""
        self._listeners.append(listener)

    def _changed(self, change: Any) -> None:
        self._uploader.replaced += bool(self.path.value)
        for listener in self._listeners:
            listener(change)

    def _receive(self, uploader: Any, message: dict[str, str], buffers: list[bytes]) -> None:
        """A view never sees half a file: an upload counts once its last piece is here."""
        try:
            if message["step"] == "start":
                self._arriving = Path(tempfile.mkdtemp(dir=self._store.name))
            elif message["step"] == "piece":
                with (self._arriving / Path(message["name"]).name).open("ab") as file:
                    file.writelines(buffers)
        except OSError as error:
            return uploader.send(error.strerror)
        uploader.send("")
        if message["step"] == "end":
            self._uploaded = sorted(self._arriving.iterdir())
            if self.path.value:
                self.path.value = ""  # which tells the listeners
            else:
                self._changed(message)


def _render(result: Any, alt: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Turn what a view returned into a notebook output that has an HTML form."""
    if isinstance(result, Figure):
        return figure_output(result, alt)
    if isinstance(result, tuple):
        page = "".join(_render(part, alt)[0]["text/html"] for part in result)
    elif hasattr(result, "_repr_html_"):
        page = result._repr_html_()
    elif isinstance(result, str):
        page = f'<pre style="white-space: pre-wrap">{html.escape(result)}</pre>'
    else:
        raise TypeError(f"A view returns a figure, a table or text, not {type(result).__name__}.")
    return {"text/html": page, "text/plain": alt}, {}


class Panel:
    """Controls above the result of `view`, which takes their values as keywords."""

    def __init__(self, view: Callable[..., Any], alt: str, controls: dict[str, Any]) -> None:
        self.widgets = require("ipywidgets", "lab")
        self.view, self.alt = view, alt
        self.controls = {name: self._control(name, choice) for name, choice in controls.items()}
        self.result = self.widgets.HTML().add_class("fslkit-result")
        self.button: Any = None
        self.error: BaseException | None = None
        PANELS.append(self)

    def _control(self, name: str, choice: Any) -> Any:
        parameters = inspect.signature(self.view).parameters
        if name not in parameters:
            raise ValueError(unknown("parameter of the view", name, parameters))
        if isinstance(choice, Files):
            return choice
        control = choice
        if not isinstance(choice, self.widgets.Widget):
            control = self.widgets.interactive.widget_from_abbrev(choice, parameters[name].default)
        if control is None:
            raise ValueError(f"Give {name} as (low, high), a list of options, a bool or a widget.")
        control.description = control.description or name.replace("_", " ")
        if hasattr(control.style, "description_width"):
            control.style.description_width = "initial"
        if hasattr(control, "continuous_update"):
            control.continuous_update = False  # dragging would queue a redraw per pixel
        return control

    def _value(self, control: Any) -> Any:
        """An upload is a tuple of files in ipywidgets 8, and a dict by name in Colab's 7."""
        if isinstance(control, self.widgets.FileUpload) and isinstance(control.value, dict):
            files = control.value.values()
            return tuple(file["metadata"] | {"content": file["content"]} for file in files)
        return control.value

    def draw(self, **extra: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values = {name: self._value(control) for name, control in self.controls.items()}
        data, metadata = _render(self.view(**values, **extra), self.alt)
        self.result.value = data["text/html"]
        return data, metadata

    def redraw(self, **extra: Any) -> None:
        """Draw for a callback, where Jupyter would hide an exception in its log."""
        self.error = None
        try:
            self.draw(**extra)
        except (Exception, KeyboardInterrupt) as error:
            self.error, text = error, f"{type(error).__name__}: {error}"
            if isinstance(error, KeyboardInterrupt):
                text = "Interrupted, so there is no result."
            text = html.escape(text)
            self.result.value = f'<p class="fslkit-error" role="alert"><b>{text}</b></p>'

    def show(self, data: dict[str, Any], metadata: dict[str, Any], *extra: Any) -> None:
        """Show the widget while its kernel lives, and `data` everywhere else."""
        controls = [c.widget if isinstance(c, Files) else c for c in self.controls.values()]
        row = self.widgets.HBox([*controls, *extra], layout={"flex_flow": "row wrap"})
        show_live([row, self.result], data, metadata)


def show_live(children: list[Any], data: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Show widgets, and `data` for when they are gone.

    A reopened notebook shows an error for a widget even if its output has a picture too. So
    the picture is an output of its own, and whichever of the two should be seen hides the other.
    """
    widgets, name = require("ipywidgets", "lab"), f"fslkit-{uuid.uuid4().hex[:8]}"
    hiding = widgets.HTML(_HIDE_STILL % name, layout={"display": "none"})
    box = widgets.VBox([*children, hiding]).add_class("fslkit-panel")
    # Written out, as ipywidgets 7 has no method that returns it.
    view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
    page = data.get("text/html") or f"<p>{html.escape(data['text/plain'])}</p>"
    if not in_notebook():
        return publish(data, metadata)
    publish({WIDGET: view, "text/plain": ""}, {})
    publish(data | {"text/html": f'<div class="fslkit-still {name}">{page}</div>'}, metadata)
    line = f'<p class="{name}">{_HIDE_DEAD}<i>{RUN_THE_CELL}</i></p>'
    publish({"text/html": line, "text/plain": RUN_THE_CELL}, {})


def explore(view: Callable[..., Any], /, *, alt: str, **controls: Any) -> None:
    """Show `view(**values)`, and again whenever a control moves. It should take under 0.5 s.

    A control is `(low, high[, step])`, a list of options, a bool, a string or an ipywidget, and
    starts at the view's default. A view returns a figure, a table, text, or a tuple of those.
    `Files` gives the view a list of paths. ipywidgets' `FileUpload`, which Jupyter limits to
    10 MB, gives it a tuple of dicts with `name` and `content`.

    >>> explore(lambda bits=4: f"{2**bits} levels", alt="Levels by bit width.", bits=(1, 8))
    Levels by bit width.
    """
    panel = Panel(view, alt, controls)
    for control in panel.controls.values():
        control.observe(lambda change: panel.redraw(), names="value")
    panel.show(*panel.draw())


def _clicked_at() -> float | None:
    """When the browser sent the message that is being handled, by the browser's own clock."""
    kernel = getattr(require("IPython", "lab").get_ipython(), "kernel", None)
    header = kernel.get_parent().get("header", {}) if kernel else {}
    sent = header.get("date") if header.get("msg_type") == "comm_msg" else None
    return sent.timestamp() if isinstance(sent, datetime) else None


def on_button(
    work: Callable[..., Any], /, *, alt: str, label: str = "Run", **controls: Any
) -> None:
    """Like `explore`, for slow work: nothing runs until the button is pressed.

    `work` also gets the keyword `progress`, a function to call with the fraction done.

    >>> on_button(lambda progress, n=5: f"{n} epochs done", alt="The result.", n=(1, 20))
    [In Jupyter, a 'Run' button draws: The result.]
    """
    panel = Panel(work, alt, controls)
    bar = panel.widgets.FloatProgress(min=0, max=1)
    panel.button = panel.widgets.Button(description=label, button_style="primary")
    busy_until = 0.0

    def press(button: Any) -> None:
        # A second click can be on its way before the button turns grey. It waits in the kernel.
        nonlocal busy_until
        clicked, started = _clicked_at(), time.monotonic()
        if button.disabled or (clicked and clicked < busy_until):
            return
        button.disabled, bar.value = True, 0
        try:
            panel.redraw(progress=lambda fraction: setattr(bar, "value", fraction))
            bar.value = 0 if panel.error else 1
        finally:
            busy_until = (clicked or 0) + time.monotonic() - started
            button.disabled = False

    panel.button.on_click(press)
    panel.show(
        {"text/plain": f"[In Jupyter, a {label!r} button draws: {alt}]"}, {}, panel.button, bar
    )
