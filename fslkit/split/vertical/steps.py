"""The server's part of a vertical step: it waits for all parties' activations of the same rows."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fslkit.split.methods.ends import ServerEnd
from fslkit.split.model.examples import size
from fslkit.split.model.halves import Halves
from fslkit.split.model.nests import as_float32, moved
from fslkit.split.peers import Peer, Turn
from fslkit.split.steps import Steps
from fslkit.split.vertical.roles import HOLDER, VerticalRoles
from fslkit.split.wire.encoding import Values
from fslkit.split.wire.protocol import Answer, Order

IS_NEW = b"new"  # a joined party's hello: it has stored nothing of this run


def check_activation(halves: Halves, activation: Any, rows: int | None = None) -> None:
    """A message that passes cannot spoil the step for the other parties."""
    usual = tuple(halves.activation.shape[1:])
    is_float = isinstance(activation, Tensor) and activation.dtype == torch.float32
    if not (is_float and activation.shape[1:] == usual and rows in (None, len(activation))):
        raise ValueError(f'it must send an "activation" of {usual} floats for each of the rows')


class VerticalEnd(ServerEnd):
    _roles: VerticalRoles
    _inputs: Any  # of the holder's own half
    _received: dict[str, Tensor]

    def combine(self, activations: Mapping[str, Tensor]) -> Tensor:
        every, parties = dict(activations), self._roles.parties
        if parties.holder is not None:
            with self._autocast():
                own = self._halves.run_client(self.layers[HOLDER], self._inputs)
            every[parties.holder] = as_float32(own)
        combined = parties.combine(every, is_training=True)
        if self._crossing and self._are_unchanged(activations):
            self._crossing.allow(combined)
        return combined

    def _are_unchanged(self, activations: Mapping[str, Tensor]) -> bool:
        return activations.keys() == self._received.keys() and all(
            torch.equal(own.cpu(), self._received[name].cpu()) for name, own in activations.items()
        )


class VerticalSteps(Steps):
    roles: VerticalRoles
    labels: Tensor  # of the present step

    def take_account(self, peer: Peer, answer: Answer) -> None:
        if answer.hello is None:
            return
        if peer.examples != {phase: size(own) for phase, own in vars(self.roles.labelled).items()}:
            raise ValueError("it has not the rows that were matched")
        if peer.steps > peer.per_epoch and answer.hello.weights_hash == IS_NEW:
            raise ValueError("it has lost the half that it trained. Join from the same machine")
        answer.hello.weights_hash = b""

    def take(self, peer: Peer, turn: Turn, answer: Answer) -> bool:
        has_ended = super().take(peer, turn, answer)
        rows = self.peers.batches(peer).size(peer.steps)
        check_activation(self.peers.placement(peer).halves, turn.received.get("activation"), rows)
        return has_ended

    def ready(self, training: Iterable[Peer]) -> list[Peer]:
        """All parties at the present step; or one alone that was away, and is behind."""
        step = max((peer.steps for peer in self.peers), default=0)
        waiting = [peer for peer in training if peer.turn and peer.turn.is_waiting]
        if behind := [peer for peer in waiting if peer.steps < step]:
            return behind[:1]
        needed = [peer for peer in self.peers if peer.live or self.roles.needs_everyone]
        is_whole = all(peer in waiting for peer in needed)
        return sorted(waiting, key=lambda peer: peer.index) if is_whole else []

    def step_jointly(self, turns: dict[Peer, Turn]) -> None:
        peer, turn = next(iter(turns.items()))
        if peer.steps < max(other.steps for other in self.peers):  # its step is long past
            turn.received, turn.is_waiting = {}, False
            self.send(peer, Order(self._packed(peer, {"gradient": None}, is_last=True)))
            peer.steps += 1
            return
        windows, rows = self.log.state.windows, self.peers.batches(peer).size(peer.steps)
        super().step_jointly(turns)
        self.log.state.windows = windows + rows  # once, however many parties had them

    def _begin(
        self, peers: list[Peer], epoch: int, received: list[Values]
    ) -> tuple[ServerEnd, AbstractContextManager[None]]:
        roles, step = self.roles, peers[0].steps
        end = self.peers.end(epoch, self.aggregator.state.weights, kind=VerticalEnd)
        batch = roles.halves.fetch(roles.labelled.train, self.peers.batches(peers[0]).indices(step))
        end._roles, (end._inputs, end.labels) = roles, moved(batch, end.device)
        end._received = {p.name: own["activation"] for p, own in zip(peers, received, strict=True)}
        self.labels = batch[1]
        return end, self._draws(0, step)

    def _finish(self, peer: Peer, turn: Turn, values: Values, columns: dict[str, Any]) -> None:
        super()._finish(peer, turn, values | {"labels": self.labels}, columns)  # for `record`

    def _given(self, received: list[Values]) -> Any:
        return ()  # only what `combine` makes of it
