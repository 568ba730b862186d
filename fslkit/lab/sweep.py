"""Running a sweep, and gathering its results. The folder on disk is the only state."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from fslkit._store.folder import CHECKPOINT, MARKER, Damaged, status_of, stored_settings, version_of
from fslkit._support.files import as_spreadsheet_text, write_text
from fslkit.lab.grid import FOLDER_VERSION, Trial, plan
from fslkit.lab.hosts import RayCluster, ThisMachine
from fslkit.lab.lesson import progress
from fslkit.lab.notebooks import IDLE_KERNELS, import_the_runner, stop_kernel
from fslkit.lab.style import in_notebook

if TYPE_CHECKING:
    import pandas as pd


def _folder(trial: Trial, out: Path) -> Path:
    """Look by hash, because a run's name changes when its grid gains a setting."""
    return next(out.glob(f"*_{trial.key}"), out / trial.name)


def _version(out: Path) -> int:
    """That of the folder's finished runs, or else of those that were cut short."""
    for status in out.glob("*/status.json"):
        with contextlib.suppress(KeyError, ValueError):
            return json.loads(status.read_text(encoding="utf-8"))["version"]
    runs = [marker.parent for marker in out.glob(f"*/run/{MARKER}")]
    return min(map(version_of, runs), default=FOLDER_VERSION)


def _outcome(folder: Path, labels: Iterable[str] = ()) -> dict[str, Any]:
    """The status of the run in `folder`, with the numbers of its summary if it has finished."""
    try:
        outcome = json.loads((folder / "status.json").read_text(encoding="utf-8"))
        if outcome.pop("version") > FOLDER_VERSION:
            raise RuntimeError(f"A newer fslkit wrote {folder}. Upgrade, or give another --out.")
        if outcome["status"] != "finished":
            return outcome
        summary = json.loads((folder / "run" / "summary.json").read_text(encoding="utf-8"))
    except (FileNotFoundError, KeyError, ValueError):
        return {"status": "pending", "error": ""}
    kinds = {f"bytes_{kind}": size for kind, size in summary.get("bytes_by_kind", {}).items()}
    plain = {name: value for name, value in summary.items() if not isinstance(value, dict | list)}
    plain.pop("format_version", None)
    # A task's metric may be called like one of our columns. The two counts are the settings' own.
    ours = {*outcome, *kinds, *labels, "folder"} - {"epochs", "clients"}
    return outcome | {f"own_{k}" if k in ours else k: value for k, value in plain.items()} | kinds


def _gather(trials: list[Trial], folders: dict[str, Path], out: Path) -> pd.DataFrame:
    import pandas as pd

    rows = []
    for trial in trials:
        folder = folders[trial.key]
        outcome = _outcome(folder, trial.labels)
        rows.append(trial.labels | outcome | trial.labels | trial.kept | {"folder": folder.name})
    results = pd.DataFrame(rows)
    table = results.map(as_spreadsheet_text).rename(columns=as_spreadsheet_text)
    write_text(out / "results.csv", table.to_csv(index=False, lineterminator="\n"))
    return results


def _going_on(folder: Path) -> dict[str, Any]:
    """The settings that resume a run which was cut short; none if it left no checkpoint."""
    if (folder / "run" / CHECKPOINT).exists():
        with contextlib.suppress(Damaged):
            if status_of(folder / "run") != "finished":
                return {"resume": True, "threads": stored_settings(folder / "run").threads}
    return {}


class _ThisProcess(ThisMachine):
    """Starts no kernel and writes no report, which together take longer than a short run."""

    def run(self, parameters: dict[str, Any], folder: Path, cwd: Path, timeout: int | None) -> None:
        from fslkit.api import train

        folder.mkdir(parents=True, exist_ok=True)
        try:
            train(**parameters, out=str(folder / "run"), progress=False)
        except Exception as error:
            write_text(log := folder / "traceback.txt", traceback.format_exc())
            reason = f"{type(error).__name__}: {error}".rstrip(".: ")
            raise RuntimeError(f"{reason}. See {log}.") from None


def _counting(folders: list[Path]) -> Iterable[Path]:
    """The course's bar in a notebook, and tqdm's in a terminal."""
    from tqdm import tqdm

    if in_notebook():
        return progress(folders, "Sweeping")
    return tqdm(folders, unit="run")


def _run_all(
    waiting: dict[Path, Trial],
    host: ThisMachine | RayCluster,
    workers: int | None,
    timeout: Any,
    version: int,
) -> None:
    needed = max(trial.parameters.get("threads", 1) for trial in waiting.values())
    workers = min(workers or max(1, host.cores // needed), len(waiting))
    share = max(1, host.cores // workers) if isinstance(host, ThisMachine) else 1
    # Importing torch takes longer than many a run, so runs that need the same process share it.
    needs = {str([t.parameters.get(n) for n in ("threads", "plugins")]) for t in waiting.values()}
    idle: list[Any] = []

    def run(parameters: dict[str, Any], folder: Path) -> str:
        try:
            host.run(parameters, folder, Path.cwd(), timeout)
        except RuntimeError as failure:
            return str(failure)
        return ""

    def attempt(folder: Path) -> dict[str, Any]:
        started, parameters = time.monotonic(), {"threads": share} | waiting[folder].parameters
        going_on = _going_on(folder) if isinstance(host, ThisMachine) else {}
        error = run(parameters | going_on, folder) if going_on else ""
        if not going_on or "Cannot resume" in error or "is damaged" in error:
            shutil.rmtree(folder, ignore_errors=True)  # what a failed or killed attempt left
            error = run(parameters, folder)
        seconds = round(time.monotonic() - started, 2)
        return {
            "status": "failed" if error else "finished",
            "error": error,
            "wall_seconds": seconds,
        }

    def record(folder: Path, outcome: dict[str, Any]) -> None:
        write_text(folder / "status.json", json.dumps({"version": version} | outcome))

    if isinstance(host, _ThisProcess):  # on this thread, the only one that an interrupt reaches
        for folder in _counting(list(waiting)):
            record(folder, attempt(folder))
        return
    kernels = idle if len(needs) == 1 else None
    pool = ThreadPoolExecutor(workers, initializer=IDLE_KERNELS.set, initargs=(kernels,))
    try:
        folders = {pool.submit(attempt, folder): folder for folder in waiting}
        completed = as_completed(folders)
        for _ in _counting(list(waiting)):
            done = next(completed)
            record(folders[done], done.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        host.close()
        pool.shutdown()
        for kernel in idle:
            stop_kernel(kernel, now=True)


def run_sweep(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    workers: int | None = None,
    ray_address: str | None = None,
    timeout: int | None = None,
) -> pd.DataFrame:
    """Run what is not yet finished of a sweep file, or of a dict like one; return a row per run.

    A run that fails is recorded in `status` and `error`, and tried again by the next call.
    `workers=0` trains in this process and writes no reports, which suits runs of a few seconds.

    >>> sweep = {"settings": {"epochs": 1}, "grid": {"codec": ["float32", "int8"]}}
    >>> run_sweep(sweep, "codecs", workers=0)[["codec", "status"]].values.tolist()
    [['float32', 'finished'], ['int8', 'finished']]
    """
    from fslkit._store.outputs import check_output, files_read

    if workers is not None and workers < 0:
        raise ValueError(f"workers must be at least 1, or 0 for this process, not {workers}.")
    if workers == 0 and (ray_address or timeout is not None):
        raise ValueError("workers=0 trains in this process, so it takes no ray_address or timeout.")
    import_the_runner()
    root = Path(out).absolute()
    trials = plan(sweep, version := _version(root))
    if kept := {name: value for trial in trials for name, value in trial.kept.items()}:
        listed = ", ".join(f"{name}={value!r}" for name, value in kept.items())
        warnings.warn(
            f"{out} was begun with other defaults, and keeps them: {listed}. For today's, give "
            "another folder.",
            stacklevel=2,
        )
    for trial in trials:
        check_output(root / "results.csv", files_read(**trial.parameters))
    root.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(root / ".lock", timeout=0))
        except filelock.Timeout:
            raise RuntimeError(f"Another sweep is running in {out}. Wait, or stop it.") from None
        folders = {trial.key: _folder(trial, root) for trial in trials}
        waiting = {folders[trial.key]: trial for trial in trials}
        waiting = {f: trial for f, trial in waiting.items() if _outcome(f)["status"] != "finished"}
        try:
            if waiting:
                here = _ThisProcess if workers == 0 else ThisMachine
                host = RayCluster(ray_address) if ray_address else here()
                if isinstance(host, RayCluster):
                    stack.callback(host.disconnect)
                _run_all(waiting, host, 1 if workers == 0 else workers, timeout, version)
        finally:
            results = _gather(trials, folders, root)  # an interrupted sweep leaves a table too
    return results
