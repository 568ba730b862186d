"""The start and the end of every run, simulated or served."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import pandas as pd
import torch

from fslkit._launch.record import describe_run
from fslkit._store.folder import MODEL
from fslkit._store.models import (
    BASE,
    CLASSES,
    EVERYONE,
    PER_CLIENT,
    READ_WITH,
    RENAMED,
    model_tensors,
)
from fslkit._store.parties import NAMED_PARTIES
from fslkit._store.writer import RunWriter
from fslkit._support.memory import collecting_rarely
from fslkit._support.messages import require
from fslkit.provenance import ModelRecord, commands, save_model, weights_hash
from fslkit.runs import Run, load_run
from fslkit.split.checkpoints import Checkpoint
from fslkit.split.coordinator import Coordinator
from fslkit.split.model.layers import repeatably
from fslkit.split.model.parties import Parties
from fslkit.split.outcome import (
    first_model,
    kept_models,
    recorded_examples,
    run_summary,
    starting_point,
    test_results,
)
from fslkit.split.plan import thread_count

LARGE_STEP_FLOPS = 1e8  # below this, a second thread inside an operation costs more than it saves


@contextmanager
def running(coordinator: Coordinator, **shown: Any) -> Iterator[Checkpoint | None]:
    """Hold the run folder, and yield the checkpoint to resume from, if there is one.

    However the block ends, what was logged is kept. This comes after all
    other checks, so that a bad setting touches no folder.
    """
    plan, threads_before = coordinator.plan, torch.get_num_threads()
    if plan.settings.tensorboard:
        require("tensorboardX", "tensorboard")
    # Stacked clients have no layers of their own, so little memory waits for a collection.
    collecting = collecting_rarely() if coordinator.is_stacked else nullcontext()
    with RunWriter(plan.settings) as writer, repeatably(plan.roles.halves.device), collecting:
        saved = coordinator.checkpoints.load(writer.path) if plan.settings.resume else None
        writer.begin(**shown)
        coordinator.writer = writer
        torch.set_num_threads(_server_threads(coordinator))
        try:
            yield saved
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the first error
                coordinator.write_logs()
                writer.mark("failed" if isinstance(error, Exception) else "interrupted")
            if isinstance(error, KeyboardInterrupt):  # nothing has shown a new folder's name yet
                error.add_note(
                    f"Stopped. To go on, run it again with out={str(writer.path)!r}, resume=True "
                    f"({commands.command('--out', writer.path, '--resume')})."
                )
            raise
        finally:
            torch.set_num_threads(threads_before)


def _server_threads(coordinator: Coordinator) -> int:
    """A stack, and a vertical run's parties, compute on the server's thread."""
    plan = coordinator.plan
    client, server = plan.roles.declared_flops(plan.roles.deepest)
    is_heavy = server > client and server * plan.settings.batch_size > LARGE_STEP_FLOPS
    hosts_clients = coordinator.is_stacked or (plan.roles.is_vertical and plan.clients)
    return thread_count(plan.settings) if is_heavy or hosts_clients else 1


def finish_run(
    coordinator: Coordinator,
    parent: ModelRecord | None,
    plugins: dict[str, str],
    served_as: str = "",
) -> Run:
    """Write the rest of the run folder, and return it as a reader would find it.

    `served_as` is the name by which joined clients know the run.
    """
    plan, writer, log = coordinator.plan, coordinator.writer, coordinator.log
    assert writer is not None
    models, crossing = kept_models(coordinator.server)
    predictions, summary = test_results(coordinator.server, plan.clients)
    halves = plan.roles.halves
    summary |= starting_point(plan.roles, plan.clients)
    halves.load_initial(first_model(models))
    halves.model.eval()
    extras, renamed = coordinator.extras()
    state = model_tensors(models, extras | crossing)
    for name, names in renamed.items():
        log.state.events.append(
            f"Clients had different data called {name}. It is filed as {names}."
        )
    if plan.privacy and "privacy" in summary:  # a metric of that name
        summary["own_privacy"] = summary["privacy"]
    summary |= run_summary(coordinator) | {"baselines": plan.task.baselines()}
    summary |= {"weights_hash": weights_hash(state), "plugins": plugins}
    summary["notes"] = plan.task.notes
    if plan.task.matching:
        summary["matching"] = dict(plan.task.matching)

    history = log.history()
    writer.write_tables(steps=log.steps(), history=history, predictions=predictions)
    if timeline := coordinator.timeline():
        columns = ["client", "activity", "start", "end"]
        writer.write_tables(timeline=pd.DataFrame(timeline, columns=columns))
    if log.state.tensors:
        writer.write_tensors(
            log.state.tensors | recorded_examples(coordinator.server, plan.clients)
        )
    record = describe_run(plan, summary, history, _validations(history), parent)
    if plan.roles.is_personal and not plan.roles.method.pools:
        record.metadata.add_custom(PER_CLIENT, True)
    if plan.task.class_names:
        record.metadata.add_custom(CLASSES, list(map(str, plan.task.class_names)))
    read_with = {i.get("name"): i["read_with"] for i in plan.task.data_info if "read_with" in i}
    if read_with and not plan.clients:  # a simulation's own settings have their values
        record.metadata.add_custom(READ_WITH, read_with)
    is_apart = bool(served_as and plan.roles.is_vertical)  # its parties keep their halves
    if isinstance(plan.task.client, Parties):
        parties = {"names": list(plan.task.halves)} | ({"run": served_as} if is_apart else {})
        record.metadata.add_custom(NAMED_PARTIES, parties)
    if summary["untested_clients"]:
        record.metadata.add_custom("fslkit.tested_without", summary["untested_clients"][:100])
    if renamed:
        record.metadata.add_custom(RENAMED, dict(renamed))
    if halves.is_pretrained:
        name = commands.portable(str(plan.task.base_model))
        record.metadata.add_custom(BASE, {"name": name, "hash": halves.base_hash})
    if len(models.keys() - {EVERYONE}) == 1 and not crossing:
        plan.task.export(writer.path)
    save_model(state, writer.path / MODEL, record)
    writer.finish(summary)
    run = load_run(writer.path)
    run.task, plan.task._is_shaped = None if is_apart else plan.task, True
    given = {"task": plan.settings.task, "method": plan.settings.method}
    run._objects = {name: own for name, own in given.items() if not isinstance(own, str)}
    return run


def _validations(history: pd.DataFrame) -> list[dict[str, Any]]:
    names = {f"validation_{name}": name for name in ("score", "loss", "seconds")}
    done = history.dropna(subset="validation_seconds")[["epoch", *names]]
    return done.rename(columns=names).to_dict("records")
