"""A federation of real machines. Answers are applied as they arrive, and any client may fail."""

import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor

from fslkit._support.messages import printable
from fslkit.split.aggregation import Offer
from fslkit.split.checkpoints import Checkpoint, Checkpoints
from fslkit.split.coordinator import POLL_SECONDS, Coordinator, shared_settings
from fslkit.split.loop import schedule_for
from fslkit.split.peers import Peer
from fslkit.split.plan import Plan
from fslkit.split.schedulers import Exchange
from fslkit.split.serving.extras import joined_extras
from fslkit.split.serving.reports import Inspector, most_bytes, most_values
from fslkit.split.serving.roster import Roster, Seat, listed, owes
from fslkit.split.transport.hub import Channel, Event, Hub
from fslkit.split.transport.serialization import deserialized
from fslkit.split.wire.protocol import (
    GRPC_PREFIX,
    REPORTED,
    STOP,
    Answer,
    JoinResponse,
    Order,
    Shard,
    size_of,
)

STATUS_SECONDS = 1.0
NOTICE_SECONDS = 10.0  # an epoch that takes this long says for whom it waits
MAX_EVENTS = 1000  # kept for the summary


class Served(Coordinator):
    log_cost = 20  # the logs are live here, and each comes with a checkpoint

    def __init__(self, plan: Plan, say: Callable[[str], object], stopping: threading.Event) -> None:
        self.say, self.stopping = say, stopping
        self._set_up(plan)
        welcome = JoinResponse(settings=shared_settings(plan.settings), run=secrets.token_hex(8))
        limits = self.roster.size, plan.roles.in_flight, most_bytes(plan.roles)
        self.hub: Hub = Hub(lambda request: self.roster.admit(request), welcome, *limits)
        self.schedule: dict[str, Any] = {}
        self.described: dict[int, dict[str, Any]] = {}  # by client: what its hello said of its data
        self.is_whole = self.has_ended = False  # the first: nothing is part-way through a change
        self.returns_until = math.inf
        self.told, self.waiting_for = 0, ""  # events that have been said; and the last notice
        self.origin = self.next_look = self.next_status = self.moved_at = 0.0

    def _set_up(self, plan: Plan) -> None:
        super().__init__(plan, most_values(plan.roles))
        self.inspector, self.checkpoints = Inspector(plan.roles), Checkpoints(plan)
        self.roster = Roster(self.peers, lambda index: self.hub.is_connected(index))
        self.seats = self.roster.seats
        self.server.start()

    def take_plan(self, plan: Plan) -> None:
        """In place of a stand-in, once the ends have met and before anyone has joined."""
        self._set_up(plan)
        self.hub.limit = most_bytes(plan.roles)
        self.next_status = 3 * STATUS_SECONDS  # those who have just met need no waiting for

    def run(self) -> None:
        self.origin = time.monotonic() - self.log.state.now
        self.start_stopwatch()
        self.wait(math.inf)
        schedule_for(self, self.schedule).run()

    def wait(self, deadline: float) -> bool:
        """While too many clients are away, the run stands still."""
        self.deliver()
        self._pass_one_event()
        while self.roster.paused_at is not None:
            since = time.perf_counter()
            self._pass_one_event()
            self._last_tick += time.perf_counter() - since
        return self.log.state.now < deadline

    def _pass_one_event(self) -> None:
        self.is_whole = True
        self.keep_folder_current(self.schedule)
        if self.stopping.is_set():
            raise KeyboardInterrupt
        event = self.hub.next_event(POLL_SECONDS)
        self.is_whole, state, now = False, self.log.state, time.monotonic() - self.origin
        if (stall := now - state.now) > STATUS_SECONDS:  # the server's own is no client's silence
            for seat in self.seats:
                seat.due += stall
        state.now, state.bytes_reporting = now, state.bytes_reporting + self.hub.take_overhead()
        if event is not None:
            self._take_event(event)
        # Whoever has an answer in the queue is not silent, so look once that is empty.
        if now >= self.next_look + (0 if self.hub.inbox.empty() else STATUS_SECONDS):
            self.next_look = now + POLL_SECONDS
            self._drop_the_silent()
        was_paused = self.roster.paused_at is not None
        if not self.has_ended and self.roster.may_go_on(now) and was_paused:
            self.say(f"Training with {listed([peer.name for peer in self.peers if peer.live])}.")
        self.settle()
        self._tell()

    def _take_event(self, event: Event) -> None:
        if event.kind == "joined":
            return self._seat(event.channel, event.content)
        peer, seat = self.peers[event.channel.client], self.seats[event.channel.client]
        if event.channel is not seat.channel:  # it has been refused, or has joined again
            return
        seat.due = self.log.state.now + self.settings.client_timeout
        if event.kind == "answer":
            self._take_bytes(peer, seat, event.content)
        elif event.kind == "closed" and self.has_ended:
            peer.live = False
        elif event.kind == "closed":
            self._lose(peer, "it disconnected")
        elif seat.has_greeted:
            self.server.revive(peer)
            self.server.validation.ask(peer)

    def _seat(self, channel: Channel, lengths: dict[str, int]) -> None:
        if channel.client == len(self.peers):
            self.peers.add("")
        peer, seat = self.peers[channel.client], self.seats[channel.client]
        self._lose(peer, "it started again")
        self.server.forget(peer)
        if peer.name != seat.name:
            self._rename(peer, seat.name)
        seat.channel, seat.has_greeted, seat.silent = channel, False, False
        for direction, length in lengths.items():
            self.log.count(peer, direction, {"registration": length})

    def _rename(self, peer: Peer, name: str) -> None:
        """Of someone who left before the start, only the bytes stay with the place."""
        spent = self.log.state.bytes_by_client
        spent[name] = spent.pop(peer.name, {})
        self.peers.sizes.pop(peer.name, None)
        self.described.pop(peer.index, None)
        peer.name, peer.examples, peer.spent = name, {}, []

    def _lose(self, peer: Peer, reason: str) -> None:
        if peer.is_tested or self.has_ended:  # it is only awaited so that it can hear STOP
            return
        if peer.live and self.roster.started:
            self.seats[peer.index].lost_at = self.log.state.now
            self.server.drop(peer, reason)
        peer.live = False

    def _drop_the_silent(self) -> None:
        """A slow link or a slow client that gets on is alive."""
        timeout = self.settings.client_timeout
        for peer, seat in zip(self.peers, self.seats, strict=False):
            is_late = owes(peer) and self.log.state.now > seat.due
            if is_late and time.monotonic() - seat.channel.moved_at > timeout:
                seat.silent = True
                self._lose(peer, f"it was silent for {timeout:g} s")

    def _take_bytes(self, peer: Peer, seat: Seat, raw: bytes) -> None:
        seat.silent = False
        try:
            answer = deserialized(Answer, raw)
            self._count(peer, seat, answer, len(raw))
            if bool(answer.hello) == seat.has_greeted:
                raise ValueError("it said hello twice" if answer.hello else "it did not say hello")
            self.inspector.check(peer, answer)
            if answer.hello:
                self._take_description(peer, answer.report or {})
        except Exception as error:  # a task's own code may raise anything on a bad report
            return self._refuse(peer, error)
        self._time_exchange(peer, seat, answer.round_trip_ms)
        if seat.has_greeted:
            self.server.revive(peer)
        seat.has_greeted = True
        self.take(peer, answer)
        seat.taken_at = time.monotonic()
        if answer.hello and self.has_ended:
            self.server.send(peer, Order(command=STOP))

    def _count(self, peer: Peer, seat: Seat, answer: Answer, length: int) -> None:
        has_more = answer.report is not None or answer.logged
        own = size_of(answer, without=REPORTED) if has_more else length
        self.log.state.bytes_reporting += length - own
        seat.bytes_up = self.log.count_answer(peer, answer, own + GRPC_PREFIX)

    def _take_description(self, peer: Peer, report: dict[str, Any]) -> None:
        if not peer.steps:
            others = [own for index, own in self.described.items() if index != peer.index]
            present = [info for own in others for info in own["data_info"]]
            self.plan.task.check_joining(report["data_info"], present)
        elif _identity(self.described.get(peer.index, report)) != _identity(report):
            self.log.state.events.append(f"{peer.name} came back with other data.")
        self.described[peer.index] = report

    def _time_exchange(self, peer: Peer, seat: Seat, round_trip_ms: float) -> None:
        """An answer brings the round trip of the exchange before it, or 0 if none was timed."""
        if round_trip_ms:
            seat.round_trip_ms, state = round_trip_ms, self.log.state
            work_ms = max(0.0, (state.now - seat.ordered_at) * 1000 - round_trip_ms)
            sizes = seat.bytes_before, seat.bytes_down
            epoch = min(state.finished + 1, self.settings.epochs)
            self.peers.steering(peer).last = Exchange(0.0, round_trip_ms, *sizes, epoch, work_ms)
            self.log.time_steps(peer, round_trip_ms)

    def take(self, peer: Peer, answer: Answer) -> None:
        """Where a whole epoch comes at once, a bad batch takes back those before it."""
        layers = self.peers.learner(peer).whole if peer.turn and answer.batches[1:] else None
        before = layers.read() if layers else None
        try:
            self.server.take(peer, answer)
        except Exception as error:  # a task's own code may raise anything on a bad batch
            if layers and before:
                layers.write(before)
            self._refuse(peer, error)

    def step_jointly(self, peers: list[Peer]) -> None:
        """If that fails, each client gets a step of its own, which shows whose batch is bad."""
        try:
            self.server.step_jointly(peers)
        except Exception as error:
            if self.plan.roles.is_vertical:  # each message was checked, and none is used alone
                raise
            if len(peers) == 1:
                return self._refuse(peers[0], error)
            for peer in peers:
                self.step_jointly([peer])

    def average(self, epoch: int, share: float = 1.0) -> None:
        """Only a method can judge its own uploads. If it fails, each is tried alone."""
        if not self.plan.roles.defines("upload", "average"):
            return self.server.average(epoch, share)
        aggregator, undo = self.server.aggregator, self._way_back()
        offers = aggregator.state.offers
        with suppress(Exception):
            return self.server.average(epoch, share)
        good = []
        for offer in offers:
            undo([offer])
            try:
                aggregator.average(epoch, share)
                good.append(offer)
            except Exception as error:
                self._refuse(self.peers[offer.client], error)
        undo(good)
        aggregator.average(epoch, share)

    def _way_back(self) -> Callable[[list[Offer]], None]:
        """A function that undoes an averaging, and puts in the offers for another."""
        aggregator, party = self.server.aggregator, self.peers.party
        state, rule, method = (
            replace(aggregator.state),
            deepcopy(aggregator.averaging),
            party.state(),
        )

        def undo(offers: list[Offer]) -> None:
            aggregator.state, aggregator.averaging = replace(state, offers=offers), deepcopy(rule)
            party.memory.restore(method)

        return undo

    def _refuse(self, peer: Peer, error: Exception) -> None:
        """Its codecs may now be out of step, so it has to join again."""
        seat, why = self.seats[peer.index], printable(str(error)[:300]).rstrip(".")
        if seat.channel:
            self.hub.refuse(seat.channel, f"The server refused client {peer.name!r}: {why}.")
        self.log.add_event(f"{peer.name} was refused", why)
        self.server.forget(peer)
        seat.channel, peer.live = None, False

    def deliver(self) -> None:
        outgoing, self.peers.outgoing = self.peers.outgoing, []
        for peer, order in outgoing:
            seat, now = self.seats[peer.index], time.monotonic()
            if seat.taken_at is not None and (order.reply is None or self.plan.roles.is_joint):
                order.waited_ms = (now - seat.taken_at) * 1000
            if seat.channel:
                size = self.log.count_order(peer, order)
                if seat.taken_at is not None:  # this order ends an exchange
                    seat.bytes_before, seat.bytes_down = seat.bytes_up, size
                self.hub.send(seat.channel, order)
            seat.taken_at, seat.ordered_at = None, now - self.origin
            seat.due = self.log.state.now + self.settings.client_timeout

    def expects_returns(self) -> bool:
        """Those who are away get a moment to come back."""
        self.returns_until = min(
            self.returns_until, self.log.state.now + self.settings.grace_seconds
        )
        return self.log.state.now < self.returns_until

    def stop(self, schedule: dict[str, Any]) -> None:
        """STOP is sent once the end is on disk, and each client gets a moment to hear it."""
        self.is_whole = True
        self.write_logs()
        self.has_ended, deadline = True, self.log.state.now + self.settings.grace_seconds
        for peer in self.peers:
            self.peers.outgoing.append((peer, Order(command=STOP)))
        while any(peer.live for peer in self.peers) and self.wait(deadline):
            pass

    def end_epochs(self, epochs: range, schedule: dict[str, Any]) -> None:
        self.is_whole, self.moved_at = True, self.log.state.now
        super().end_epochs(epochs, schedule)
        self.is_whole = False

    def _tell(self) -> None:
        """Say each event, and whom the run waits for: once, so as not to fill the terminal."""
        events, now = self.log.state.events, self.log.state.now
        for sentence in events[self.told :]:
            self.say(sentence)
        del events[MAX_EVENTS:]
        self.told = len(events)
        if now < self.next_status:
            return
        self.next_status, waiting = now + STATUS_SECONDS, ""
        self.write_table()
        if self.roster.paused_at is not None:
            waiting, self.moved_at = self.roster.waiting_for(), now
        elif now - self.moved_at > NOTICE_SECONDS and any(
            p.live and not owes(p) for p in self.peers
        ):
            waiting = f"Waiting for {listed([peer.name for peer in self.peers if owes(peer)])}."
        if waiting and waiting != self.waiting_for:
            self.say(waiting)
        self.waiting_for = waiting

    def write_table(self) -> None:
        assert self.writer is not None
        with suppress(PermissionError):  # Windows, while a watcher has the file open
            self.writer.write_tables(clients=self.roster.table(self.log))

    def extras(self) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
        reports = sorted(self.described.items())
        brought = {self.seats[index].name: own["tensors"] for index, own in reports}
        return joined_extras(brought) if any(brought.values()) else super().extras()

    def data_info(self) -> list[dict[str, Any]]:
        sets = [info for report in self.described.values() for info in report["data_info"]]
        sets += self.plan.task.data_info * self.plan.roles.is_vertical  # the labels' own
        unique = {(info.get("name", ""), info.get("hash", "")): info for info in sets}
        return [unique[key] for key in sorted(unique)]

    def save(self, schedule: dict[str, Any]) -> None:
        self.write_logs()

    def write_logs(self) -> None:
        """The checkpoint goes first, so that a restart never takes back a row that is on disk."""
        if not (self.is_whole and self.roster.started and self.writer):
            return
        roster = self.roster
        awaited = roster.present() | (set() if roster.paused_at is None else roster.awaited)
        shards = {seat.name: seat.shard and tuple(vars(seat.shard).values()) for seat in self.seats}
        own = {
            "described": self.described,
            "shards": shards,
            "awaited": awaited,
            "run": self.hub.welcome.run,
        }
        self.checkpoints.save(self.writer.path, self.checkpoint(self.schedule, serving=own))
        with suppress(PermissionError):
            super().write_logs()

    def restore(self, saved: Checkpoint) -> None:
        """Keys are never stored, so each client joins again, and its epoch goes on from there."""
        if (own := saved.serving) is None:
            raise ValueError("This run is a simulation. Resume it with fslkit train.")
        self.server.restore(saved.server)
        self.server.training.clear()
        self.schedule, self.train_seconds = saved.schedule, saved.train_seconds
        self.described, self.hub.welcome.run, state = own["described"], own["run"], self.log.state
        self.roster.started, self.roster.paused_at = True, state.now
        self.roster.awaited = {index for index in own["awaited"] if not self.peers[index].is_tested}
        for peer in self.peers:
            shard = own["shards"].get(peer.name)
            self.seats.append(Seat(peer.name, shard and Shard(*shard)))
            peer.turn, peer.scoring, peer.live = None, None, peer.is_tested
        self.told = len(state.events)
        state.events.append(f"The server started again from {state.now:.1f} s.")


def _identity(described: dict[str, Any]) -> list[tuple[str | None, int]]:
    return [(info.get("hash"), info["rows"]) for info in described["data_info"]]
