"""The calls that most users need."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from fslkit._launch.cuts import cut_table
from fslkit._launch.engines import check_engine, engine_for
from fslkit._launch.finish import finish_run, running
from fslkit._launch.hosting import SCHEME, ask_host, trained_model
from fslkit._launch.progress import data_overview, reporting_progress
from fslkit._launch.resuming import inherited
from fslkit._launch.unread import warn_of_unread
from fslkit.runs import Run
from fslkit.settings.resolve import start_settings
from fslkit.split.coordinator import Progress
from fslkit.split.plan import make_plan, thread_count
from fslkit.split.simulation.simulation import Simulation
from fslkit.split.stored import start_from_parent

__all__ = ["cuts", "predict", "train"]


def train(
    *,
    config: str | os.PathLike[str] | None = None,
    progress: bool | Progress | None = None,
    **settings: Any,
) -> Run:
    """Train a federation on this machine, and return its run folder.

    Args:
        config: A TOML file of settings, which the keywords override.
        progress: True prints the clients, classes and held-out data, and draws a bar. None draws
            the bar on a terminal. A function is called on this thread with the history so far,
            after each epoch.
        settings: Any of docs/settings.md, such as `data="nyc", codec="int8", epochs=20`; and
            those that your own task, method, scheduler or averaging rule declares.

    >>> run = train(data="nyc", codec="int8", epochs=2, out="small")
    >>> run.status, list(run.history["epoch"])
    ('finished', [1, 2])
    """
    chosen, plugins = start_settings(config, settings, inherit=inherited)
    chosen = chosen.model_copy(update={"threads": thread_count(chosen)})
    check_engine(chosen)
    plan = make_plan(chosen)
    parent, simulation = start_from_parent(plan), Simulation(plan)
    warn_of_unread(plan)
    plan.warn_of_delta()
    if progress is True:
        print(data_overview(plan), flush=True)
    with running(simulation) as saved, reporting_progress(progress, simulation):
        with engine_for(simulation) as engine:
            simulation.run(engine, saved)
        return finish_run(simulation, parent, plugins)


def cuts(
    *, config: str | os.PathLike[str] | None = None, cut: Any = None, **settings: Any
) -> pd.DataFrame:
    """What each place for the cut would cost a client, and what `fedavg` would.

    Args:
        config: A TOML file of settings, which the keywords override.
        cut: A list of the cuts to compare. Unset: all of a built-in task's.
        settings: As for `train`. Codecs, `link` and the speeds all count.

    Returns:
        A row for each cut, and the row "fedavg". docs/cuts.md explains the columns.

    >>> table = cuts(task="images", image_model="lenet", cut=[1, 2], link="lte")
    >>> table["client_parameters"].to_dict()
    {1: 156, 2: 2572, 'fedavg': 44426}
    """
    return cut_table(config, cut, settings)


def predict(
    run: Run | str | os.PathLike[str],
    data: Any,
    task: Any = None,
    *,
    client: str | None = None,
    absent: str | Sequence[str] = (),
    method: Any = None,
    station: str | None = None,
    columns: dict[str, str] | None = None,
    units: dict[str, str] | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    seed: int | None = None,
    token: str | None = None,
    insecure: bool = False,
    send_inputs: bool = False,
    join_timeout: float = 300.0,
    say: Callable[[str], object] = print,
    **writing: Any,
) -> pd.DataFrame:
    """What the trained model makes of new data: a row for each hour, file or example.

    Args:
        run: A run, its folder, or a model file, which may be quantised. Or "grpc://HOST:PORT",
            where `fslkit host` runs the server's half; the table's `attrs` then count the bytes.
        data: For rain, anything that `train` takes as `data`. For speech, audio files or a folder.
            For images, picture files, a folder, or an array. For text, a list of texts, pairs or
            conversations; a .txt file with a text on each line; or a table as for `train`. For
            tables, a file or a DataFrame; or, for each party, a file in a folder or an entry in a
            dict.
            For your own task, a Dataset; inputs with a row for each example, as a tensor, an
            array, a DataFrame, or a tuple or dict of those; or a .npy, .npz or table file.
        task: As for `load_run`.
        client: Whose model to use, where each client has its own. For rain, also whose
            normaliser: by default the station's own, or the pooled one for a new station.
        absent: Parties of a vertical run to do without.
        method: The run's method, if it has `to_cut`, `from_cut` or `adapt` and is not registered.
        station: Another name for `client`.
        seed: For sampled text, and a method's own draws. Unset: the run's.
        token: For a host, as for `join`; like `insecure`, `send_inputs`, `join_timeout` and `say`.
        writing: For a model that writes, options of transformers' `generate`, such as
            `max_new_tokens`, `temperature` and `num_beams`. docs/text.md lists them.

    >>> table = predict(train(epochs=1, out="quick"), "nyc")
    >>> list(table)
    ['station', 'time', 'rain_probability', 'amount']
    """
    reading = {"columns": columns, "units": units, "timezone": timezone, "date_order": date_order}
    reading, writing, objects = (
        {name: value for name, value in given.items() if value is not None}
        for given in (reading, writing, {"task": task, "method": method})
    )
    asked = client or station, reading, writing, seed
    if isinstance(run, str) and run.startswith(SCHEME):
        if absent:
            raise ValueError("A hosted model has no parties. Leave absent unset.")
        trust: dict[str, Any] = {"token": token, "insecure": insecure, "send_inputs": send_inputs}
        return ask_host(run, data, asked, objects, **trust, join_timeout=join_timeout, say=say)
    if isinstance(run, str) and re.fullmatch(r"[\w.-]+:\d+", run) and not os.path.exists(run):
        raise ValueError(f"There is no run called {run}. For a host, write {SCHEME}{run}.")
    model = trained_model(run, **objects)
    model.leave_out([absent] if isinstance(absent, str) else absent or (), client or station)
    return model.predict(data, *asked)
