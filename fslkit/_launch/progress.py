"""What a run shows: its data at the start, then each epoch to a bar, a function or TensorBoard."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import pandas as pd
from tqdm import tqdm

from fslkit._store.folder import TENSORBOARD
from fslkit._support.messages import printable, require
from fslkit.split.coordinator import Coordinator, Progress
from fslkit.split.model.examples import size
from fslkit.split.model.parties import Parties
from fslkit.split.plan import Plan

MOST_NAMES, LONGEST_NAME = 12, 60


def data_overview(plan: Plan) -> str:
    """Who trains, on which classes, and what is held out, so that a misread folder shows."""
    task, clients = plan.task, plan.clients.values()
    counts = {
        "training": sum(size(data.train) for data in clients),
        "validation": sum(size(data.validation) for data in clients),
        "test": size(task.test) or sum(size(data.test) for data in clients),
    }
    sizes = [f"{name} ({size(data.train):,})" for name, data in plan.clients.items()]
    lines = [f"Clients, with their training examples: {_listed(sizes)}"]
    if isinstance(task.client, Parties):
        counts = dict(zip(counts, map(size, vars(next(iter(clients))).values()), strict=True))
        lines = [f"Parties: {_listed(task.client.names)}", *filter(None, [matched(task.matching)])]
    if task.class_names:
        lines.append(f"Classes: {_listed(task.class_names)}")
    lines.append("Examples: " + ", ".join(f"{n:,} {phase}" for phase, n in counts.items()))
    for use in dict.fromkeys(task.held_out.values()):
        heading = f"Held out for {use}" if use in counts else use[:1].upper() + use[1:]
        lines.append(f"{heading}: {_listed([n for n, u in task.held_out.items() if u == use])}")
    return "\n".join(lines)


def matched(matching: Mapping[str, Any]) -> str:
    left = [f"{count:,} of {name}" for name, count in matching.get("unmatched", {}).items()]
    return f"Matched {matching['rows']:,} rows by id. Unmatched: {_listed(left)}" if left else ""


def _listed(names: Sequence[str]) -> str:
    shown = [printable(name) for name in names[:MOST_NAMES]]
    text = ", ".join(n if len(n) <= LONGEST_NAME else f"{n[:LONGEST_NAME]}…" for n in shown)
    return text + (f", … ({len(names):,} in all)" if len(names) > MOST_NAMES else "")


@contextmanager
def reporting_progress(progress: bool | Progress | None, run: Coordinator) -> Iterator[None]:
    with ExitStack() as stack:
        listeners = [progress] if callable(progress) else []
        if not listeners:
            hidden = None if progress is None else not progress  # None: shown on a terminal
            tqdm.monitor_interval = 0  # its watchdog thread would outlive the run
            bar = stack.enter_context(tqdm(total=run.settings.epochs, unit="epoch", disable=hidden))
            listeners = [] if bar.disable else [_as_bar(bar)]
        if run.settings.tensorboard:
            assert run.writer is not None
            library = require("tensorboardX", "tensorboard")
            writer = library.SummaryWriter(str((run.writer.path / TENSORBOARD).absolute()))
            listeners.insert(0, _as_scalars(stack.enter_context(closing(writer))))
        if listeners:  # or else nobody needs the history after every epoch
            run.progress = lambda history: [listen(history) for listen in listeners]
        yield


def _as_bar(bar: tqdm) -> Progress:
    def show(history: pd.DataFrame) -> None:
        latest = history.filter(["loss", "validation_score", "test_score"]).ffill().iloc[-1]
        bar.set_postfix(latest.dropna().to_dict(), refresh=False)
        bar.update(len(history) - bar.n)

    return show


def _as_scalars(writer: Any) -> Progress:
    """A resumed run writes its whole history again, since the old events were removed."""
    written = 0

    def write(history: pd.DataFrame) -> None:
        nonlocal written
        for epoch, row in history.iloc[written:].set_index("epoch").iterrows():
            for name, value in row.dropna().items():
                writer.add_scalar(name, value, epoch)
        written = len(history)
        writer.flush()

    return write
