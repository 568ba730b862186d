"""Runs in which each example crosses once: the server keeps the messages, and reads them again.

Both ends know each step's examples from the seed, and so which of them are new. A message is kept
as it came, and must therefore be readable alone: its codec starts afresh.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fslkit.split.client import Client
from fslkit.split.log import payload_of
from fslkit.split.model.examples import join_batches
from fslkit.split.model.nests import Nest, mapped, moved, tensors_in
from fslkit.split.party import Snapshot
from fslkit.split.peers import Kept, Peer, Peers, Scoring, Turn
from fslkit.split.privacy.gradients import Singles, singles
from fslkit.split.roles import Roles
from fslkit.split.steps import Steps
from fslkit.split.training import Step, Training
from fslkit.split.validation import Evaluation, Validation
from fslkit.split.wire.encoding import Values
from fslkit.split.wire.lanes import is_per_example
from fslkit.split.wire.protocol import VALIDATE, Answer, Batch, Order, size_of


def check_sending_once(roles: Roles) -> None:
    settings, halves, method = roles.settings, roles.halves, f"method {roles.name}"
    refusals = {
        f"Method {roles.name} has sends_once, so its client_step must use client.send, and its "
        "server must hold the rest of the model.": roles.waits or roles.client_scores,
        f"Setting dp_epsilon cannot account for {method}. Choose splitfed.": settings.dp_epsilon,
        f"Setting cut: under {method} all clients need one cut.": roles.others,
        f"Under {method} a client has nothing to time. Leave scheduler off.": (
            settings.scheduler != "off"
        ),
        f"Under {method} an example crosses once, so per_example has nothing to compare it with. "
        "Choose another codec.": is_per_example(settings.codec),
    }
    for sentence in filter(refusals.get, refusals):
        raise ValueError(sentence)
    _singles(roles, halves.activation, len(halves.example[1]))


def _singles(roles: Roles, activation: Nest, count: int) -> list[Nest]:
    """Each example's part of an activation, as a batch of one."""
    apart = roles.halves.task._apart(activation)
    if isinstance(apart, Singles) and len(apart) == count:
        return list(apart)
    if any(tensor.shape[:1] != (count,) for tensor in tensors_in(activation)):
        raise ValueError(
            f"Method {roles.name} keeps each example's activation, so every tensor at the cut "
            "needs a row for each example."
        )
    return singles(apart)


class OnceTraining(Training):
    def _is_needless(self, step: int) -> bool:
        return self.state.sent.issuperset(self.batches.indices(step).tolist())

    def _examples(self, step: int) -> np.ndarray:
        new = sorted(set(self.batches.indices(step).tolist()) - self.state.sent)
        self.state.sent.update(new)
        return np.array(new, int)

    def _pack(self, step: Step, message: Any) -> Batch:
        self.encoder.lanes.start_at("activation", step.end.steps)
        return super()._pack(step, message)


class OnceClient(Client):
    def _evaluate(self, order: Order) -> Iterator[tuple[Answer, bool]]:
        state = self.training.state
        if order.command == VALIDATE and state.has_sent_validation:
            yield Answer(), True
        state.has_sent_validation |= order.command == VALIDATE and bool(self.data.validation)
        yield from super()._evaluate(order)

    def _send_part(
        self, order: Order, model: Snapshot, phase: str, part: np.ndarray
    ) -> tuple[Answer, Any]:
        self.encoder.lanes.start_at("evaluation", 0)
        return super()._send_part(order, model, phase, part)


def _make_room(peers: Peers, kept: Kept, batches: list[Batch]) -> None:
    size, limit = sum(map(size_of, batches)), peers.settings.max_kept_mb
    if sum(peer.kept.size for peer in peers) + size > limit * 10**6:
        raise ValueError(
            f"the server would keep over {limit:,} MB of activations. Raise max_kept_mb and "
            'resume, or start again with preset="lean".'
        )
    kept.size += size


class OnceSteps(Steps):
    def _take_epoch(self, peer: Peer, turn: Turn, batches: list[Batch]) -> None:
        steps = range(peer.steps, turn.last_step)
        drawn = {step: self.peers.batches(peer).indices(step).tolist() for step in steps}
        self._keep(peer, drawn, batches)
        for step, examples in drawn.items():
            values = self._assembled(peer, examples)
            with self._running("server_step", [peer], [values], True) as end:
                message = self.peers.encoder(peer).as_message(values)
                self.peers.party.method.server_step(end, message)
            peer.payload = payload_of(peer.kept.messages.get(step, Batch()))
            seen = values["parts"][0] if len(values["parts"]) == 1 else values
            self._finish(peer, turn, seen, end._take_columns())

    def _keep(self, peer: Peer, drawn: dict[int, list[int]], batches: list[Batch]) -> None:
        """Only once all of the messages have been found sound."""
        kept, places, counts = peer.kept, dict[int, tuple[int, int]](), {}
        for step, examples in drawn.items():
            if new := sorted({n for n in examples if n not in kept.places and n not in places}):
                places |= {example: (step, row) for row, example in enumerate(new)}
                counts[step] = len(new)
        if len(batches) != len(counts):
            raise ValueError(f"it sent {len(batches)} batches, and {len(counts)} have new examples")
        messages = dict(zip(counts, batches, strict=True))
        for step, batch in messages.items():
            if len(self._read(peer, step, batch)) != counts[step]:
                raise ValueError(f"its batch does not have the step's {counts[step]} new examples")
        _make_room(self.peers, kept, batches)
        kept.messages |= messages
        kept.places |= places

    def _read(self, peer: Peer, step: int, batch: Batch) -> list[Values]:
        """A message, example by example."""
        encoder = self.peers.encoder(peer)
        encoder.lanes.start_at("activation", step)
        values = encoder.unpack_batch("up", batch, "activation")
        if values.keys() != {"activation", "labels"} or not torch.is_tensor(values["labels"]):
            raise ValueError("its message needs an activation and labels, and nothing else")
        labels = values["labels"].split(1)
        values = moved(values, self.roles.halves.device)  # those from a checkpoint are on the host
        pairs = zip(_singles(self.roles, values["activation"], len(labels)), labels, strict=True)
        return [{"activation": activation, "labels": label} for activation, label in pairs]

    def _assembled(self, peer: Peer, examples: list[int]) -> Values:
        """A step's batch, in as few parts as the examples' shapes allow."""
        places = [peer.kept.places[example] for example in examples]
        found: dict[tuple[int, int], Values] = {}
        for step in {step for step, _ in places}:
            read = self._read(peer, step, peer.kept.messages[step])
            # Copies, so that only one message at a time is in memory decoded.
            found |= {at: mapped(torch.clone, read[at[1]]) for at in places if at[0] == step}
        alike: dict[Any, list[Values]] = {}
        for single in map(found.__getitem__, places):
            shapes = tuple(tensor.shape[1:] for tensor in tensors_in(single["activation"]))
            alike.setdefault(shapes, []).append(single)
        parts = [mapped(lambda *rows: join_batches(rows), *same) for same in alike.values()]
        return {"parts": parts, "labels": join_batches([part["labels"] for part in parts])}


class OnceValidation(Validation):
    """After its first validation, a client answers with nothing."""

    def _is_better_there(self, peer: Peer, evaluation: Evaluation) -> bool:
        return False

    def take(self, peer: Peer, scoring: Scoring, answer: Answer) -> None:
        is_again = scoring.phase == "validation" and not (answer.batches or scoring.tally.count)
        if scoring.phase == "validation" and answer.batches:
            _make_room(self.peers, peer.kept, answer.batches)
            peer.kept.validation.append(answer.batches)
        if is_again and peer.kept.validation:
            answer = replace(answer, batches=[b for part in peer.kept.validation for b in part])
        super().take(peer, scoring, answer)

    def _judge(self, peer: Peer, scoring: Scoring, batches: list[Batch], *model: Any) -> Batch:
        is_kept = scoring.phase == "validation" and not scoring.tally.count
        for part in peer.kept.validation if is_kept else [batches]:
            self.peers.encoder(peer).lanes.start_at("evaluation", 0)
            reply = super()._judge(peer, scoring, part, *model)
        return reply
