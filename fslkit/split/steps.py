"""The server's part of a training step: it hands the method each message, and logs the step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from fslkit.split.aggregation import Aggregator
from fslkit.split.log import Log, payload_of
from fslkit.split.methods.crossing import PERSONAL, Crossing
from fslkit.split.methods.ends import ServerEnd
from fslkit.split.methods.messages import Message
from fslkit.split.model.checks import Number
from fslkit.split.model.randomness import Draws
from fslkit.split.peers import Peer, Turn
from fslkit.split.wire.encoding import Values
from fslkit.split.wire.protocol import Answer, Batch, Order

T = TypeVar("T")


class Steps:
    """`send` queues an order for a client."""

    def __init__(
        self, aggregator: Aggregator, log: Log, send: Callable[[Peer, Order], None]
    ) -> None:
        self.aggregator, self.peers, self.roles = aggregator, aggregator.peers, aggregator.roles
        self.log, self.send = log, send

    def take_account(self, peer: Peer, answer: Answer) -> None:
        """For differential privacy, to note what the client has spent."""

    def take(self, peer: Peer, turn: Turn, answer: Answer) -> bool:
        """Serve an answer of a client in its turn, and say whether that has ended."""
        if self.roles.waits and peer.steps < turn.last_step:
            self._take_message(peer, turn, answer.batches)
            return self.has_ended(peer, turn)
        offer = self.aggregator.read_offer(peer, answer) if turn.upload else None
        self._take_epoch(peer, turn, answer.batches)
        if offer:
            self.aggregator.add(peer, offer)
            if self.log.keeps and offer.has_vector:
                change = offer.weights.vector - offer.start
                self.log.record_update(peer, change)
        return True

    def has_ended(self, peer: Peer, turn: Turn) -> bool:
        return peer.steps >= turn.last_step and not turn.upload

    def _take_message(self, peer: Peer, turn: Turn, batches: list[Batch]) -> None:
        if len(batches) != 1:
            raise ValueError(f"it sent {len(batches)} messages for one step")
        encoder, usual = self.peers.encoder(peer), "output_gradient" if turn.trip else "activation"
        encoder.lanes.step = self.peers.batches(peer), peer.steps
        values = turn.received | encoder.unpack_batch("up", batches[0], usual)
        if not turn.trip:
            peer.payload = payload_of(batches[0])
        if self.roles.is_joint:
            turn.received, turn.is_waiting = values, True
            return
        is_last = turn.trip + 1 == self.roles.method.trips
        with self._running("server_step", [peer], [values], is_last) as end:
            end.trip = turn.trip + 1
            step = self.peers.party.method.server_step
            message = self._updates(end, lambda: step(end, encoder.as_message(values)))
            reply = self._packed(peer, message, is_last)
        if is_last:
            self._finish(peer, turn, values, end._take_columns())
        else:
            turn.trip, turn.received = turn.trip + 1, values
            peer.reported.setdefault(peer.steps, {}).update(end._take_columns())
        self.send(peer, Order(reply))

    def _take_epoch(self, peer: Peer, turn: Turn, batches: list[Batch]) -> None:
        """A client that never waits sends its whole turn at once."""
        left, encoder = turn.last_step - peer.steps, self.peers.encoder(peer)
        sends_all = self.roles.is_built_in and self.roles.splits
        if sum(batch.skip + 1 for batch in batches) > left or (sends_all and len(batches) < left):
            raise ValueError(f"an epoch has {left} batches left")
        unpacked, step = [], peer.steps - 1
        for batch in batches:
            encoder.lanes.step = self.peers.batches(peer), (step := step + batch.skip + 1)
            unpacked.append(encoder.unpack_batch("up", batch, "activation"))
        for batch, values in zip(batches, unpacked, strict=True):
            self.pass_over(peer, turn, batch.skip)
            with self._running("server_step", [peer], [values], True) as end:
                if self.peers.party.method.server_step(end, encoder.as_message(values)):
                    raise ValueError(
                        "it replies to a client that does not wait. Yield the message."
                    )
            peer.payload = payload_of(batch)
            self._finish(peer, turn, values, end._take_columns())
        self.pass_over(peer, turn, turn.last_step - peer.steps)

    def ready(self, training: Iterable[Peer]) -> list[Peer]:
        """A joint step waits for every client that is training."""
        turns = sorted(((peer, peer.turn) for peer in training), key=lambda pair: pair[0].index)
        if any(p.live and t and not t.is_waiting and p.steps < t.last_step for p, t in turns):
            return []
        return [peer for peer, turn in turns if turn and turn.is_waiting]

    def step_jointly(self, turns: dict[Peer, Turn]) -> None:
        received = [turn.received for turn in turns.values()]

        def messages() -> dict[str, Message]:
            return {p.name: self.peers.encoder(p).as_message(t.received) for p, t in turns.items()}

        with self._running("joint_step", list(turns), received, True) as end:
            end.client = None
            step = self.peers.party.method.joint_step
            replies = self._updates(end, lambda: step(end, messages()))
            if not isinstance(replies, Mapping):
                raise ValueError("return a dict with a Message for each client, by its name.")
            packed = [self._packed(peer, replies.get(peer.name), is_last=True) for peer in turns]
        columns = end._take_columns()
        for (peer, turn), reply in zip(turns.items(), packed, strict=True):
            self._finish(peer, turn, turn.received, columns)
            self.send(peer, Order(reply))

    def _updates(self, end: ServerEnd, step: Callable[[], T]) -> T:
        """`local_updates` steps on the same messages. The first gives the reply and the log."""
        reply, columns = step(), dict(end._columns)
        for _ in range(self.roles.settings.local_updates - 1):
            step()
        end._columns = columns
        return reply

    def _begin(
        self, peers: list[Peer], epoch: int, received: list[Values]
    ) -> tuple[ServerEnd, AbstractContextManager[None]]:
        """A step's `server`, and its randomness, which is the same in each of its trips."""
        end = self.peers.end(epoch, self.aggregator.state.weights, peers[0])
        return end, self._draws(peers[0].index, peers[0].steps)

    def _draws(self, client: int, step: int) -> AbstractContextManager[None]:
        if self.roles.method.draws_randomness:
            return Draws(self.roles.settings.seed, client, "server", step)
        return self.roles.halves.randomness(client, "server", step)

    def _given(self, received: list[Values]) -> Any:
        """What the server's half may be given."""
        return received

    @contextmanager
    def _running(
        self, hook: str, peers: list[Peer], received: list[Values], is_last: bool
    ) -> Iterator[ServerEnd]:
        """Running statistics count a batch once, and a batch that fails not at all."""
        roles, turns = self.roles, [peer.turn for peer in peers if peer.turn]
        end, draws = self._begin(peers, min(turn.epoch for turn in turns), received)
        learner = end._learner
        watch = (
            self._watching(end, received)
            if roles.is_checked and roles.splits and not turns[0].is_checked
            else nullcontext()
        )
        checks = self.peers.checks
        # Where checks wait, a batch that fails ends the run.
        is_final = is_last and checks.may_wait
        put_back = (lambda: None) if is_final else learner.whole.buffers_as_they_are()
        named = checks.in_step(peers[0].name if len(peers) == 1 else None, peers[0].steps)
        unbilled = self.peers.work.paused() if roles.defines("flops") else nullcontext()
        try:
            with roles.naming(hook), named, draws, watch, unbilled:
                yield end
        except Exception:
            learner.clear()
            put_back()
            raise
        if not (is_last or end._stepped):
            put_back()
        turns[0].is_checked |= is_last
        self.peers.party.check_memory(hook)

    @contextmanager
    def _watching(self, end: ServerEnd, received: list[Values]) -> Iterator[None]:
        """A turn's first step must train the model that will be scored."""
        before, roles = end.weights(), self.roles

        def check_weights() -> None:
            if not end._has_learnt and not torch.equal(before, end.weights()):
                raise ValueError(f"it puts other weights into the server's layers. {PERSONAL}")

        end._crossing = Crossing(end.epoch == 1 and not self.log.state.windows, check_weights)
        end._crossing.allow(self._given(received))
        parts = True, "server" not in roles.held
        with end._crossing.watching(end.layers, roles.defines("from_cut"), *parts):
            yield
        end._crossing.check("from_cut(server, activation)")

    def _packed(self, peer: Peer, message: Any, is_last: bool) -> Batch:
        if message is None:
            raise ValueError(f"client {peer.name!r} waits for a reply, and there is none for it.")
        if peer.frozen and isinstance(message, Mapping):
            message = {name: value for name, value in message.items() if name != "gradient"}
        encoder = self.peers.encoder(peer)
        reply = encoder.pack_batch("down", message, "gradient" if is_last else "output")
        if self.log.keeps and is_last and (seen := reply.tensor) is not None:
            if isinstance(seen, bytes):  # as the client will see it
                seen = encoder.lanes["echo gradient"].decode(seen, encoder.lanes.shapes["gradient"])
            self.log.record(gradients=seen, gradient_steps=torch.tensor([peer.index, peer.steps]))
        return reply

    def _finish(self, peer: Peer, turn: Turn, values: Values, columns: dict[str, Number]) -> None:
        turn.trip, turn.received, turn.is_waiting = 0, {}, False
        seen = {"activations": values.get("activation"), "labels": values.get("labels")}
        if self.log.keeps:
            self.log.record(**seen, steps=torch.tensor([peer.index, peer.steps]))
        examples = self._examples(peer, [t for t in seen.values() if isinstance(t, Tensor)])
        if self.roles.defines("flops"):
            flops = self.roles.declared_flops(self.peers.placement(peer))[1]
            shares = len(self.peers) if self.roles.is_vertical else 1  # of the one step for all
            self.peers.work.add(examples * flops * self.roles.settings.local_updates / shares)
        self._count(peer, turn, examples, [columns], peer.payload)

    def _examples(self, peer: Peer, tensors: list[Tensor]) -> int:
        """A method may send less than its whole batch."""
        counts = [len(tensor) for tensor in tensors if tensor.ndim]
        return min([self.peers.batches(peer).size(peer.steps), *counts[-1:]])

    def pass_over(self, peer: Peer, turn: Turn, steps: int) -> None:
        """Steps that sent nothing."""
        if steps:
            examples = sum(
                map(self.peers.batches(peer).size, range(peer.steps, peer.steps + steps))
            )
            self._count(peer, turn, examples, [{}] * steps, 0)

    def _count(
        self, peer: Peer, turn: Turn, examples: int, steps: list[dict[str, Number]], size: int
    ) -> None:
        rows = [own | peer.reported.pop(step, {}) for step, own in enumerate(steps, peer.steps)]
        self.log.add_steps(peer, "train", self._epoch_of(turn), rows, size)
        peer.steps, peer.trained = peer.steps + len(steps), peer.trained + examples
        self.log.state.windows += examples

    def _epoch_of(self, turn: Turn) -> int:
        """An asynchronous turn may outlast many epochs, so a step counts where it is taken."""
        settings = self.roles.settings
        return (
            min(self.log.state.finished + 1, settings.epochs)
            if settings.buffer_size
            else turn.epoch
        )
