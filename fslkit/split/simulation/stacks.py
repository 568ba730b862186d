"""The engine of a stacked run: it holds training orders back until the first result is needed."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from fslkit._support.messages import blaming
from fslkit.split.coordinator import POLL_SECONDS
from fslkit.split.plan import Plan
from fslkit.split.simulation.hosts import Threads
from fslkit.split.stacking.choice import Stacker
from fslkit.split.stacking.training import Stack, StackedTraining
from fslkit.split.wire.protocol import TRAIN, Job, Order, Result


class Stacks(Threads):
    """Which orders are computed together follows from the virtual clock, so it repeats."""

    def __init__(self, plan: Plan, stacker: Stacker) -> None:
        super().__init__(replace(plan, training=StackedTraining))
        self.stacker = stacker
        self.held: dict[int, tuple[Job, Future[Result]]] = {}
        self.holds_replies = False

    def submit(self, job: Job) -> Future[Result]:
        is_reply = bool(job.order and job.order.reply is not None)
        is_training = is_reply or bool(job.order and job.order.command == TRAIN)
        # Turns' ends never share a stack with their starts, since a checkpoint may come between.
        if job.client in self.held or (is_training and is_reply != self.holds_replies):
            self._compute()
        if not is_training:
            return super().submit(job)
        self.held[job.client], self.holds_replies = (job, result := Future[Result]()), is_reply
        return result

    def wait_for(self, result: Future[Result], seconds: float) -> None:
        if any(result is own for _, own in self.held.values()):
            self._compute()
        else:
            super().wait_for(result, seconds)

    def _compute(self) -> None:
        """Each client takes its order, the stacks compute, and then each gives its answer."""
        held, self.held, due = self.held, {}, []
        for index, (job, result) in sorted(held.items()):
            while (earlier := self.latest.get(index)) and not earlier.done():
                super().wait_for(earlier, POLL_SECONDS)
            found, training = self._run_here(job), self.hosts.clients[index].training
            if isinstance(training, StackedTraining) and training.is_due:
                due.append(training)
            else:  # the reply was part of an evaluation
                result.set_result(found)
        for members in self._together(due):
            (self._go_on if self.holds_replies else self._start)(members)
        for job, result in (held[training.member.index] for training in due):
            result.set_result(self._run_here(Job(job.client, Order(), job.round_trip_ms)))

    def _run_here(self, job: Job) -> Result:
        with blaming(f"Client {self.hosts.names[job.client]!r}"):
            return self.hosts.run(job)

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
