"""The server: it gives clients their turns, and takes their answers one at a time.

It has no socket and no clock. A coordinator feeds `take`, and delivers what is in `peers.outgoing`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fslkit.split.aggregation import Aggregator, Averaged, drift
from fslkit.split.log import Log, SavedLog
from fslkit.split.memory import restore, state_of
from fslkit.split.peers import Kept, Peer, Peers, SavedPeers, Turn
from fslkit.split.roles import Roles
from fslkit.split.steps import Steps
from fslkit.split.validation import Evaluations, Validation
from fslkit.split.wire.protocol import TRAIN, Answer, Codecs, Hello, Order


@dataclass
class SavedServer:
    peers: SavedPeers
    averaged: Averaged
    rule: Any
    evaluations: Evaluations
    log: SavedLog


class Server:
    """`limit` is the most values that it decodes from one message."""

    def __init__(
        self,
        roles: Roles,
        limit: int,
        steps: Callable[..., Steps] = Steps,
        validation: type[Validation] = Validation,
    ) -> None:
        self.roles, self.settings = roles, roles.settings
        self.peers = Peers(roles, limit)
        self.log, self.aggregator = Log(self.peers), Aggregator(self.peers)
        self.steps = steps(self.aggregator, self.log, self.send)
        self.validation = validation(self.aggregator, self.log, self.send)
        self.training: dict[int, Peer] = {}  # those in a turn, by number

    def start(self) -> None:
        self.peers.run("start_server", self.peers.end(1, self.aggregator.state.weights))

    def start_turn(self, peer: Peer, epoch: int, steps: range, upload: bool) -> None:
        """Send a client the weights, if it is to start a round, and have it take these steps."""
        order = Order(command=TRAIN, epoch=epoch, step=steps.start, steps=len(steps), upload=upload)
        self.validation.tell_what_to_keep(peer, order)
        if not peer.in_round:
            averaged = self.aggregator.state
            order.weights = self.aggregator.give(peer, averaged.weights, averaged.version)
            self._start_round(peer, order)
        peer.steps, peer.turn = steps.start, Turn(epoch, steps.start + len(steps), upload)
        self.training[peer.index] = peer
        self.send(peer, order)

    def _start_round(self, peer: Peer, order: Order) -> None:
        weights, placement = self.aggregator.state.weights, self.peers.placement(peer)
        peer.in_round, peer.origin = True, weights
        if self.log.keeps:
            self.log.state.round_starts[peer.index] = order.step
        if placement.averaged:  # its own layers here take the average whenever the client does
            own = placement.averaged_part.take(weights)
            self.peers.learner(peer).start_round(own, placement.averaged)
        if self.roles.defines("broadcast"):
            message = self.peers.run("broadcast", self.peers.end(order.epoch, weights, peer))
            with self.roles.naming("broadcast"):
                order.broadcast = self.peers.encoder(peer).pack("download", message)

    def send(self, peer: Peer, order: Order) -> None:
        """With whatever news the client has yet to hear."""
        if peer.needs_initial:
            order.state = self.roles.initial_state(self.peers.placement(peer), peer.half_only)
            peer.needs_initial = False
        is_mid_step = order.reply is not None and (peer.scoring or peer.turn and peer.turn.trip)
        if (wanted := self.peers.steering(peer).codecs) and not is_mid_step:
            lanes = self.peers.encoder(peer).lanes
            if any(name != lanes.spec(setting) for setting, name in wanted.items()):
                order.codecs = Codecs(**wanted)
                lanes.switch(order.codecs)
        self.peers.outgoing.append((peer, order))

    def take(self, peer: Peer, answer: Answer) -> None:
        """Apply an answer. If this raises, no weight has changed by the message at fault."""
        if answer.hello:
            return self._greet(peer, answer, answer.hello)
        if peer.turn and peer.turn.is_waiting:
            return self._queue(peer.turn, answer)
        self.steps.take_account(peer, answer)
        self.log.take_report(peer, answer.steps_logged())
        if (steering := self.peers.steering(peer)).scheduler is not None:
            steering.consult(replace(steering.last, latency_ms=answer.latency_ms))
        if peer.scoring:
            self.validation.take(peer, peer.scoring, answer)
        elif not peer.turn:
            raise ValueError("it sent something that nobody ordered")
        else:
            with self.peers.checks.in_step(peer.name, min(peer.steps, peer.turn.last_step - 1)):
                has_ended = self.steps.take(peer, peer.turn, answer)
            if has_ended:
                self._end_turn(peer)
        self.validation.ask(peer)

    def _end_turn(self, peer: Peer) -> None:
        peer.turn = None
        self.training.pop(peer.index, None)

    def average(self, epoch: int, share: float = 1.0) -> None:
        self.peers.checks.settle()
        offers, device = self.aggregator.state.offers, self.aggregator.device
        self.log.epoch(epoch).setdefault("drift", drift(offers, device))
        self.aggregator.average(epoch, share)

    # A joint step waits for every client that is training.

    def _queue(self, turn: Turn, answer: Answer) -> None:
        if len(turn.queued) + 1 >= self.roles.in_flight:
            raise ValueError("it has more batches in flight than the run allows")
        turn.queued.append(answer)

    def ready_for_joint_step(self) -> list[Peer]:
        return self.steps.ready(self.training.values()) if self.roles.is_joint else []

    def step_jointly(self, peers: list[Peer]) -> None:
        turns = {peer: peer.turn for peer in peers if peer.turn}
        self.steps.step_jointly(turns)
        for peer in [peer for peer, turn in turns.items() if self.steps.has_ended(peer, turn)]:
            self._end_turn(peer)
            self.validation.ask(peer)

    # Clients come and go.

    def _greet(self, peer: Peer, answer: Answer, hello: Hello) -> None:
        """A first hello, or one from a restarted client that remembers nothing."""
        roles, placement, turn = self.roles, self.peers.placement(peer), peer.turn
        if hello.base_hash != roles.base_hash(placement):
            raise ValueError(
                f"its copy of {roles.halves.task.base_model} has other weights than the "
                "server's. Give both the same version"
            )
        has_begun, had_steps_left = peer.steps or turn, turn and peer.steps < turn.last_step
        counts = hello.train_examples, hello.validation_examples, hello.test_examples
        self.peers.take_sizes(peer, counts)
        self.steps.take_account(peer, answer)
        self.peers.encoders.pop(peer.index, None)
        self._end_turn(peer)
        peer.half_only, peer.kept = hello.half_only, Kept()
        peer.frozen = hello.frozen and not placement.learns_before_the_cut
        peer.needs_initial = hello.weights_hash != roles.initial_hash(placement, hello.half_only)
        peer.base = peer.origin = peer.scoring = None
        peer.version, peer.needs_exact = 0, self.aggregator.state.version > 0
        peer.keeping.forget_shared()
        peer.in_round, peer.trained, peer.live = False, 0, peer.live or not has_begun
        self.revive(peer)
        if turn and had_steps_left and turn.epoch > self.log.state.finished:
            self.start_turn(peer, turn.epoch, peer.rest_of_epoch(), turn.upload)
        self.validation.ask(peer)

    def forget(self, peer: Peer) -> None:
        """Expect nothing of this client but a new hello."""
        if peer.turn:
            peer.turn.is_waiting, peer.turn.queued = False, []
        self.peers.outgoing = [pair for pair in self.peers.outgoing if pair[0] is not peer]

    def drop(self, peer: Peer, reason: str) -> None:
        """Stop waiting for a client. If it returns, it goes on where it was."""
        if peer.live:
            peer.live = False
            self.log.add_event(f"{peer.name} was dropped", reason)

    def revive(self, peer: Peer) -> None:
        if not peer.live:
            peer.live = True
            self.log.add_event(f"{peer.name} came back")

    def saved(self) -> SavedServer:
        self.peers.checks.settle()
        rule, evaluations = state_of(self.aggregator.averaging.rule), self.validation.state
        return SavedServer(
            self.peers.saved(), self.aggregator.state, rule, evaluations, self.log.saved()
        )

    def restore(self, saved: SavedServer) -> None:
        self.peers.restore(saved.peers)
        self.aggregator.state, self.validation.state = saved.averaged, saved.evaluations
        saved.averaged.weights = saved.averaged.weights.to(self.roles.halves.device)
        restore(self.aggregator.averaging.rule, saved.rule)
        self.log.restore(saved.log)
        self.training = {peer.index: peer for peer in self.peers if peer.turn}
