"""What a run writes down as it goes: steps, epochs, bytes and events."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fslkit.settings import Settings
from fslkit.split.model.checks import MOST_UNREAD, Number, read_all
from fslkit.split.model.examples import size
from fslkit.split.model.scoring import own_name
from fslkit.split.peers import Peer, Peers
from fslkit.split.wire.protocol import (
    GRPC_PREFIX,
    TEST,
    Answer,
    Batch,
    Item,
    Order,
    Update,
    length_of,
    size_of,
)

# The columns of steps.parquet: these, then the task's and the method's, then those below.
WHOSE = ("client", "epoch", "phase", "step")
TRAFFIC = (
    *("LatencyMs", "PayloadBytes", "CompressionMode", "SparsityRatio"),
    *("NextCompression", "NextRho", "ProfilerEnabled", "SchedulerEnabled"),
)
KINDS = ("registration", "activations", "labels", "gradients", "weights", "evaluation", "framing")
_OURS = {*WHOSE, *TRAFFIC}


@dataclass
class LogState:
    now: float = 0.0  # on the coordinator's clock
    finished: int = 0  # epochs
    is_trained: bool = False  # only the test is left
    windows: int = 0  # examples trained on
    epochs: dict[int, dict[str, int | float | None]] = field(default_factory=dict)
    untimed: dict[int, list[int]] = field(default_factory=dict)  # by client: numbers of rows
    events: list[str] = field(default_factory=list)
    tensors: dict[str, list[Tensor]] = field(default_factory=dict)
    round_starts: dict[int, int] = field(default_factory=dict)  # by client, for `record`: a step
    bytes_by_client: dict[str, dict[str, int]] = field(default_factory=dict)
    bytes_by_direction: dict[str, int] = field(default_factory=lambda: {"up": 0, "down": 0})
    bytes_reporting: int = 0


SavedLog = tuple[LogState, pd.DataFrame]


def sparsity_ratio(mode: str, settings: Settings) -> float:
    if "topk" not in mode:
        return 1.0
    own = re.search(r"topk[^+]*\bratio=([\d.e-]+)", mode)
    return round(float(own[1]) if own else settings.topk_ratio, 4)


def step_line(label: str, row: dict[str, Any]) -> str:
    return (
        f"{label} loss {row['Loss']:.4f} | {row['CompressionMode']} {row['PayloadBytes']} B | "
        f"{row['LatencyMs']:.2f} ms | next {row['NextCompression']}, rho {row['NextRho']}"
    )


class Log:
    def __init__(self, peers: Peers) -> None:
        self.peers, self.settings, self.task = peers, peers.settings, peers.roles.halves.task
        self.keeps, self.state = self.settings.record, LogState()
        columns = (*WHOSE, *self.task.step_columns, "Loss", *TRAFFIC)
        self.blank: dict[str, Any] = dict.fromkeys(columns, math.nan)
        self.rows: list[dict[str, Any]] = []
        self.unread: list[tuple[dict[str, Any], dict[str, Number]]] = []  # a row, and its columns

    def epoch(self, number: int) -> dict[str, Any]:
        return self.state.epochs.setdefault(number, {})

    def stop_clock(self, epoch: int) -> None:
        self.epoch(epoch).setdefault("time", self.state.now)

    def add_event(self, what: str, why: str = "") -> None:
        self.state.events.append(f"{what} at {self.state.now:.1f} s{': ' * bool(why)}{why}.")

    def add_steps(
        self, peer: Peer, phase: str, epoch: int, steps: list[dict[str, Number]], payload: int
    ) -> None:
        """The client's next ones, with the columns of each."""
        settings, steering = self.settings, self.peers.steering(peer)
        mode = self.peers.encoder(peer).lanes.name("codec")
        shared = self.blank | {
            "client": peer.name,
            "epoch": self.state.finished if phase == "test" else epoch,
            "phase": phase,
            "PayloadBytes": payload,
            "CompressionMode": mode,
            "SparsityRatio": sparsity_ratio(mode, settings),
            "NextCompression": steering.codecs.get("codec", mode),
            "NextRho": steering.rho,
            "ProfilerEnabled": int(settings.profiler),
            "SchedulerEnabled": int(settings.scheduler != "off"),
        }
        rows, first = [shared | {"step": peer.steps + n} for n in range(len(steps))], len(self.rows)
        self.state.untimed.setdefault(peer.index, []).extend(range(first, first + len(rows)))
        self.rows += rows
        self.unread += zip(rows, steps, strict=True)
        if len(self.unread) >= MOST_UNREAD:
            self._read()

    def take_report(self, peer: Peer, logged: dict[int, dict[str, Number]]) -> None:
        """What a client logs after a step's last `yield` comes when that step has its row."""
        late = {}
        for step, columns in logged.items():
            if step < peer.steps:
                late[step] = columns
            elif step < peer.steps + peer.per_epoch:
                peer.reported[step] = peer.reported.get(step, {}) | columns
        for row in reversed(self.rows) if late else ():
            if row["client"] == peer.name and row["phase"] == "train":
                self.unread.append((row, late.pop(row["step"], {})))
                if not late or row["step"] < peer.steps - peer.per_epoch:
                    return

    def _read(self) -> None:
        """Before anyone looks at the rows, or at the epochs' losses."""
        unread, self.unread = self.unread, []
        values = iter(read_all([value for _, columns in unread for value in columns.values()]))
        for row, columns in unread:
            before = row["Loss"]
            for name in columns:
                row[own_name(name, _OURS)] = next(values)
            if "Loss" in columns and row["phase"] == "train":
                self._count_loss(row["epoch"], before, -1)
                self._count_loss(row["epoch"], row["Loss"], 1)

    def _count_loss(self, epoch: int, loss: float, times: int) -> None:
        if math.isfinite(loss):
            sums = self.epoch(epoch)
            sums["loss_sum"] = sums.get("loss_sum", 0) + times * loss
            sums["steps"] = sums.get("steps", 0) + times

    def time_steps(self, peer: Peer, round_trip_ms: float) -> None:
        """A step's round trip is known only once its reply has arrived."""
        for number in self.state.untimed.pop(peer.index, ()):
            row = self.rows[number]
            row["LatencyMs"] = round_trip_ms
            if self.settings.log_step_details:
                self._read()
                print(step_line(f"[{peer.name} {row['phase']} epoch {row['epoch']}]", row))

    def record(self, **tensors: Any) -> None:
        for kind, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                kept = self.state.tensors.setdefault(kind, [])
                kept[:] = *kept[len(kept) >= self.keeps :], tensor.detach().to("cpu", copy=True)

    def record_update(self, peer: Peer, change: Tensor) -> None:
        steps = [peer.index, self.state.round_starts.get(peer.index, 0), peer.steps]
        self.record(updates=change, update_steps=torch.tensor(steps))

    # Every byte, by client and by kind. A report's are counted apart.

    def count(self, peer: Peer, direction: str, kinds: dict[str, int]) -> int:
        """The history leaves out the test."""
        own, total = self.state.bytes_by_client.setdefault(peer.name, {}), sum(kinds.values())
        for kind, length in kinds.items():
            own[kind] = own.get(kind, 0) + length
        self.state.bytes_by_direction[direction] += total
        if not self.state.is_trained:
            sums = self.epoch(self.state.finished + 1)
            sums[direction] = sums.get(direction, 0) + total
        return total

    def count_answer(self, peer: Peer, answer: Answer, length: int) -> int:
        """`length` is without its report."""
        if answer.hello or peer.scoring:
            return self.count(
                peer, "up", {"registration" if answer.hello else "evaluation": length}
            )
        kinds = defaultdict(int, weights=_update_length(answer.update))
        for batch in answer.batches:
            _add_batch(kinds, batch, "gradients" if peer.turn and peer.turn.trip else "activations")
        _add_items(kinds, answer.upload, "weights")
        return self.count(peer, "up", {**kinds, "framing": length - sum(kinds.values())})

    def count_order(self, peer: Peer, order: Order) -> int:
        kinds = defaultdict(int, registration=length_of(order.state))
        kinds["evaluation"] = _update_length(order.server_half)
        kinds["evaluation" if order.command == TEST else "weights"] += _update_length(order.weights)
        _add_items(kinds, order.broadcast, "weights")
        if order.reply is not None and peer.scoring and peer.scoring.tally.count:
            _add_items(kinds, order.reply.items, "evaluation")
        elif order.reply is not None:
            _add_batch(
                kinds, order.reply, "activations" if peer.turn and peer.turn.trip else "gradients"
            )
        framing = size_of(order) + GRPC_PREFIX - sum(kinds.values())
        return self.count(peer, "down", {**kinds, "framing": framing})

    def bytes_summary(self) -> dict[str, Any]:
        clients = sorted(self.state.bytes_by_client.items())
        directions = self.state.bytes_by_direction
        table = {name: {kind: own.get(kind, 0) for kind in KINDS} for name, own in clients}
        return {
            "bytes_total": sum(directions.values()),
            "bytes_up": directions["up"],
            "bytes_down": directions["down"],
            "bytes_reporting": self.state.bytes_reporting,
            "bytes_by_kind": {kind: sum(own[kind] for own in table.values()) for kind in KINDS},
            "bytes_by_client": {name: sum(own.values()) for name, own in clients},
            "bytes_by_client_and_kind": table,
        }

    def steps(self) -> pd.DataFrame:
        self._read()
        return pd.DataFrame(self.rows) if self.rows else pd.DataFrame(columns=list(self.blank))

    def history(self) -> pd.DataFrame:
        self._read()
        rows = [self.epoch(number) for number in range(1, self.state.finished + 1)]

        def column(name: str, missing: float = math.nan) -> np.ndarray:
            return np.array([row.get(name, missing) for row in rows], dtype=float)

        return pd.DataFrame(
            {
                "epoch": np.arange(1, len(rows) + 1),
                "loss": column("loss_sum") / column("steps"),
                "validation_score": column("score"),
                "validation_loss": column("validation_loss"),
                "validation_seconds": column("seconds"),
                "drift": column("drift"),
                "bytes_up": column("up", 0).cumsum().astype(int),
                "bytes_down": column("down", 0).cumsum().astype(int),
                "simulated_seconds": np.maximum.accumulate(column("time", 0)),
            }
            | ({"test_score": column("test_score")} if size(self.task.test) else {})
        )

    def saved(self) -> SavedLog:
        return self.state, self.steps()

    def restore(self, saved: SavedLog) -> None:
        self.state, self.rows = saved[0], saved[1].to_dict("records")


def payload_of(batch: Batch) -> int:
    """The bytes of its values, without the labels."""
    return length_of(batch.tensor) + sum(_length(item) for item in batch.items if not item.labels)


def _length(item: Item) -> int:
    return sum(map(length_of, (item.coded, item.exact, item.labels, item.json)))


def _update_length(update: Update | None) -> int:
    return length_of(update.vector) + len(update.buffers) if update else 0


def _add_batch(kinds: dict[str, int], batch: Batch, usual: str) -> None:
    kinds[usual] += length_of(batch.tensor)
    kinds["labels"] += length_of(batch.labels)
    _add_items(kinds, batch.items)


def _add_items(kinds: dict[str, int], items: list[Item], kind: str = "") -> None:
    for item in items:
        name = item.path.partition("/")[0]
        own = "gradients" if name.endswith("gradient") else "activations"
        kinds[kind or ("labels" if name.endswith("labels") else own)] += _length(item)
