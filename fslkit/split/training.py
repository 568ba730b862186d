"""A client's turn: it draws an epoch's batches, and runs the method's `client_step` on each."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslkit.split.methods.crossing import PERSONAL, Crossing
from fslkit.split.methods.ends import ClientEnd
from fslkit.split.model.cost import Work
from fslkit.split.model.examples import size
from fslkit.split.model.learner import Flattener, Learner, Weights, stashing
from fslkit.split.model.nests import Nest, moved, tensors_in
from fslkit.split.model.randomness import Batches
from fslkit.split.party import Party, Snapshot
from fslkit.split.roles import Roles
from fslkit.split.wire.encoding import Encoder, Values
from fslkit.split.wire.lanes import Sent
from fslkit.split.wire.protocol import Answer, Batch, Column, Order

DRAWN_AHEAD = 32  # steps


@dataclass(frozen=True)
class Member:
    """Who a client is."""

    index: int
    name: str
    clients: int = 1  # in its federation
    is_joined: bool = False  # its server is someone else's
    hides_labels: bool = False  # it reports nothing that shows a target
    is_crowded: bool = False  # so many wait for gradients in its process that none keeps a graph
    ledger: Any = None  # of a joined client, under dp_epsilon


@dataclass
class TrainingState:
    """All that a client has between two turns. Its layers can be built again from this."""

    base: Weights  # the last weights that came from the server
    own: Weights  # its personal layers
    trained: Weights | None = None  # what it has made of `base`
    in_round: bool = False  # its next turn goes on from `trained`
    optimizer: list[dict[str, Any]] = field(default_factory=list)
    gradients: list[Tensor | None] = field(default_factory=list)  # not yet applied
    method: dict[str, Any] | None = None
    logged: dict[int, dict[str, Any]] = field(default_factory=dict)  # by step; not yet reported
    private_steps: int = 0  # those that count against dp_epsilon
    # Where each example crosses once: those of training that have, and those of validation.
    sent: set[int] = field(default_factory=set)
    has_sent_validation: bool = False


@dataclass
class Step:
    """A call of `client_step` that is under way."""

    end: ClientEnd
    draws: AbstractContextManager[None]
    generator: Any = None
    trips: int = 0  # replies that it has had
    # With several steps in flight, each would disturb these of the others.
    sent: Sent = field(default_factory=dict)
    gradients: list[Tensor | None] = field(default_factory=list)  # found before its `yield`


class ThriftyEnd(ClientEnd):
    """In a crowd. A graph takes megabytes, so it runs its forward pass again for the gradient."""

    def half(self, inputs: Nest) -> Nest:
        self._again = inputs, copy.copy(self._forward_draws), self._learner.buffers_as_they_are()
        with torch.no_grad():
            return super().half(inputs)

    def backward(self, values: Nest, gradient: Nest) -> None:
        if gradient is not None:
            inputs, self._forward_draws, put_buffers_back = self._again
            put_buffers_back()
            billed, values = self._work.flops, super().half(inputs)
            self._work.flops = billed  # a real device would have kept its graph
        super().backward(values, gradient)


class Training:
    def __init__(
        self, roles: Roles, member: Member, dataset: Any, encoder: Encoder, work: Work
    ) -> None:
        self.roles, self.settings, self.member = roles, roles.settings, member
        self.dataset, self.encoder, self.work = dataset, encoder, work
        self.checks = encoder.lanes.checks
        self.placement, self.halves = roles.placement(member.name), encoder.halves
        self.batches = Batches(self.settings, roles.drawer(member.index), size(dataset))
        self.order: Order | None = None  # of the turn in progress
        self.steps = self.last_step = 0  # those finished; and how many will be, after this turn
        self.given: Weights | None = None  # as its layers took `base`, for `_check_start`
        self.drawn: dict[int, np.ndarray] = {}  # the examples of its next steps
        self.in_flight: deque[Step] = deque()
        self.on_progress: Callable[[], None] = lambda: None  # after a batch that sends nothing
        self.start_afresh()

    def start_afresh(self) -> None:
        self.first = self.placement.sent_format.initial
        self.state = TrainingState(self.first, self.placement.first_kept)
        self.party: Party | None = None

    @property
    def is_in_a_step(self) -> bool:
        return bool(self.in_flight)

    def take_weights(self, weights: Weights) -> None:
        self.state.base, self.state.in_round = weights, False

    def start_turn(self, order: Order) -> None:
        self.order, self.steps = order, order.step
        self.last_step = order.step + min(order.steps, self.batches.per_epoch)
        is_new = self.party is None and self.state.method is None and self.state.base is self.first
        state, party = self.state, self._awake()
        if not (state.in_round or is_new) and self.roles.method.averages:
            self.learner.start_round(state.base, self.placement.sent)
        self.given = self.learner.averaged.read() if state.trained and not state.in_round else None
        if not state.in_round and self.roles.defines("start_round"):
            message = self.encoder.as_message(self.encoder.unpack("download", order.broadcast))
            party.run("start_round", self._end(ClientEnd), message, keys=(self.steps,))
        state.in_round = True

    def go_on(self) -> Iterator[Answer]:
        """Begin as many steps as may be in flight. After the turn's last, upload if that is due."""
        if self.order is None:
            return
        answer = Answer(batches=[] if self.roles.waits else self._train_alone())
        while len(self.in_flight) < min(self.roles.in_flight, self.last_step - self.steps):
            yield Answer(batches=[self._launch()])
        if self.steps == self.last_step:
            is_awaited = self.order.upload or not self.roles.waits
            self._end_turn(answer)
            if is_awaited:
                yield answer

    def _launch(self) -> Batch:
        """Run a new step to its `yield`, and set aside what other steps will change meanwhile."""
        step, learner = self._call(), self.learner
        self.in_flight.append(step)
        if self.roles.in_flight == 1:
            return self._advance(step, None)[0]
        others = learner.gradients()
        learner.clear()
        with stashing(learner.layers):
            [batch] = self._advance(step, None)
        step.sent, step.gradients = self.encoder.lanes.last_sent(), learner.gradients()
        learner.clear()
        learner.add_gradients(others)
        return batch

    def take_reply(self, reply: Batch) -> Iterator[Answer]:
        """Go on from the oldest step's `yield`, to its next one or to its end."""
        if not self.in_flight:
            raise ValueError("The server sent a reply for which no step waits.")
        step = self.in_flight[0]
        step.trips += 1
        usual = "gradient" if step.trips == self.roles.method.trips else "output"
        self.encoder.lanes.step = self.batches, step.end.steps
        answering = self.encoder.lanes.answering(step.sent) if step.sent else nullcontext()
        with answering, self.checks.in_step(self.member.name, step.end.steps):
            values = self.encoder.unpack_batch("down", reply, usual)
        if not self.placement.learns_before_the_cut:  # it is sent none
            values.setdefault("gradient", None)
        self.learner.add_gradients(step.gradients)
        if batches := self._advance(step, values):
            yield Answer(batches=batches)
            return
        for _ in range(self.settings.local_updates - 1):
            self._repeat(step.end.steps, values)
        self._finish(self.in_flight.popleft())

    def _repeat(self, number: int, reply: Values) -> None:
        """A local update: the same step with the same reply. What it yields goes nowhere."""
        step, batch = self._prepare(number)
        step.end._crossing = None
        with self._running(step), suppress(StopIteration):
            exchange: Any = self._awake().method.client_step(step.end, *batch)
            next(exchange)
            exchange.send(self.encoder.as_message(reply))

    def _advance(self, step: Step, reply: Values | None) -> list[Batch]:
        """What the step yields next, or nothing if it has ended."""
        trips = self.roles.method.trips
        message = None if reply is None else self.encoder.as_message(reply)
        with self._running(step):
            try:
                sent = step.generator.send(message)
            except StopIteration:
                if step.trips == trips:
                    return []
                raise ValueError(
                    f"it ends after {step.trips} of its {trips} trips. Every step must yield "
                    "`trips` times."
                ) from None
            if not torch.is_grad_enabled() or torch.is_autocast_enabled(self.halves.device.type):
                step.generator.close()  # other clients compute on this thread meanwhile
                raise ValueError("it yields inside no_grad or autocast. End that block first.")
            if step.trips == trips:
                raise ValueError(
                    f"it yields more often than trips = {trips}, and would wait for a reply that "
                    "never comes. Raise the class's trips."
                )
            return [self._pack(step, sent)]

    def _train_alone(self) -> list[Batch]:
        """Steps that never wait. What they send travels together."""
        batches: list[Batch] = []
        unsent = self.steps  # the first step since the last one that sent a message

        def send(message: Any) -> None:
            nonlocal unsent
            if unsent > self.steps:
                raise ValueError("it sends twice in one step. Put both into one message.")
            batches.append(self._pack(step, message))
            batches[-1].skip, unsent = self.steps - unsent, self.steps + 1

        while self.steps < self.last_step:
            if self._is_needless(self.steps):
                self.steps += 1
                continue
            step, batch = self._prepare(self.steps)
            step.end._send = send
            with self._running(step):
                if self._awake().method.client_step(step.end, *batch) is not None:
                    raise ValueError("it returns something. Use yield, yield from, or client.send.")
            self._finish(step)
            self.on_progress()
        return batches

    def _call(self) -> Step:
        step, batch = self._prepare(self.steps + len(self.in_flight))
        with self.roles.naming("client_step"):
            step.generator = self._awake().method.client_step(step.end, *batch)
        return step

    def _examples(self, step: int) -> np.ndarray:
        """Several steps' are drawn together, which is quicker than between passes of a model."""
        if step not in self.drawn:
            ahead = range(step, max(min(step + DRAWN_AHEAD, self.last_step), step + 1))
            self.drawn = {number: self.batches.indices(number) for number in ahead}
        return self.drawn.pop(step)

    def _is_needless(self, step: int) -> bool:
        return False

    def _prepare(self, number: int) -> tuple[Step, Any]:
        """A step and its batch."""
        index = self.member.index
        end = self._end(ThriftyEnd if self.member.is_crowded else ClientEnd)
        end.steps = number
        end._forward_draws = self.halves.randomness(index, "forward", number)
        end._loss_draws = self.halves.randomness(index, "loss", number)
        if self.roles.is_checked and self.order and number == self.order.step:
            end._crossing = Crossing(end.epoch == 1, self._check_start)
        with end._forward_draws:
            batch = self.halves.fetch(self.dataset, self._examples(number))
        if self.roles.defines("flops"):
            self.work.add(len(batch[1]) * self.roles.declared_flops(self.placement)[0])
        draws = self._awake().draws("client_step", number)
        inputs, labels = moved(batch, self.halves.device)
        self.encoder.note_labels(labels, batch[1])
        return Step(end, draws), (inputs, labels)

    @contextmanager
    def _running(self, step: Step) -> Iterator[None]:
        roles, crossing = self.roles, step.end._crossing
        parts = not roles.splits, "server" in roles.held
        watch = crossing and crossing.watching(step.end.layers, roles.crosses, *parts)
        unbilled = self.work.paused() if roles.defines("flops") else nullcontext()
        named = self.checks.in_step(self.member.name, step.end.steps)
        with roles.naming("client_step"), named, step.draws, watch or nullcontext(), unbilled:
            yield
        if columns := step.end._take_columns():
            self.state.logged.setdefault(step.end.steps, {}).update(columns)

    def _pack(self, step: Step, message: Any) -> Batch:
        if step.end._crossing and self.roles.splits:
            step.end._crossing.send(message)
        usual = "output_gradient" if step.trips else "activation"
        self.encoder.lanes.step = self.batches, step.end.steps
        return self.encoder.pack_batch("up", message, usual)

    def _finish(self, step: Step) -> None:
        with self.roles.naming("client_step"):
            if step.end._crossing:
                step.end._crossing.check("to_cut(client, activation)")
        self.steps += 1
        self._awake().check_memory("client_step")

    def _check_start(self) -> None:
        """A round that begins from some of a client's own last weights trains a personal model."""
        if not (self.given and self.state.trained):
            return
        now, given, own = (
            torch.cat([vector.cpu(), buffers])
            for vector, buffers in (self.learner.averaged.read(), self.given, self.state.trained)
        )
        changed = now != given
        if (now - own)[changed].norm() < (now - given)[changed].norm():
            raise ValueError(
                f"it keeps some of the client's own weights through an averaging. {PERSONAL}"
            )

    def _end_turn(self, answer: Answer) -> None:
        assert self.order is not None
        state = self.state
        self.checks.settle()
        state.own = Flattener(self.learner.layers, self.placement.kept).read()
        if self.order.upload:
            message = self._awake().run("upload", self._end(ClientEnd), keys=(self.steps,))
            self._pack_upload(answer, message, self.learner.averaged.read_buffers())
            state.in_round = False
            # For `_check_start`. To put weights back, a method must remember them or be sent them.
            may_keep = self.roles.is_checked and (
                self.roles.defines("broadcast") or tensors_in(self._awake().state())
            )
            state.trained = self.learner.averaged.read() if may_keep else None
        is_sampled = (self.settings.clients_per_round or self.member.clients) < self.member.clients
        if is_sampled and not (state.in_round and self.roles.averages):
            self._rest()  # it may be long until its next round
        self.order = self.given = None

    def _pack_upload(self, answer: Answer, message: Any, buffers: Tensor) -> None:
        state, encoder, form = self.state, self.encoder, self.placement.sent_format
        vector = message.get("weights") if isinstance(message, Mapping) else None
        with self.roles.naming("upload"):
            answer.update = form.buffers_alone(buffers)
            if isinstance(vector, Tensor) and vector.is_floating_point():
                if vector.shape != state.base.vector.shape:
                    raise ValueError('its "weights" must be as long as client.weights().')
                own = not self.roles.is_built_in  # which might keep the vector, and change it
                weights = Weights(
                    vector.detach().to(self.halves.device, torch.float32, copy=own), buffers
                )
                answer.update = form.pack(encoder.lanes, "upload", weights, state.base)
                message = {name: value for name, value in message.items() if name != "weights"}
            answer.upload = encoder.pack("upload", message)

    def stamped(self, answer: Answer) -> Answer:
        """An answer that is about to leave takes along what the steps have logged."""
        columns: dict[str, Column] = {}
        for step, row in self.state.logged.items():
            for name, value in row.items():
                column = columns.get(name) or columns.setdefault(name, Column(name))
                column.steps.append(step)
                column.values.append(value if isinstance(value, Tensor) else float(value))
        answer.logged, self.state.logged = list(columns.values()), {}
        return answer

    def _end(self, kind: type[ClientEnd]) -> Any:
        epoch = self.order.epoch if self.order else 1
        own = self.member.name, self.batches.examples, self.state.base
        end = kind(self.halves, self._awake().method, self.learner, epoch, *own)
        end.steps, end._is_whole = self.steps, not self.roles.splits
        end._hides_labels, end._work, end._checks = self.member.hides_labels, self.work, self.checks
        return end

    # A client outside a round is only its state.

    def _awake(self) -> Party:
        if self.party is None:
            state, placement = self.state, self.placement
            self.party = party = Party(self.roles, placement.held, self.work, self.member.index)
            self.learner = Learner(party.layers, self.settings, averaged=placement.sent)
            is_again = state.method is not None
            with self.work.paused() if is_again else nullcontext():
                party.run("start_client", self._end(ClientEnd))
            if is_again or state.own is not placement.first_kept:
                Flattener(party.layers, placement.kept).write(state.own)
            if not is_again:  # start_client may have drawn its personal layers anew
                state.own = Flattener(party.layers, placement.kept).read()
            else:
                party.memory.restore(state.method or {})
                if state.in_round and state.trained:
                    self.learner.averaged.write(state.trained)
                self.learner.load_optimizer_state(state.optimizer)
                self.learner.add_gradients(state.gradients)
        return self.party

    def _rest(self) -> None:
        self.state, self.party = self.saved(), None
        del self.learner

    def snapshot(self) -> Snapshot:
        is_needed = self.roles.crosses and self.roles.clients_differ
        if is_needed and not self.party and self.state.method is None:
            with self.work.paused():
                self._awake()  # since start_client may draw what the hooks need
            self._rest()
        state = self.party.state() if is_needed and self.party else self.state.method
        return Snapshot(self.state.base, self.state.own, state if is_needed and state else {})

    def saved(self) -> TrainingState:
        if self.party is None:
            return self.state
        state, learner = self.state, self.learner
        is_spent = self.settings.reset_optimizer and not state.in_round
        return replace(
            state,
            trained=learner.averaged.read() if state.in_round else state.trained,
            optimizer=[] if is_spent else learner.optimizer_state(),
            gradients=learner.gradients(),
            method=self.party.state(),
        )
