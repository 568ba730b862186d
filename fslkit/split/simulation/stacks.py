"""The engine of a stacked run: it holds training orders back until the first result is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fslkit._support.messages import blaming
from fslkit.split.plan import Plan
from fslkit.split.simulation.hosts import Threads
from fslkit.split.stacking.choice import Stacker
from fslkit.split.stacking.training import Stack, StackedTraining
from fslkit.split.wire.protocol import TRAIN, Job, Order, Result


@dataclass
class Held:
    """As a Future, which is done as soon as anyone asks."""

    engine: "Stacks"
    job: Job
    value: Result | None = None

    def done(self) -> bool:
        if self.value is None:
            self.engine.compute()
        return True

    def result(self) -> Result | None:
        return self.value


class Stacks(Threads):
    """Which orders are computed together follows from the virtual clock, so it repeats."""

    def __init__(self, plan: Plan, stacker: Stacker) -> None:
        super().__init__(replace(plan, training=StackedTraining))
        self.stacker = stacker
        self.held: dict[int, Held] = {}
        self.holds_replies = False

    def submit(self, job: Job) -> Any:
        is_reply = bool(job.order and job.order.reply is not None)
        is_training = is_reply or bool(job.order and job.order.command == TRAIN)
        # Turns' ends never share a stack with their starts, since a checkpoint may come between.
        if job.client in self.held or (is_training and is_reply != self.holds_replies):
            self.compute()
        if not is_training:
            return super().submit(job)
        self.held[job.client], self.holds_replies = Held(self, job), is_reply
        return self.held[job.client]

    def compute(self) -> None:
        held, self.held = self.held, {}
        for index, each in held.items():
            with blaming(f"Client {self.hosts.names[index]!r}"):
                if earlier := self.latest.get(index):
                    earlier.result()
                each.value = self.hosts.run(each.job)
        trainings: list[Any] = [self.hosts.clients[index].training for index in sorted(held)]
        due = [training for training in trainings if training.is_due]
        for members in self._together(due):
            (self._go_on if self.holds_replies else self._start)(members)
        for member in (training.member for training in due):
            with blaming(f"Client {member.name!r}"):
                job = Job(member.index, Order(), held[member.index].job.round_trip_ms)
                held[member.index].value = self.hosts.run(job)

    def _together(self, due: list[StackedTraining]) -> Iterator[list[StackedTraining]]:
        """The clients of one stack, in its order; or those that can start one, in even parts."""
        groups: dict[Any, list[StackedTraining]] = {}
        for training in sorted(due, key=lambda own: own.order.step - own.last_step):  # type: ignore[union-attr]
            key = training.stack if self.holds_replies else training.order.epoch  # type: ignore[union-attr]
            groups.setdefault(key, []).append(training)
        for group in groups.values():
            size = math.ceil(len(group) / math.ceil(len(group) / self.stacker.most))
            yield from (group[start : start + size] for start in range(0, len(group), size))

    def _start(self, members: list[StackedTraining]) -> None:
        """An error names no row, so each client then tries alone, to find whose it is."""
        try:
            self._start_stack(members)
        except Exception:
            for member in members:
                with blaming(f"Client {member.member.name!r}"):
                    self._start_stack([member])
            raise

    def _start_stack(self, members: list[StackedTraining]) -> None:
        stack = Stack(self.stacker, members, members[0].order.epoch)  # type: ignore[union-attr]
        stack.advance(members) if self.stacker.roles.waits else stack.train_alone()

    def _go_on(self, members: list[StackedTraining]) -> None:
        members[0].stack.advance(members)
