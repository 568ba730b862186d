"""A worker of the processes and Ray engines. It rebuilds the run from names, with no pickle."""

import json
import os
import signal
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from fslkit.settings import Settings, own
from fslkit.settings.plugins import load_plugins
from fslkit.settings.resolve import restored_settings
from fslkit.split.model.layers import repeatably
from fslkit.split.model.learner import import_optimizers
from fslkit.split.plan import Plan, make_plan, take_cores
from fslkit.split.simulation.hosts import Hosts
from fslkit.split.state import pack_tree, unpack_tree
from fslkit.split.transport.connection import Connection
from fslkit.split.transport.workers import work
from fslkit.weather.settings import READING

# What a client builds for itself.
NAMED = ("task", "method", "codec", "gradient_codec", "sync_codec")


def check_rebuildable(settings: Settings, where: str = "") -> None:
    where, values = where or f"With engine={settings.engine}", dict(settings)
    for name in NAMED:
        if not isinstance(values[name], str | None):
            raise ValueError(
                f"{where}, {name} must be a name. Call fslkit.register_{name.split('_')[-1]} "
                "in a file, and give that file in plugins."
            )
    if callable(settings.optimizer):
        raise ValueError(f"{where}, optimizer must be adam, adamw or sgd, and no function.")
    for name in own.declared_by(values, "task", "method"):
        if values[name] is not None and not own.is_plain(values[name]):
            raise ValueError(f"{where}, {name} must be a number, text, or a list or dict of those.")


def pack_job(plan: Plan, address: str, token: str, tls: bool) -> bytes:
    """Plugins, stations and initial weights travel along, so a node needs none of the files."""
    settings, stations = plan.settings, None
    stored = {k: v for k, v in settings.to_dict().items() if k not in ("init_from", "link")}
    if settings.task != "rain" and not isinstance(settings.data, str | None):
        raise ValueError(f"With engine={settings.engine}, this task's data must be a path.")
    if settings.task == "rain":
        from fslkit.weather.stations import load_stations

        with warnings.catch_warnings(action="ignore"):  # they were shown at the first reading
            stations = load_stations(settings.data, **{k: getattr(settings, k) for k in READING})
        stored = {k: v for k, v in stored.items() if k not in READING}
    job = {
        "settings": stored,
        "stations": stations,
        "plugins": [Path(path).expanduser().read_bytes() for path in settings.plugins],
        "weights": plan.roles.initial_state(plan.roles.deepest),
        "connection": {"address": address, "token": token, "tls": tls},
    }
    return pack_tree(job)


def _rebuild(job: dict[str, Any]) -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        for path, source in zip(job["settings"]["plugins"], job["plugins"], strict=True):
            if not Path(path).expanduser().is_file():  # on another node
                path = os.path.join(folder, Path(path).name)
                Path(path).write_bytes(source)
            load_plugins([path])
    data = {"data": job["stations"]} if job["stations"] else {}
    with warnings.catch_warnings(action="ignore"):
        plan = make_plan(restored_settings(job["settings"] | data))
    plan.roles.load_initial(job["weights"])
    return plan


class Worker:
    def started(self) -> None:
        """Returns once Ray has found this worker a place."""

    def run(self, packed: bytes, number: int) -> None:
        """Host this worker's clients until the run ends."""
        job, lasting = unpack_tree(packed), ExitStack()

        @cache
        def hosts() -> Hosts:  # within the first job, whose result can tell of an error
            take_cores(plan := _rebuild(job))
            lasting.enter_context(repeatably(plan.roles.halves.device))
            import_optimizers()
            return Hosts(plan)

        with lasting:
            work(Connection(**job["connection"]), number, lambda each: hosts().run(each))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    number, size = json.loads(sys.stdin.buffer.readline())
    job = sys.stdin.buffer.read(size)

    def follow_parent() -> None:
        os.read(0, 1)  # returns when the parent is gone, however it went
        os._exit(1)

    if os.name == "posix":  # on Windows a blocked read stalls imports; the stream's end will do
        threading.Thread(target=follow_parent, daemon=True).start()
    Worker().run(job, number)


if __name__ == "__main__":
    main()
