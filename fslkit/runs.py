"""Reading a run folder. See docs/formats.md."""

import io
import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fslkit._store.folder import (
    MARKER,
    TABLES,
    TENSORS,
    read_file,
    status_of,
    stored_settings,
    text_of,
)
from fslkit.settings import Settings, names

__all__ = ["Run", "load_run"]

_FALLING = ("loss", "wer", "cer")  # for summaries that do not say which way is better


class _OnFirstUse:
    """`Run.task`. Building it needs torch, which reading a run's tables does not."""

    def __get__(self, run: Any, owner: type) -> Any:
        if run is not None and vars(run).get("task") is None and run.status == "finished":
            vars(run)["task"] = _trained_task(run)
        return None if run is None else vars(run).get("task")

    def __set__(self, run: Any, task: Any) -> None:
        vars(run)["task"] = task


@dataclass(repr=False, eq=False)
class Run:
    """A run folder's contents. `fslkit.train` returns one, and `load_run` opens one from disk.

    The four tables are pandas DataFrames. docs/results.md lists all their columns, and all the keys
    of the summary.

    Attributes:
        path: The run folder.
        status: "finished", "interrupted", "failed" or "running". A run that was killed still says
            "running".
        settings: Every setting that the run had, as in `run.settings.epochs`.
        summary: The results. `validation_score` is the one to choose settings by, `test_score` the
            one to report, and `metric` their name. `bytes_total` and `simulated_seconds` are the
            cost. It is empty until the run has finished.
        history: A row for each epoch, with the training `loss` and the `validation_score`, which is
            NaN in an epoch with no validation. `bytes_up`, `bytes_down` and `simulated_seconds`
            count from the start of the run.
        steps: A row for each batch of each `client`, with its `epoch`, its `Loss`, and whatever the
            method logs. `phase` tells training from validation and the test.
        predictions: A row for each test example, with its `client`, its `target`, and what the kept
            weights predict.
        timeline: A row for each stretch of simulated time in which a `client` computes, uploads,
            waits or downloads: its `activity`, `start` and `end`. It is empty without a `link`.
        tensors: Lists of the activations, gradients and updates that crossed the cut. It is empty
            unless the setting `record` asks for some.
        task: The Task, with the kept weights in its halves `task.client` and `task.server`.

    >>> import fslkit
    >>> run = fslkit.train(epochs=2)
    >>> run.summary["metric"], run.history["epoch"].tolist()
    ('average_precision', [1, 2])
    >>> run.steps.query("phase == 'train'").groupby("client").size().to_dict()
    {'jfk': 20, 'laguardia': 20, 'newark': 20}
    """

    path: Path
    status: str
    settings: Settings
    summary: dict[str, Any]
    history: pd.DataFrame
    steps: pd.DataFrame
    predictions: pd.DataFrame
    timeline: pd.DataFrame
    tensors: dict[str, list[Any]] = field(default_factory=dict)
    task: Any = _OnFirstUse()

    def __post_init__(self) -> None:
        self._objects: dict[str, Any] = {}  # what the stored settings only name

    def reached(self, score: float) -> pd.Series | None:
        """The first row of `history` with this score or a better one, and None if there is none.

        That is the test score where the task has a test set, and else the validation score.

        >>> import fslkit
        >>> run = fslkit.train(epochs=2)
        >>> int(run.reached(0.0)["epoch"]), run.reached(1.1)
        (2, None)
        """
        curve = self.history.get("test_score", self.history.get("validation_score"))
        if curve is None:
            return None
        rises = self.summary.get("higher_is_better", self.summary.get("metric") not in _FALLING)
        rows = self.history[curve >= score if rises else curve <= score]
        return rows.iloc[0] if len(rows) else None

    def __repr__(self) -> str:
        shown = ("validation_score", "test_score", "bytes_total")
        known = [name for name in shown if self.summary.get(name) is not None]
        figures = "".join(f", {name}={self.summary[name]:.4g}" for name in known)
        return f"<Run {self.path.name}: {self.status}{figures}>"


def load_run(path: str | os.PathLike[str], task: Any = None, method: Any = None) -> Run:
    """Open a run folder, finished or not. This never runs the plugins that the folder names.

    Args:
        task: For `Run.task`: the Task or its function, unless it was trained under a name that is
            built in or registered. It is built on first use, with `data` unset.
        method: Likewise, and only for a method that has `adapt`, `to_cut` or `from_cut`.

    >>> import fslkit
    >>> _ = fslkit.train(epochs=1, out="first")
    >>> run = load_run("first")
    >>> run.status, len(run.history), run.task.name
    ('finished', 1, 'rain')
    """
    folder = Path(path).expanduser()
    status = status_of(folder)
    if status is None:
        raise FileNotFoundError(f"{folder} is not a run folder: it has no {MARKER}.")
    settings, finished = stored_settings(folder), status == "finished"
    summary = read_file(folder / "summary.json", _read_summary) if finished else {}
    advice = "Restore it." if finished else "Resuming the run writes it again."
    tables: dict[str, Any] = {name: pd.DataFrame() for name in TABLES}
    for name in TABLES:
        if (file := folder / f"{name}.parquet").exists() or (finished and name != "timeline"):
            tables[name] = read_file(file, read_table, advice)
    tensors = read_file(folder / TENSORS, _read_tensors) if (folder / TENSORS).exists() else {}
    run = Run(folder, status, settings, summary, tensors=tensors, **tables)
    run._objects = {k: v for k, v in (("task", task), ("method", method)) if v is not None}
    return run


def _trained_task(run: Run) -> Any:
    from fslkit.split.predicting import TrainedModel

    if "task" not in run._objects and run.settings.task not in names.known("task"):
        advice = "Register it, or give it to load_run as task."
        warnings.warn(f"{run.path} has the task {run.settings.task}. {advice}", stacklevel=3)
        return None
    return TrainedModel(run.path, **run._objects).task


def read_table(file: Path) -> pd.DataFrame:
    """Given a path, Arrow opens it twice, and a run in progress may replace it in between."""
    return pd.read_parquet(io.BytesIO(file.read_bytes()))


def _read_summary(file: Path) -> dict[str, Any]:
    summary = dict(json.loads(text_of(file)))
    if "test_score" not in summary:
        raise ValueError("it has no results")
    return summary


def _read_tensors(file: Path) -> dict[str, list[Any]]:
    from safetensors.torch import load  # torch is slow to import, and most runs record nothing

    tensors: dict[str, list[Any]] = {}
    for name, tensor in sorted(load(file.read_bytes()).items()):
        tensors.setdefault(name.partition("/")[0], []).append(tensor)
    return tensors
