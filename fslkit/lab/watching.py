"""Watching a served run from a notebook.

The view only reads the run folder, so it cannot disturb the run.
"""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from fslkit._store.folder import JOINED, Damaged, stored_settings
from fslkit.lab.plots import _curves
from fslkit.lab.style import COLOURS, PLAIN, figure_output, publish

if TYPE_CHECKING:
    import pandas as pd

    from fslkit.runs import Run

REDRAW_SECONDS = 2.0
STALE_SECONDS = 30.0  # a server rewrites clients.parquet every second
MOST_SHOWN = 60
CLIENTS = "clients.parquet"
ALT = "Loss and score by epoch, and each client's steps, round trip and bytes."
NOT_READY = (FileNotFoundError, Damaged)  # as while a server is making or clearing its folder
STATES = {"working": "blue", "waiting": "sky", "finished": "green", "away": "red"}


def watch(path: str | os.PathLike[str], *, wait: float = 600) -> None:
    """Draw the clients, links, bytes and loss of a served run, until it ends or you interrupt.

    Args:
        path: The server's `out`. A relative one is also looked for in the folder above, since a
            notebook's kernel starts in the notebook's folder.
        wait: Seconds to wait for a server to start, or to come back after it has stopped.

    >>> import concurrent.futures, queue, fslkit
    >>> said, pool = queue.Queue(), concurrent.futures.ThreadPoolExecutor()
    >>> _ = pool.submit(fslkit.serve, port=0, clients=1, epochs=1, out="class", say=said.put)
    >>> fslkit.join(said.get(timeout=60).split()[-1], shard="1/3", say=said.put)
    >>> watch("class")
    Loss and score by epoch, ...
    """
    display_id = uuid.uuid4().hex
    with suppress(KeyboardInterrupt):
        for number, output in enumerate(_outputs(Path(path).expanduser(), wait)):
            publish(*output, display_id=display_id, update=number > 0)


def _outputs(path: Path, wait: float) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    places = list(dict.fromkeys([Path.cwd() / path, Path.cwd().parent / path]))
    waiting = {"text/plain": f"Waiting for a server to write to {' or '.join(map(str, places))}"}
    deadline = time.time() + wait
    while True:
        folder = max(places, key=_last_sign_of_life)
        try:
            clients, run, status = look_at(folder)
        except NOT_READY:
            if time.time() > deadline or _is_simulation(folder):
                raise
            yield waiting, {}
        else:
            deadline = _last_sign_of_life(folder) + wait
            yield figure_output(draw_federation(clients, run, status), ALT)
            if status == "finished" or (status != "running" and time.time() > deadline):
                return
        time.sleep(REDRAW_SECONDS)


def _last_sign_of_life(folder: Path) -> float:
    with suppress(FileNotFoundError):
        return (folder / CLIENTS).stat().st_mtime
    return 0.0


def _is_simulation(folder: Path) -> bool:
    with suppress(Damaged):
        return stored_settings(folder).data != JOINED
    return False


def look_at(folder: str | os.PathLike[str]) -> tuple[pd.DataFrame, Run, str]:
    """A served run's clients, the run, and its status as it is now."""
    from fslkit.runs import load_run, read_table

    run = load_run(folder)
    if not (written := _last_sign_of_life(run.path)):
        raise FileNotFoundError(f"{folder} is not the folder of a run of fslkit serve.")
    clients = read_table(run.path / CLIENTS)
    is_gone = run.status == "running" and time.time() - written > STALE_SECONDS
    status = "server gone" if is_gone else run.status
    if status not in ("running", "finished"):  # the table is as the server last saw them
        clients["state"] = clients["state"].where(clients["state"] == "finished", "away")
    return clients, run, status


def draw_federation(clients: pd.DataFrame, run: Run, status: str) -> Figure:
    history, expected = run.history, max(run.settings.clients or 0, len(clients))
    laggards = clients.sort_values("step")[:MOST_SHOWN]  # they matter most
    shown = laggards.sort_values("client")
    height = 0.9 + 0.17 * max(len(shown), 4)
    with matplotlib.rc_context(PLAIN):
        figure = Figure(figsize=(9, 3 + height))
        grid = figure.add_gridspec(2, height_ratios=[2.4, height])
        top, bottom = (figure.add_subfigure(grid[row]) for row in range(2))
        here = (clients["state"] != "away").sum()
        figure.suptitle(f"{status}: {here} of {expected} clients, {len(history)} epochs done")
        if len(history):
            loss, score = top.subplots(1, 2)
            _curves(loss, score, history)
        else:
            top.text(0.5, 0.5, "Loss and score appear after the first epoch.", ha="center")
        colours = [COLOURS[STATES[state]] for state in shown["state"]]
        panels = {"step": "Step reached", "round_trip_ms": "Last round trip, ms", "bytes": "Bytes"}
        for axes, column in zip(bottom.subplots(1, 3, sharey=True), panels, strict=True):
            axes.barh(range(len(shown)), shown[column].astype(float), color=colours)
            axes.set_yticks(range(len(shown)), [name[:24] for name in shown["client"]], size=8)
            axes.set(title=panels[column], ylim=(max(len(shown), 1) - 0.4, -0.6))
            axes.set_xlim(0, max(axes.get_xlim()[1], 1))  # whole numbers, even with no clients
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.xaxis.set_major_formatter(EngFormatter())
            axes.grid(False, axis="y")
        keys = [Patch(color=COLOURS[colour], label=state) for state, colour in STATES.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure
