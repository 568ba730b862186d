"""The training loop: choose the clients, send the weights, run the steps, average, evaluate, save.

The loops are the `run` of `Synchronous`, `Buffered` and `Vertical`. None knows whether its clients
are simulated or real. Whenever one waits, the coordinator passes the next thing that happens to the
server, which serves the clients' steps in the order in which they arrive.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

from fslkit.split.coordinator import Coordinator
from fslkit.split.model.randomness import cohort, generator
from fslkit.split.peers import Peer


class Schedule:
    """`state` is all that a checkpoint needs of it."""

    def __init__(self, coordinator: Coordinator, state: dict[str, Any]) -> None:
        self.coordinator, self.server, self.state = coordinator, coordinator.server, state
        self.peers, self.validation = self.server.peers, self.server.validation
        self.roles, self.settings = self.server.roles, self.server.settings

    def run(self) -> None:
        raise NotImplementedError

    def coming_epochs(self, together: int = 1) -> Iterator[range]:
        """From where the run stands to its end, so many at a time."""
        log, last = self.server.log.state, self.settings.epochs
        while log.finished < last and not self.validation.is_out_of_patience:
            yield range(log.finished + 1, min((log.finished // together + 1) * together, last) + 1)

    def wait_until(self, is_done: Callable[[], Any], deadline: float = math.inf) -> None:
        while not is_done() and self.coordinator.wait(deadline):
            self.validation.close_if_complete()

    def validate(self, epochs: range) -> None:
        """Open a validation if one is due. The last is always waited for."""
        validation, is_last = self.validation, epochs[-1] == self.settings.epochs
        if not (is_last or any(epoch % self.settings.validate_every == 0 for epoch in epochs)):
            return
        model = validation.model_to_score(epochs[-1])
        self.wait_until(lambda: not (is_last and validation.state.open))
        validation.open(model)
        for peer in validation.awaited():
            validation.ask(peer)
        validation.close_if_complete()
        self.wait_until(lambda: not (is_last and validation.state.open))

    def test(self) -> None:
        """Every client scores the kept model, also one that is away, if it comes back."""
        self.server.log.state.is_trained = True
        self.validation.open_test(self.server.log.state.finished)
        for peer in self.validation.awaited():
            self.validation.ask(peer)
        pending = self.validation.state.open.pending  # type: ignore[union-attr]

        def is_done() -> bool:
            is_here = any(self.peers[index].live for index in pending)
            return not (is_here or (pending and self.coordinator.expects_returns()))

        self.wait_until(is_done)
        self.coordinator.stop(self.state)


class Synchronous(Schedule):
    """Rounds: the chosen clients train side by side for `rho` epochs, and are then averaged."""

    def run(self) -> None:
        # Under a method's `order`, each group trains a whole round before the next one starts.
        at_a_time = self.settings.rho if self.roles.defines("order") else 1
        for epochs in self.coming_epochs(at_a_time):
            for clients in self.groups(epochs[-1]):  # choose the clients
                for epoch in epochs:
                    for peer in clients:
                        self.start_turn(peer, epoch)  # send the weights
                    self.wait_for(clients, epoch)  # serve their steps
                self.average(clients, epochs[-1])
            self.validate(epochs)
            scoring = self.validation.awaited()
            self.wait_for_quorum(scoring, self.holds_up_the_next, scoring)
            self.coordinator.end_epochs(epochs, self.state)  # save
        self.test()

    def groups(self, epoch: int) -> Iterator[list[Peer]]:
        """All the chosen clients at once, or as the method's `order` has them take turns.

        If all of them are lost meanwhile, others are chosen, so that every epoch trains someone.
        """
        while True:
            clients = self.choose(epoch)
            yield from self.ordered(clients, epoch) if self.roles.defines("order") else [clients]
            if any(self.has_finished(p, epoch) or self.can_train(p, epoch) for p in clients):
                return

    def choose(self, epoch: int) -> list[Peer]:
        """All clients, or a sample that stays for its round."""
        settings, state = self.settings, self.state
        self.wait_until(lambda: any(self.can_train(peer, epoch) for peer in self.peers))
        end = min(settings.rho * math.ceil(epoch / settings.rho), settings.epochs)
        if state.get("round") != end or not settings.clients_per_round:
            state.update(round=end, chosen=cohort(settings, len(self.peers), end))
        if not any(self.can_train(self.peers[index], epoch) for index in state["chosen"]):
            here = [peer.index for peer in self.peers if self.can_train(peer, epoch)]
            state["chosen"] = [here[place] for place in cohort(settings, len(here), end)]
        return [self.peers[index] for index in state["chosen"]]

    def ordered(self, clients: list[Peer], epoch: int) -> list[list[Peer]]:
        named = {peer.name: peer for peer in clients}
        end = self.peers.end(epoch, self.server.aggregator.state.weights)
        turns = self.peers.run("order", end, list(named))
        with self.roles.naming("order"):
            if not isinstance(turns, list) or not all(isinstance(t, list | tuple) for t in turns):
                raise ValueError("return a list of turns, each a list of clients' names.")
            names = [name for turn in turns for name in turn]
            if not set(names) <= named.keys() or len(set(names)) < len(names):
                raise ValueError("name only the clients that it was given, each at most once.")
        return [[named[name] for name in turn] for turn in turns]

    def can_train(self, peer: Peer, epoch: int) -> bool:
        return peer.may_train or (peer.live and peer.turn is not None and peer.turn.epoch == epoch)

    def has_finished(self, peer: Peer, epoch: int) -> bool:
        return peer.steps >= epoch * peer.per_epoch and not peer.turn

    def is_due(self, peer: Peer, epoch: int) -> bool:
        """Whether the client averages when this epoch ends. A scheduler may choose its `rho`."""
        in_step = self.settings.clients_per_round or self.roles.defines("order")
        rho = self.settings.rho if in_step else self.peers.steering(peer).rho
        return self.roles.averages and (epoch % rho == 0 or epoch == self.settings.epochs)

    def start_turn(self, peer: Peer, epoch: int) -> None:
        """A client that is away, or still busy with an earlier epoch, misses this one."""
        first, is_due = (epoch - 1) * peer.per_epoch, peer.may_train and self.is_due(peer, epoch)
        steps = range(max(peer.steps, first), epoch * peer.per_epoch)
        is_behind = self.roles.averages and peer.in_round and peer.steps < first
        if peer.may_train and (steps or (is_due and peer.in_round)):
            self.state["averages"] = self.state.get("averages") or is_due
            self.server.start_turn(peer, epoch, steps, upload=is_due or is_behind)

    def wait_for(self, clients: list[Peer], epoch: int) -> None:
        """The last round waits for everyone, and so does a turn of an `order`."""
        is_last = epoch == self.settings.epochs
        training = [p for p in clients if p.turn and (p.turn.epoch == epoch or is_last)]
        if is_last or self.roles.defines("order"):
            return self.wait_until(lambda: not any(p.live and p.turn for p in training))
        self.wait_for_quorum(clients, lambda peer: peer.turn, training)

    def holds_up_the_next(self, peer: Peer) -> bool:
        """With batches in flight, the next epoch sets out right behind a validation."""
        goes_ahead = self.roles.in_flight > 1 and peer.may_train and not self.settings.patience
        return bool(peer.scoring) and not goes_ahead

    def wait_for_quorum(
        self, clients: list[Peer], is_busy: Callable[[Peer], Any], awaited: list[Peer]
    ) -> None:
        """Until the `awaited` are done, or `grace_seconds` after a `quorum` of `clients` is."""

        def all_are_done() -> bool:  # asked at every event, and the last to start is often busy
            return not any(peer.live and is_busy(peer) for peer in reversed(awaited))

        def enough_are_done() -> bool:
            done = sum(not is_busy(peer) for peer in clients)
            return done >= self.settings.quorum * sum(p.live or not is_busy(p) for p in clients)

        if self.settings.quorum == 1:
            return self.wait_until(all_are_done)
        self.wait_until(lambda: enough_are_done() or all_are_done())
        self.wait_until(all_are_done, self.server.log.state.now + self.settings.grace_seconds)

    def average(self, clients: list[Peer], epoch: int) -> None:
        """An upload that came too late for its own round counts in this one, as a stale one."""
        averaged, has_order = self.server.aggregator.state, self.roles.defines("order")
        if has_order:  # the others went on without whoever was away
            averaged.offers = [o for o in averaged.offers if self.peers[o.client] in clients]
        if not (self.state.pop("averages", False) and averaged.offers):
            return
        averaged.offers.sort(key=lambda offer: offer.client)
        arrived, present = len(averaged.offers), sum(peer.live for peer in clients)
        averaged.partial += arrived < len(clients)
        self.coordinator.average(epoch, 1.0 if has_order else arrived / max(present, arrived))


class Buffered(Schedule):
    """Nobody waits: a client that has uploaded starts again, from the weights as they are then.

    An epoch ends with every `buffer_size` uploads. With `fedavg` this is FedBuff (Nguyen et al.,
    arXiv 2106.06639).
    """

    def run(self) -> None:
        averaged, enough = self.server.aggregator.state, self.settings.buffer_size or 1
        for epochs in self.coming_epochs():
            while averaged.version < epochs[0] and len(averaged.offers) < enough:
                while peer := self.choose():
                    self.server.start_turn(peer, epochs[0], peer.rest_of_epoch(), upload=True)
                self.coordinator.wait(math.inf)
                self.validation.close_if_complete()
            if averaged.version < epochs[0]:  # unless a server was stopped just after that
                self.coordinator.average(epochs[0])
            self.server.log.stop_clock(epochs[0])  # the last validation may wait for a straggler
            self.validate(epochs)
            self.coordinator.end_epochs(epochs, self.state)
        self.test()

    def choose(self) -> Peer | None:
        """The next client to start, while fewer than `clients_per_round` are training."""
        at_once = self.settings.clients_per_round
        if len(self.server.training) == len(self.peers):
            return None
        if not at_once or at_once >= len(self.peers):
            return next((peer for peer in self.peers if peer.is_free), None)
        if sum(peer.live for peer in self.server.training.values()) >= at_once:
            return None
        self.state["draws"] = self.state.get("draws", 0) + 1
        first = generator(self.settings.seed, "turn", self.state["draws"]).integers(len(self.peers))
        following = (
            self.peers[index - len(self.peers)] for index in range(first, first + len(self.peers))
        )
        return next((peer for peer in following if peer.is_free), None)


class Vertical(Schedule):
    """All parties take each step together, on the same rows. Nothing is averaged."""

    def run(self) -> None:
        for epochs in self.coming_epochs():
            last = epochs[0] * max(peer.per_epoch for peer in self.peers)
            while (step := max(peer.steps for peer in self.peers)) < last:
                for peer in self.peers:
                    if peer.is_free:  # at the epoch's start, or when it comes back
                        self.server.start_turn(peer, epochs[0], range(step, last), upload=False)
                self.coordinator.wait(math.inf)
            self.validate(epochs)
            self.wait_until(lambda: not self.validation.state.open)
            self.coordinator.end_epochs(epochs, self.state)
        self.test()


def schedule_for(coordinator: Coordinator, state: dict[str, Any]) -> Schedule:
    if coordinator.plan.roles.is_vertical:
        return Vertical(coordinator, state)
    return (Buffered if coordinator.settings.buffer_size else Synchronous)(coordinator, state)
