"""Clients that have no layers of their own. A `Stack` takes the steps of many at once.

Each still takes its own orders and gives its own answers, so the bytes and the clock are as ever.
Between turns it is the same `TrainingState` as any client, so another engine can resume it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fslkit.split.methods.ends import BAD_LOSS
from fslkit.split.methods.messages import Message
from fslkit.split.model.learner import Weights
from fslkit.split.model.nests import Nest, mapped, moved, on
from fslkit.split.stacking import rows
from fslkit.split.stacking.batches import Source, Stacked, stacked, turn_of
from fslkit.split.stacking.choice import Stacker
from fslkit.split.stacking.end import StackEnd
from fslkit.split.training import Training
from fslkit.split.wire.protocol import Answer, Batch, Order


class RoundEnd(NamedTuple):
    """All that the stacked methods' hooks around a round ask of their `client`."""

    global_weights: Tensor
    present: Tensor

    def weights(self) -> Tensor:
        return self.present


class StackedTraining(Training):
    """After an order it `is_due`, and has no answer until its stack has computed."""

    stack: "Stack"
    is_due = False
    batch: tuple[Nest, Tensor]  # of the step that waits for the server
    activation: Tensor
    gradient: Tensor | None = None

    def start_turn(self, order: Order) -> None:
        self.order, self.steps, self.is_due, state = order, order.step, True, self.state
        self.last_step = order.step + min(order.steps, self.batches.per_epoch)
        state.trained = (state.in_round and state.trained) or state.base
        if not state.in_round:
            state.in_round = True
            state.optimizer = [] if self.settings.reset_optimizer else state.optimizer
            if state.method is None:
                state.method = {}
                self._hook("start_client")
            if self.roles.defines("start_round"):
                values = self.encoder.unpack("download", order.broadcast)
                self._hook("start_round", self.encoder.as_message(values))

    def take_reply(self, reply: Batch) -> Iterator[Answer]:
        self.encoder.lanes.step = self.batches, self.steps
        self.gradient = self.encoder.unpack_batch("down", reply, "gradient")["gradient"]
        self.is_due = True
        return iter(())

    def go_on(self) -> Iterator[Answer]:
        if self.is_due or self.order is None:
            return
        if self.steps < self.last_step:
            self.encoder.lanes.step = self.batches, self.steps
            message = Message(activation=self.activation, labels=self.batch[1])
            with self.checks.in_step(self.member.name, self.steps):
                batch = self.encoder.pack_batch("up", message, "activation")
            yield Answer(batches=[batch])
            return
        answer, state, order, self.order = Answer(), self.state, self.order, None
        self.checks.settle()
        if order.upload:
            self._pack_upload(answer, self._hook("upload"), state.base.buffers)
            state.in_round, state.trained = False, None
        if order.upload or not self.roles.waits:
            yield answer

    def note_step(self, loss: float, flops: float) -> None:
        self.work.add(flops)
        self.state.logged[self.steps] = {"Loss": loss}
        if not math.isfinite(loss):
            with self.checks.in_step(self.member.name, self.steps):
                self.checks.require(loss, BAD_LOSS)
        self.steps += 1

    @property
    def is_in_a_step(self) -> bool:
        return self.order is not None

    def _hook(self, name: str, *arguments: Any) -> Any:
        method, state, device = type(self.roles.method)(), self.state, self.halves.device
        assert state.trained is not None
        vars(method).update(moved(state.method, device) if state.method else {})
        end = RoundEnd(on(device, state.base.vector), state.trained.vector)
        result = getattr(method, name)(end, *arguments)
        state.method = vars(method)
        return result


class Stack:
    """For one turn of these clients. Those with more steps to take must come first."""

    def __init__(self, stacker: Stacker, members: Sequence[StackedTraining], epoch: int) -> None:
        self.stacker, self.members, self.epoch = stacker, members, epoch
        self.method, self.device = type(stacker.roles.method)(), stacker.halves.device
        self.places = {member: place for place, member in enumerate(members)}
        states, settings = [member.state for member in members], stacker.roles.settings
        weights = self._rows([state.trained for state in states], stacker.sent)
        weights |= self._rows([state.own for state in states], stacker.kept)
        weights = {name: rows.laid_out(weights[name]) for name in stacker.learner.named}
        bases = [state.base for state in states]
        remembered = [state.method for state in states]
        self.state = {
            "weights": weights,
            "moments": rows.stacked_moments([s.optimizer for s in states], weights, settings),
            "anchors": self._rows(bases, stacker.sent) if settings.proximal_mu else {},
            "method": mapped(lambda *each: torch.stack(moved(each, self.device)), *remembered),
        }
        self.begun: tuple[Sequence[StackedTraining], Any, Any] | None = None

    def _rows(self, weights: Sequence[Any], shapes: dict[str, torch.Size]) -> rows.Named:
        if not shapes:
            return {}
        vectors = [on(self.device, own.vector) for own in weights]
        if all(vector is vectors[0] for vector in vectors):  # as at the start of most rounds
            return rows.taken_apart(vectors[0].expand(len(vectors), -1), shapes)
        return rows.taken_apart(torch.stack(vectors), shapes)

    def _call(self, chosen: slice | Tensor, batch: Stacked) -> tuple[StackEnd, Any, Any]:
        """The method's own `client_step` on these rows, which are views if they are a slice."""
        part = mapped(lambda tensor: tensor[chosen], self.state)
        leaves = {
            name: weight.detach().requires_grad_() for name, weight in part["weights"].items()
        }
        end = StackEnd(
            self.stacker, leaves, batch.sizes, part["moments"], part["anchors"], self.epoch
        )
        vars(self.method).update(part["method"])
        return end, part, self.method.client_step(end, batch.inputs, batch.labels)  # type: ignore[arg-type]

    # Clients that never wait.

    def train_alone(self) -> None:
        members, halves = self.members, self.stacker.halves
        sources = [Source(m.dataset, m.batches, range(m.steps, m.last_step)) for m in members]
        losses, sizes = [], []
        for batch in turn_of(sources, halves):
            losses.append(self._call(slice(len(batch.sizes)), batch)[0].losses.detach())
            sizes.append(batch.sizes)
        read = iter(torch.cat(losses).tolist() if losses else ())
        flops = {size: sum(self.stacker.flops(size)) for size in set().union(*sizes)}
        for step in sizes:
            for member, size, loss in zip(members, step, read, strict=False):
                member.note_step(loss, flops[size])
        self._hand_back(members)

    # Clients that wait for the server. Those whose replies have come go on together.

    def advance(self, members: Sequence[StackedTraining]) -> None:
        if answered := [member for member in members if member.gradient is not None]:
            self._finish_step(answered)
        self._hand_back([member for member in members if member.steps == member.last_step])
        if busy := [member for member in members if member.steps < member.last_step]:
            for member in busy:
                member.batch = member.halves.fetch(
                    member.dataset, member.batches.indices(member.steps)
                )
            activations = self._begin_step(busy)["activation"].detach()
            for member, own in zip(busy, activations, strict=True):
                member.activation = own[: len(member.batch[1])]
                member.work.add(self.stacker.flops(len(member.activation))[0])
                member.stack, member.is_due = self, False
            if busy[0].member.is_crowded:  # so many stacks wait that none keeps its graph
                self.begun = None

    def _chosen(self, members: Sequence[StackedTraining]) -> slice | Tensor:
        places = [self.places[member] for member in members]
        is_run = places == list(range(places[0], places[-1] + 1))
        return slice(places[0], places[-1] + 1) if is_run else torch.tensor(places)

    def _begin_step(self, members: Sequence[StackedTraining]) -> Message:
        batch = stacked([member.batch for member in members], self.device)
        _, part, exchange = self._call(self._chosen(members), batch)
        self.begun = members, part, exchange
        return next(exchange)

    def _finish_step(self, members: Sequence[StackedTraining]) -> None:
        """Unless these very clients began the last step, their forward pass runs again."""
        if not self.begun or self.begun[0] != members:
            self._begin_step(members)
        assert self.begun is not None
        (_, part, exchange), self.begun = self.begun, None
        gradients = [on(self.device, member.gradient) for member in members]  # type: ignore[arg-type]
        with suppress(StopIteration):
            exchange.send(Message(gradient=pad_sequence(gradients, batch_first=True)))
        if isinstance(chosen := self._chosen(members), Tensor):
            mapped(lambda whole, own: whole.index_put_([chosen], own), self.state, part)
        for member in members:
            member.work.add(self.stacker.flops(len(member.activation))[1])
            member.steps, member.gradient = member.steps + 1, None

    def _hand_back(self, members: Sequence[StackedTraining]) -> None:
        """At the end of their turn. What outlasts a round is a copy, so that the stack can go."""
        if not members:
            return
        part = mapped(lambda tensor: tensor[self._chosen(members)], self.state)
        sent, kept = (
            rows.joined(part["weights"], own) for own in (self.stacker.sent, self.stacker.kept)
        )
        for row, (member, vector) in enumerate(zip(members, sent, strict=True)):
            state = member.state
            state.trained = Weights(vector, state.base.buffers)
            if self.stacker.kept:
                state.own = Weights(kept[row].clone(), state.own.buffers)
            is_spent = member.settings.reset_optimizer and member.order and member.order.upload
            state.optimizer = [] if is_spent else rows.optimizer_state(part["moments"], row)
            state.method = {name: each[row].clone() for name, each in part["method"].items()}
            member.is_due = False
            vars(member).pop("stack", None)
            vars(member).pop("batch", None)
            vars(member).pop("activation", None)
