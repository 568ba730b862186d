"""Serving a run from a notebook, while the kernel stays free."""

from __future__ import annotations

import asyncio
import html
import shlex
import shutil
import sys
import sysconfig
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fslkit._support.messages import require
from fslkit.lab.lesson import run_folder
from fslkit.lab.style import COLOURS, image_tag, in_notebook, notice, png
from fslkit.lab.watching import ALT, NOT_READY, REDRAW_SECONDS, draw_federation, look_at
from fslkit.lab.widgets import show_live

if TYPE_CHECKING:
    from fslkit.runs import Run

LINES_SHOWN = 6
_servers: list[Classroom] = []


def _text(lines: str) -> str:
    return f'<pre style="white-space: pre-wrap; line-height: 1.4">{html.escape(lines)}</pre>'


def _folder(options: dict[str, Any]) -> str:
    return options.get("out") or run_folder("class", latest=bool(options.get("resume")))


def _on_this_machine(line: str) -> str:
    """With the command's whole path, since a login shell forgets Jupyter's environment."""
    script = shutil.which("fslkit", path=sysconfig.get_path("scripts"))
    command = [script] if script else [sys.executable, "-m", "fslkit"]
    return line if sys.platform == "win32" else shlex.join(command) + line.removeprefix("fslkit")


def _stop_button() -> Any:
    anywidget, traitlets = require("anywidget", "lab"), require("traitlets", "lab")

    class Stop(anywidget.AnyWidget):  # type: ignore[name-defined]
        _esm = Path(__file__).with_name("stop.js").read_text(encoding="utf-8")
        disabled = traitlets.Bool().tag(sync=True)
        waiting = traitlets.Bool().tag(sync=True)

    return Stop()


class Classroom:
    """A server on a thread of its own. `line` is the command that its clients run."""

    def __init__(self, options: dict[str, Any]) -> None:
        widgets = require("ipywidgets", "lab")
        self._heading, self._view, self._button = widgets.HTML(), widgets.HTML(), _stop_button()
        self._button.on_msg(lambda *_: self._stopping.set())
        self._drawing: asyncio.Task[None] | None = None
        self._start(options)

    def _start(self, options: dict[str, Any]) -> None:
        from fslkit._launch.serving import LOOPBACK
        from fslkit.split.transport.security import is_loopback

        self._options, self._out = options, _folder(options)
        self._said: deque[str] = deque(maxlen=LINES_SHOWN)
        self._invitation: Future[str] = Future()
        self._outcome: Future[Run] = Future()
        self._stopping = threading.Event()
        threading.Thread(target=self._serve, name="fslkit-classroom", daemon=True).start()
        advice, _, line = self._invitation.result().rpartition("\n")
        self.line = here = _on_this_machine(line.strip())
        if not is_loopback(options.get("host", LOOPBACK)):
            self.line = line.strip()
            advice += f"\n{line}\nIn a terminal on this machine:"
        self._heading.value = _text(f"{advice}\n  {here}")
        self._button.disabled = False
        # On the kernel's own loop, since matplotlib must not draw on two threads at once.
        with suppress(RuntimeError):  # a script has no loop
            if self._drawing:
                self._drawing.cancel()
            self._drawing = asyncio.get_running_loop().create_task(self._follow())

    def _serve(self) -> None:
        from fslkit._launch.serving import serve_until
        from fslkit.runs import load_run

        options: dict[str, Any] = {"progress": False} | self._options
        options |= {"out": self._out, "say": self._say}
        try:
            try:
                self._outcome.set_result(serve_until(self._stopping, **options))
            except KeyboardInterrupt:
                self._said.append("Stopped. To go on, serve again with resume=True.")
                self._outcome.set_result(load_run(self._out))
        except Exception as error:
            self._said.append(str(error))
            self._outcome.set_exception(error)
            if not self._invitation.done():  # a mistake in the settings belongs to the cell
                self._invitation.set_exception(error)

    def _say(self, sentence: str) -> None:
        if self._invitation.done():
            self._said.append(sentence)
        else:
            self._invitation.set_result(sentence)

    async def _follow(self) -> None:
        while not self._button.disabled:
            self._button.disabled, picture = self._outcome.done(), ""
            with suppress(*NOT_READY):
                picture = image_tag(png(draw_federation(*look_at(self._out))), ALT)
            self._view.value = picture + _text("\n".join(self._said.copy()))
            await asyncio.sleep(REDRAW_SECONDS)

    def wait(self, timeout: float | None = None) -> Run:
        """Wait for the end, and return the run or raise what ended it.

        Interrupting the wait stops the server.
        """
        try:
            self._button.waiting = True
            return self._outcome.result(timeout)
        except KeyboardInterrupt:
            run = self.stop()
            if not in_notebook():
                raise
            return run
        finally:
            self._button.waiting = False

    def stop(self) -> Run:
        """Stop as Ctrl-C would. The clients wait, and `resume=True` goes on from here."""
        self._stopping.set()
        return self._outcome.result()

    def _is_in_the_way(self, options: dict[str, Any]) -> bool:
        from fslkit._launch.serving import PORT

        ours, theirs = (given.get("port", PORT) for given in (self._options, options))
        folders = {Path(out).expanduser().resolve() for out in (self._out, _folder(options))}
        return ours == theirs != 0 or len(folders) == 1

    def _offer_to_replace(self, options: dict[str, Any]) -> Any:
        changes = ", ".join(
            f"{name}={self._options.get(name)!r} in place of {options.get(name)!r}"
            for name in self._options | options
            if self._options.get(name) != options.get(name)
        )
        problem = f"No new server was started, as an earlier one is still running, with {changes}."
        if not in_notebook():
            raise RuntimeError(f"{problem} Call its stop(), or give another port and out.")
        widgets = require("ipywidgets", "lab")
        note = widgets.HTML(notice(problem, COLOURS["orange"])["text/html"])
        button = widgets.Button(description="Replace it", button_style="warning")

        def replace(_: Any) -> None:
            if button.disabled:
                return  # the second half of a double click
            button.disabled = True
            try:
                self.stop()
                self._start(options)
            except Exception as error:  # Jupyter would hide it in its log
                note.value = notice(f"No server is running: {error}", COLOURS["red"])["text/html"]
            else:
                note.value, button.layout.display = "", "none"

        button.on_click(replace)
        return widgets.VBox([note, button])

    def _show(self, *above: Any) -> None:
        """Also the other servers' buttons, which are gone if this cell started one of them."""
        widgets = require("ipywidgets", "lab")
        others = [
            widgets.HBox([other._button, widgets.Label(f"Also running: {other._out}")])
            for other in _servers
            if other is not self
        ]
        still = {"text/plain": f"[In Jupyter, the line to hand out and a live view of {self._out}]"}
        show_live([*above, self._heading, self._button, self._view, *others], still, {})


def serve(**options: Any) -> Classroom:
    """Start `fslkit.serve(**options)`, and show its join line, a live view and a Stop button.

    It returns at once, with an object that has `line`, `wait()` and `stop()`. Running the cell
    again shows the server that it has already started, and offers to replace that if the arguments
    have changed. With no `out`, `resume=True` goes on with the latest server's run. The view pauses
    while another cell runs.

    >>> import fslkit
    >>> server = serve(port=0, clients=1, epochs=1, out="class")
    [In Jupyter, the line to hand out and a live view of class]
    >>> fslkit.join(server.line.split()[-1], shard="1/3", say=lambda line: None)
    >>> server.wait().status
    'finished'
    """
    for server in filter(lambda server: server._stopping.is_set(), _servers):
        server._outcome.exception()  # waits until its port and its folder are free
    _servers[:] = [server for server in _servers if not server._outcome.done()]
    for server in _servers:
        if server._options == options:
            server._show()
            return server
    for server in _servers:
        if server._is_in_the_way(options):
            server._show(server._offer_to_replace(options))
            return server
    _servers.append(server := Classroom(options))
    server._show()
    return server
