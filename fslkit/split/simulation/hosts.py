"""Where a simulation's clients live: in this process, or in each of an engine's workers."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from fslkit._support.memory import release_freed_memory
from fslkit.split.client import Client, SavedClient
from fslkit.split.plan import Plan, take_cores, thread_count
from fslkit.split.state import parsed, plain
from fslkit.split.wire.protocol import GO_ON, Job, Result

STOP_SECONDS = 1.0  # for which an interrupt waits for the steps in progress


class Engine(Protocol):
    def submit(self, job: Job) -> "Future[Result]":
        """A client's jobs are done in the order in which they come."""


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
    operation.
    """

    def __init__(self, plan: Plan) -> None:
        self.hosts = Hosts(plan)
        workers = min(thread_count(plan.settings), len(plan.clients))
        self.pool = ThreadPoolExecutor(workers, "fslkit-client", take_cores, (plan,))
        self.latest = WeakValueDictionary[int, Future[Result]]()  # by client, until it is taken

    def submit(self, job: Job) -> Future[Result]:
        if self.hosts.plan.roles.is_vertical:
            return self._run_here(job)
        self.latest[job.client] = result = self.pool.submit(
            self._run, job, self.latest.get(job.client)
        )
        return result

    def _run_here(self, job: Job) -> Future[Result]:
        """Parties stand still while the server works, so threads would only add their waking."""
        result = Future[Result]()
        try:
            result.set_result(self.hosts.run(job))
        except Exception as error:
            result.set_exception(error)
        return result

    def _run(self, job: Job, earlier: Future[Result] | None) -> Result:
        if earlier:
            earlier.result()
        return self.hosts.run(job)

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        wait([job for job in self.latest.values() if not job.cancelled()], STOP_SECONDS)
