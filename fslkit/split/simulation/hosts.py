"""Where a simulation's clients live: in this process, or in each of an engine's workers."""

import copy
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from threading import Thread, current_thread
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from fslkit._support.memory import release_freed_memory
from fslkit.split.client import Client, SavedClient
from fslkit.split.plan import Plan, cores_of_a_client, take_cores, thread_count
from fslkit.split.state import parsed, plain
from fslkit.split.wire.protocol import GO_ON, Job, Result

STOP_SECONDS = 1.0  # for which an interrupt waits for the steps in progress


class Engine(Protocol):
    def submit(self, job: Job) -> "Future[Result]":
        """A client's jobs are done in the order in which they come."""

    def wait_for(self, result: "Future[Result]", seconds: float) -> None:
        """Bring a job nearer to its end, or else wait for it so long at most."""


@dataclass
class Journal:
    """A client's state, and the jobs that it has had since.

    A step that waits for its reply cannot be stored. But a client does the same again when it is
    given the same orders, so a checkpoint in the middle of its turn holds these instead.
    """

    state: SavedClient
    jobs: list[Job] = field(default_factory=list)


class Hosts:
    """A client is built at its first job."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.names = plan, list(plan.clients)
        self.clients: dict[int, Client] = {}
        self.journals: dict[int, Journal] = {}

    def run(self, job: Job) -> Result:
        if job.client not in self.clients:
            self.clients[job.client] = self.plan.make_client(job.client, self.names[job.client])
        client, result = self.clients[job.client], Result()
        if job.own_part:
            return Result(state={"own": client.training.snapshot()[1:]})
        if job.order is None:
            return self._save(job.client) if job.state is None else self._restore(job)
        if job.may_pause and job.order.command != GO_ON:
            self.journals[job.client] = Journal(copy.deepcopy(client.saved()))
        if job.client in self.journals:
            self.journals[job.client].jobs.append(job)
        with client.checks.telling_first():
            for answer in client.obey(job.order, job.round_trip_ms):
                result.answers.append(answer)
                result.flops.append(client.work.take())
        result.flops.append(client.work.take())
        if client.is_idle:
            self.journals.pop(job.client, None)
        if client.member.is_crowded and self.plan.task.is_too_large_for_clients:
            release_freed_memory()
        return result

    def _save(self, index: int) -> Result:
        """With no state, if there is no way to store it just now."""
        client = self.clients[index]
        journal = Journal(client.saved()) if client.is_idle else self.journals.get(index)
        return Result(state=plain(journal))

    def _restore(self, job: Job) -> Result:
        journal = parsed(Journal, job.state)
        self.clients[job.client].restore(journal.state)
        for earlier in journal.jobs:
            self.run(earlier)
        return Result()


class Threads:
    """The default engine: orders and answers are handed over as they are.

    A few clients compute at once. Small models gain more from that than from threads inside each
    operation. The server's thread is one of them whenever it would wait, since a thread more than
    there are cores would keep taking Python's lock from the others.
    """

    def __init__(self, plan: Plan) -> None:
        self.hosts, self.jobs = Hosts(plan), SimpleQueue[Any]()
        self.latest = WeakValueDictionary[int, Future[Result]]()  # by client, until it is taken
        self.helps = torch.get_num_threads() == cores_of_a_client(plan)  # or sums would differ
        others = thread_count(plan.settings) // cores_of_a_client(plan) - self.helps
        self.threads = [
            Thread(target=self._work, name="fslkit-client")
            for _ in range(min(others, len(plan.clients)))
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, job: Job) -> Future[Result]:
        result = Future[Result]()
        self.jobs.put((job, result, self.latest.get(job.client)))
        self.latest[job.client] = result
        return result

    def wait_for(self, result: Future[Result], seconds: float) -> None:
        with suppress(Empty):
            if self.helps:
                return self._run(*self.jobs.get_nowait())
        wait([result], seconds)

    def _work(self) -> None:
        take_cores(self.hosts.plan)
        while waiting := self.jobs.get():
            self._run(*waiting)
            del waiting  # whose result may hold much

    def _run(self, job: Job, result: Future[Result], earlier: Future[Result] | None) -> None:
        try:
            if earlier:
                earlier.result()
            result.set_result(self.hosts.run(job))
        except BaseException as error:
            result.set_exception(error)
            if isinstance(error, KeyboardInterrupt) and current_thread() not in self.threads:
                raise

    def close(self) -> None:
        with suppress(Empty):
            while True:
                self.jobs.get_nowait()[1].cancel()
        deadline = time.monotonic() + STOP_SECONDS
        for _ in self.threads:
            self.jobs.put(None)
        for thread in self.threads:
            thread.join(max(deadline - time.monotonic(), 0))
