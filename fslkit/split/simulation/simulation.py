"""A federation on a virtual clock. The bytes and the arithmetic are real; only time is modelled.

Answers reach the server in the order of their virtual arrival, however the threads happen to run,
so the same seed gives the same weights.
"""

import heapq
import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fslkit._support.messages import blaming
from fslkit.compression.stage import MAX_VALUES
from fslkit.split.checkpoints import Checkpoint, Checkpoints
from fslkit.split.coordinator import POLL_SECONDS, Coordinator, shared_settings
from fslkit.split.loop import schedule_for
from fslkit.split.model.learner import Weights
from fslkit.split.peers import Peer
from fslkit.split.plan import Plan
from fslkit.split.schedulers import Exchange
from fslkit.split.simulation.hosts import Engine
from fslkit.split.simulation.network import Links, speeds_for, trace_digests
from fslkit.split.stacking.choice import Stacker, stacker_for
from fslkit.split.state import parsed, plain
from fslkit.split.wire import protocol
from fslkit.split.wire.protocol import (
    GRPC_PREFIX,
    MAX_MESSAGE_BYTES,
    REPORTED,
    STOP,
    Answer,
    Job,
    Order,
    Result,
    size_of,
)

COMPUTED, ARRIVES, DROPPED, BACK = range(4)  # kinds of moments
MAX_CLIENTS = 1 << 14
# What an order costs a client is known only afterwards. Counting on this share of the least that
# a reply has cost it, the server can serve others meanwhile, and clients compute side by side.
LOOK_AHEAD = 0.1


@dataclass
class Line:
    """One client's messages and processor on the virtual clock."""

    # Its jobs: when the order arrived, whether it is a reply, and the result.
    working: list[tuple[float, bool, Any]] = field(default_factory=list)
    travelling: list[tuple[float, int, Answer]] = field(default_factory=list)  # left, bytes
    trip: tuple[float, int, float] | None = None  # of the answer last served: left, bytes, served
    busy: dict[str, float] = field(default_factory=dict)  # until when: its processor, its link
    least_seconds: float | None = None
    flops: float = 0.0


@dataclass
class Clock:
    # A heap of moments: when, its number, its kind, and whose it is.
    agenda: list[tuple[float, int, int, int]] = field(default_factory=list)
    count: int = 0
    lines: dict[int, Line] = field(default_factory=dict)
    timeline: list[tuple[str, str, float, float]] = field(default_factory=list)


class Simulation(Coordinator):
    engine: Engine

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, MAX_VALUES)  # the data is the caller's own
        names = list(plan.clients)
        if len(names) > MAX_CLIENTS:
            raise ValueError(f"A simulation takes {MAX_CLIENTS:,} clients at most. Set clients.")
        self.links, self.speeds = Links(self.settings, names), speeds_for(self.settings, names)
        self.checkpoints = Checkpoints(plan, trace_digests(plan.settings.link))
        self.clock, self.origin = Clock(), 0.0
        self.peers.checks.may_wait = True  # no client is a stranger, and any failure ends the run
        self._register(names)
        self.server.start()

    def _register(self, names: list[str]) -> None:
        """Joining comes before the clock starts, and takes the bytes that it would for real."""
        welcome = protocol.JoinResponse(0, "k" * 32, shared_settings(self.plan.settings), "r" * 16)
        for name in names:
            peer, request = self.peers.add(name), protocol.JoinRequest(name, protocol.PROTOCOL)
            welcome.client_id = peer.index
            with blaming(f"Client {name!r}"):
                hello = self.plan.make_client(peer.index, name).hello()
                self.server.take(peer, hello)
            up = size_of(request) + size_of(hello) + 2 * GRPC_PREFIX
            down = size_of(welcome) + GRPC_PREFIX
            self.log.count(peer, "up", {"registration": up})
            self.log.count(peer, "down", {"registration": down})
            if self.settings.scheduler != "off":
                self._time_hello(peer, size_of(hello) + GRPC_PREFIX, GRPC_PREFIX)

    def _time_hello(self, peer: Peer, up: int, down: int) -> None:
        """Without one small exchange, a scheduler could not tell latency from bandwidth."""
        busy: dict[str, float] = {}
        there = self.links.arrival(peer.index, busy, 0.0, up, "up")
        if there < math.inf:
            back = self.links.arrival(peer.index, busy, there, down, "down")
            self.peers.steering(peer).last = Exchange(0.0, min(back * 1000, 1e30), up, down, 1)

    def run(self, engine: Engine, saved: Checkpoint | None = None) -> None:
        self.engine, self.server.validation.look_at = engine, self._own_part
        if saved:
            self._restore(saved)
        self.start_stopwatch()
        self.origin = time.monotonic() - self.log.state.now
        with self.peers.checks.telling_first():
            schedule_for(self, saved.schedule if saved else {}).run()

    def wait(self, deadline: float) -> bool:
        self.deliver()
        state, agenda = self.log.state, self.clock.agenda
        if not agenda and deadline == math.inf:
            story = " ".join(state.events[-3:])
            who = "A party" if self.plan.roles.needs_everyone else "Every client"
            raise RuntimeError(f"{who} was lost for good, so the run cannot end. {story}")
        if not agenda or agenda[0][0] >= deadline:
            self._pass_time(deadline)
            return False
        moment, _, kind, index = heapq.heappop(agenda)
        peer, line = self.peers[index], self.clock.lines[index]
        if kind == COMPUTED:
            self._computed(peer, line)
            return True
        self._pass_time(moment)
        if kind == ARRIVES:
            self._arrive(peer, line, moment)
        elif kind == DROPPED:
            self.server.drop(peer, f"its link was down for {self.settings.client_timeout:g} s")
        else:
            self.server.revive(peer)
            self.server.validation.ask(peer)
        self.settle()
        return True

    def _pass_time(self, moment: float) -> None:
        """The server does one thing at a time, so an answer may find it busy."""
        self.log.state.now = max(self.log.state.now, moment)
        is_slept = self.settings.real_time and not self.log.state.is_trained
        while is_slept and (early := self.origin + moment - time.monotonic()) > 0:
            time.sleep(min(early, POLL_SECONDS))

    def _plan(self, moment: float, kind: int, peer: Peer) -> None:
        if moment < math.inf:
            self.clock.count += 1
            heapq.heappush(self.clock.agenda, (moment, self.clock.count, kind, peer.index))

    def _bill_server(self) -> float:
        seconds = self.peers.work.take() / (self.settings.server_gflops * 1e9)
        self.log.state.now += seconds
        return seconds

    def deliver(self) -> None:
        self._bill_server()
        outgoing, self.peers.outgoing = self.peers.outgoing, []
        for peer, order in outgoing:
            self._send(peer, self.clock.lines.setdefault(peer.index, Line()), order)

    def _send(self, peer: Peer, line: Line, order: Order) -> None:
        now, size = self.log.state.now, self.log.count_order(peer, order)
        arrives, job = self._transfer(peer, line, now, size, "down"), Job(peer.index, order)
        if line.trip:  # this ends an exchange, in which waiting for other clients does not count
            (left, size_up, served), line.trip = line.trip, None
            self._note(peer, "wait", served, now)
            job.round_trip_ms = min((served - left + arrives - now) * 1000, 1e30)
            self.log.time_steps(peer, job.round_trip_ms)
            steering = self.peers.steering(peer)
            epoch = min(self.log.state.finished + 1, self.settings.epochs)
            steering.last = Exchange(
                0.0, job.round_trip_ms, size_up, size, epoch, steering.last.compute_ms
            )
        if arrives < math.inf:
            job.may_pause, is_reply = self._may_pause(peer.index), order.reply is not None
            line.working.append((arrives, is_reply, self.engine.submit(job)))
            self._plan(arrives + LOOK_AHEAD * (line.least_seconds or 0) * is_reply, COMPUTED, peer)

    def _may_pause(self, client: int) -> bool:
        """Whether an epoch may end while this client awaits a reply. Secret draws never repeat."""
        settings, link = self.settings, self.links.given[client]
        is_secret = settings.dp_epsilon and settings.dp_seed is None
        may_lag = settings.buffer_size or settings.quorum < 1 or link.outages or link.dropouts > 0.1
        return bool(may_lag and self.plan.roles.splits and not is_secret)

    def _computed(self, peer: Peer, line: Line) -> None:
        """Bill the client for what it did with an order, and put its answers on their way."""
        arrived, is_reply, result = line.working.pop(0)
        result, speed = self._result(peer, result), self.speeds[peer.index]
        ready, seconds = max(arrived, line.busy.get("processor", 0.0)), sum(result.flops) / speed
        for flops, answer in zip(result.flops, [*result.answers, None], strict=True):
            self._note(peer, "compute", ready, ready := ready + flops / speed)
            if answer is not None:
                self._leave(peer, line, answer, ready)
        line.busy["processor"] = ready
        line.flops += sum(result.flops) * (not self.log.state.is_trained)
        if is_reply and result.answers and result.answers[0].batches:
            line.least_seconds = min(line.least_seconds or math.inf, seconds)
        if (steering := self.peers.steering(peer)).scheduler is not None:
            steering.last = replace(steering.last, compute_ms=seconds * 1000)

    def _result(self, peer: Peer, job: Future[Result] | Result) -> Result:
        if isinstance(job, Result):
            return job
        while not job.done():
            self.engine.wait_for(job, POLL_SECONDS)
        with blaming(f"Client {peer.name!r}"):
            return job.result()

    def _own_part(self, peer: Peer) -> tuple[Weights, dict[str, Any]]:
        found: Any = self._result(peer, self.engine.submit(Job(peer.index, own_part=True))).state
        return Weights(*found["own"][0]), found["own"][1]

    def _leave(self, peer: Peer, line: Line, answer: Answer, moment: float) -> None:
        size = size_of(answer, without=REPORTED) + GRPC_PREFIX
        if size > MAX_MESSAGE_BYTES:
            raise ValueError(
                f"Client {peer.name!r}: its message has {size:,} bytes, and the limit is "
                f"{MAX_MESSAGE_BYTES:,}. Lower batch_size, or choose a codec."
            )
        if self.settings.profiler:
            moment += self.settings.profiler_sleep_fraction * answer.latency_ms / 1000
        line.travelling.append((moment, size, answer))
        self._plan(self._transfer(peer, line, moment, size, "up"), ARRIVES, peer)

    def _arrive(self, peer: Peer, line: Line, moment: float) -> None:
        left, size, answer = line.travelling.pop(0)
        self.log.count_answer(peer, answer, size)
        self.log.state.bytes_reporting += answer.reported_bytes()
        self.server.revive(peer)
        self.take(peer, answer)
        self._bill_server()
        line.trip = left, size, self.log.state.now
        self._note(peer, "wait", moment, self.log.state.now)

    def take(self, peer: Peer, answer: Answer) -> None:
        with blaming(f"Client {peer.name!r}"):
            self.server.take(peer, answer)

    def step_jointly(self, peers: list[Peer]) -> None:
        """Its time is part of each one's round trip, as waiting for the others is not."""
        self.server.step_jointly(peers)
        seconds = self._bill_server()
        for peer in peers:
            if trip := (line := self.clock.lines[peer.index]).trip:
                line.trip = trip[0], trip[1], trip[2] + seconds
                self._note(peer, "wait", trip[2], trip[2] + seconds)

    def _transfer(self, peer: Peer, line: Line, start: float, size: int, direction: str) -> float:
        end = self.links.arrival(peer.index, line.busy, start, size, direction)
        lost = self.links[peer.index].lost_at(start, end, self.settings.client_timeout)
        if lost is not None:
            self._plan(lost, DROPPED, peer)
            self._plan(end, BACK, peer)
        self._note(peer, f"{direction}load", start, end)
        return end

    def _note(self, peer: Peer, activity: str, start: float, end: float) -> None:
        if self.settings.link != "none" and start < end < math.inf:
            self.clock.timeline.append((peer.name, activity, start, end))

    def expects_returns(self) -> bool:
        return any(kind != DROPPED for _, _, kind, _ in self.clock.agenda)

    def stop(self, schedule: dict[str, Any]) -> None:
        now, order = self.log.state.now, Order(command=STOP)
        for peer in self.peers:
            size = self.log.count_order(peer, order)
            if (line := self.clock.lines.get(peer.index)) and line.trip:
                arrives = self._transfer(peer, line, now, size, "down")
                self.log.time_steps(peer, (line.trip[2] - line.trip[0] + arrives - now) * 1000)

    @cached_property
    def stacker(self) -> Stacker | None:
        return stacker_for(self.plan, any(map(self._may_pause, range(len(self.peers)))))

    @property
    def is_stacked(self) -> bool:
        return self.stacker is not None

    def timeline(self) -> list[tuple[str, str, float, float]]:
        return self.clock.timeline

    def flops_by_client(self) -> dict[str, float]:
        lines = self.clock.lines
        return {p.name: lines[p.index].flops if p.index in lines else 0.0 for p in self.peers}

    def save(self, schedule: dict[str, Any]) -> None:
        """Once no client is computing, the states of all of them belong to one moment."""
        started, lines = time.monotonic(), self.clock.lines
        for index, line in lines.items():
            line.working = [
                (*job[:2], self._result(self.peers[index], job[2])) for job in line.working
            ]
        asked = {index: self.engine.submit(Job(index)) for index in lines}
        clients = {
            index: self._result(self.peers[index], job).state for index, job in asked.items()
        }
        if None not in clients.values() and self.writer:
            own = {"clock": plain(self.clock), "clients": clients}
            self.checkpoints.save(
                self.writer.path, self.checkpoint(schedule, simulation=own), started
            )

    def _restore(self, saved: Checkpoint) -> None:
        if (own := saved.simulation) is None:
            raise ValueError("This run was served. Resume it with fslkit serve.")
        self.server.restore(saved.server)
        self.clock, self.train_seconds = parsed(Clock, own["clock"]), saved.train_seconds
        for line in self.clock.lines.values():
            line.working = [(*job[:2], parsed(Result, job[2])) for job in line.working]
        jobs = {i: self.engine.submit(Job(i, state=state)) for i, state in own["clients"].items()}
        for index, job in jobs.items():
            self._result(self.peers[index], job)
