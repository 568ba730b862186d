"""What connects the server to its clients: a coordinator owns the time, and the run folder."""

import json
import time
from collections.abc import Callable
from typing import Any

import pandas as pd
from torch import Tensor

from fslkit._store.writer import RunWriter
from fslkit.settings import JOIN_SETTINGS, Settings, own
from fslkit.split.checkpoints import Checkpoint, Checkpoints
from fslkit.split.peers import Peer
from fslkit.split.plan import Plan
from fslkit.split.wire.protocol import Answer

# Called on the caller's thread with the history so far, whenever an epoch ends.
Progress = Callable[[pd.DataFrame], object]
POLL_SECONDS = 0.1  # short, so that an interrupt is noticed on every platform
LOG_SECONDS = 2.0
# What concerns one machine alone. The other settings go to each client as it joins.
LOCAL_SETTINGS = {
    *JOIN_SETTINGS,
    *("init_from", "preset", "out", "overwrite", "resume", "engine", "ray_address", "record"),
    *("link", "real_time", "checkpoint_seconds", "log_step_details", "tensorboard", "lr"),
    "dp_seed",  # with it, a server could take the noise off again
}


def shared_settings(settings: Settings) -> str:
    """As JSON. Of the user's own, a client needs the task's and the method's, and no path."""
    declared = own.declared_by(dict(settings), "task", "method")
    paths = {name for name, parameter in declared.items() if own.is_path(parameter)}
    wanted = {*Settings.model_fields, *declared} - LOCAL_SETTINGS - paths
    shared = {
        name: value for name, value in own.beyond_defaults(settings).items() if name in wanted
    }
    return json.dumps(shared, separators=(",", ":"))


class Coordinator:
    """`limit` is the most values that the server takes in one message."""

    writer: RunWriter | None = None
    checkpoints: Checkpoints
    progress: Progress | None = None
    log_cost = 100  # a long log is written less often, to take one part in this many of the time

    def __init__(self, plan: Plan, limit: int) -> None:
        self.plan, self.settings = plan, plan.roles.settings
        self.server = plan.make_server(limit)
        self.peers, self.log = self.server.peers, self.server.log
        self.train_seconds = 0.0
        self._next_write, self._last_tick = 0.0, time.perf_counter()

    def wait(self, deadline: float) -> bool:
        """Deliver the orders, and pass the next thing that happens to the server.

        Return False if the clock has reached `deadline` first.
        """
        raise NotImplementedError

    def deliver(self) -> None:
        """Send the orders that the server has queued."""
        raise NotImplementedError

    def expects_returns(self) -> bool:
        """Whether the test should go on waiting for clients that are away."""
        raise NotImplementedError

    def stop(self, schedule: dict[str, Any]) -> None:
        """Tell every client that the run is over."""
        raise NotImplementedError

    def save(self, schedule: dict[str, Any]) -> None:
        raise NotImplementedError

    def take(self, peer: Peer, answer: Answer) -> None:
        self.server.take(peer, answer)

    def step_jointly(self, peers: list[Peer]) -> None:
        self.server.step_jointly(peers)

    def average(self, epoch: int, share: float = 1.0) -> None:
        self.server.average(epoch, share)

    def settle(self) -> None:
        """After anything has happened: take the joint steps for which nobody is missing."""
        while peers := self.server.ready_for_joint_step():
            self.step_jointly(peers)
            self.deliver()
            for peer in peers:
                if peer.turn and peer.turn.queued:
                    self.take(peer, peer.turn.queued.pop(0))
        self.deliver()

    def start_stopwatch(self) -> None:
        self._last_tick = time.perf_counter()
        self._next_write = self._last_tick + LOG_SECONDS

    def end_epochs(self, epochs: range, schedule: dict[str, Any]) -> None:
        self.deliver()
        self.peers.checks.settle()
        for epoch in epochs:
            self.log.stop_clock(epoch)
        self.log.state.finished, now = epochs[-1], time.perf_counter()
        self.train_seconds, self._last_tick = self.train_seconds + now - self._last_tick, now
        self.keep_folder_current(schedule)
        if self.progress:
            self.progress(self.log.history())

    def keep_folder_current(self, schedule: dict[str, Any]) -> None:
        if self.writer and self.checkpoints.is_due():
            self.save(schedule)
        if self.writer and (now := time.perf_counter()) >= self._next_write:
            self.write_logs()
            self._next_write = now + max(LOG_SECONDS, self.log_cost * (time.perf_counter() - now))

    def checkpoint(self, schedule: dict[str, Any], **own: Any) -> Checkpoint:
        return Checkpoint(self.server.saved(), schedule, self.train_seconds, **own)

    def write_logs(self) -> None:
        assert self.writer is not None
        self.writer.write_tables(steps=self.log.steps(), history=self.log.history())

    def extras(self) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
        """The model file's other tensors, and the new names of any whose names met."""
        return self.plan.task.extras(), {}

    def flops_by_client(self) -> dict[str, float]:
        """Only a simulation knows them."""
        return {}

    @property
    def is_stacked(self) -> bool:
        return False

    def timeline(self) -> list[tuple[str, str, float, float]]:
        return []
