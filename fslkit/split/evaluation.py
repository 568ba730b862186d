"""The path through the model outside training: the same `client.half`, cut and server's half.

Validation, the test and `predict` all take it. It runs on copies of the layers, one for each
thread, so scoring a client costs no model of its own and can change nothing that trains.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fslkit.split.methods.ends import ClientEnd, End, ServerEnd
from fslkit.split.model.cost import Work
from fslkit.split.model.learner import NO_WEIGHTS, Flattener, Learner
from fslkit.split.model.nests import Nest, mapped
from fslkit.split.model.randomness import Draws
from fslkit.split.model.scoring import Tally
from fslkit.split.party import Party, Snapshot
from fslkit.split.placement import Placement
from fslkit.split.roles import Roles
from fslkit.split.wire.encoding import is_coded
from fslkit.split.wire.lanes import Lanes


class Scorer(Party):
    """One end's layers in eval mode, into which any snapshot is loaded."""

    def __init__(
        self, roles: Roles, view: nn.ModuleDict, shared: list[str], own: list[str]
    ) -> None:
        super().__init__(roles, view, Work(), "scorer")
        self.learner = Learner(self.layers.eval(), roles.settings)
        self.parts = Flattener(self.layers, shared), Flattener(self.layers, own)
        self.has_started, self.vector = False, NO_WEIGHTS.vector

    def load(self, snapshot: Snapshot, end: End, start: str) -> None:
        end.training = False
        if self.roles.crosses and not self.has_started:  # which may make modules for its hooks
            self.run(start, end)
            self.has_started = True
            nn.ModuleList(self.own_modules()).eval()
        self.memory.restore(snapshot.method)
        # Many clients are scored with the same vector. Without averaging, `own` overwrites it all.
        if snapshot.shared.vector is not self.vector:
            self.parts[0].write_vector(snapshot.shared.vector)
            self.vector = snapshot.shared.vector
        self.parts[0].write_buffers(snapshot.shared.buffers)
        self.parts[1].write(snapshot.own)


def _scorer(roles: Roles, view: nn.ModuleDict, shared: list[str], own: list[str]) -> Scorer:
    made = vars(roles.scorers).setdefault("by_view", {})
    if view not in made:
        made[view] = Scorer(roles, view, shared, own)
    return made[view]


class Path:
    """One client's model, with whichever of its two ends are at hand."""

    def __init__(self, roles: Roles, placement: Placement, name: str, epoch: int) -> None:
        self.roles, self.placement, self.halves = roles, placement, placement.halves
        self.name, self.epoch = name, epoch
        self.ends: list[Any] = [None, None]
        self.works: list[Work] = []

    def with_client(self, snapshot: Snapshot, examples: int = 0) -> "Path":
        placement = self.placement
        scorer = _scorer(self.roles, placement.held, placement.sent, placement.kept)
        own = self.epoch, self.name, examples, snapshot.shared
        self.ends[0] = ClientEnd(self.halves, scorer.method, scorer.learner, *own)
        return self._loaded(scorer, snapshot, self.ends[0], "start_client")

    def with_server(self, snapshot: Snapshot, server: ServerEnd | None = None) -> "Path":
        """The method's hooks see the federation as `server` does."""
        placement = self.placement
        shared = placement.common + placement.averaged
        scorer = _scorer(self.roles, placement.served, shared, placement.personal)
        seen = (server._clients, server._global_weights) if server else ({}, NO_WEIGHTS.vector)
        self.ends[1] = ServerEnd(self.halves, scorer.method, scorer.learner, self.epoch, *seen)
        self.ends[1].client = self.name
        return self._loaded(scorer, snapshot, self.ends[1], "start_server")

    def _loaded(self, scorer: Scorer, snapshot: Snapshot, end: End, start: str) -> "Path":
        scorer.load(snapshot, end, start)
        scorer.work.take()
        self.works.append(scorer.work)
        return self

    def take_flops(self) -> float:
        return sum(work.take() for work in self.works)

    def drawing(self, *keys: int | str) -> AbstractContextManager[None]:
        if self.roles.crosses:
            return Draws(self.roles.settings.seed, *keys)
        return self.halves.randomness(*keys)

    @torch.no_grad()
    def activation(self, inputs: Nest) -> Nest:
        """What the client sends."""
        with self.roles.naming("to_cut"):
            return self.ends[0].half(inputs)

    @torch.no_grad()
    def received(self, activation: Nest) -> Nest:
        """What the server's half is given, wherever that is held."""
        with self.roles.naming("from_cut"):
            return self.ends[self.roles.splits]._from_cut(activation)

    @torch.no_grad()
    def output(self, activation: Nest) -> Nest:
        """What the server sends back to a client that scores the model itself."""
        with self.roles.naming("from_cut"):
            return self.ends[1].half(activation)

    @torch.no_grad()
    def finish(self, tally: Tally, side: int, values: Nest, labels: Tensor) -> None:
        """Run what that end holds of the server's half, and add the batch to the tally."""
        halves, layers = self.halves, self.ends[side].layers
        last = layers["server"] if "server" in layers else nn.Identity()
        labels = labels.to(halves.device)
        outputs = halves.run_server(last, values, labels)
        predictions = halves.task.predict(last, values, outputs)
        tally.add(predictions, labels, float(halves.loss_in(layers)(outputs, labels)))

    def score(
        self,
        tally: Tally,
        dataset: Any,
        indices: np.ndarray,
        lanes: Lanes | None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> Tally:
        """With both ends at hand. With no `lanes`, nothing is lost at the cut."""
        splits, step = self.roles.splits, self.halves.evaluation_size
        there, back = (through_codec(lanes if splits else None) for _ in range(2))
        for start in range(0, len(indices), step):
            inputs, labels = self.halves.fetch(dataset, indices[start : start + step])
            activation = there(self.activation(inputs), len(labels))
            if splits and "server" in self.placement.held:
                self.finish(tally, 0, back(self.output(activation), len(labels)), labels)
            else:
                self.finish(tally, splits, self.received(activation), labels)
            on_progress()
        return tally


def through_codec(lanes: Lanes | None) -> Callable[[Nest, int | None], Nest]:
    """What the codec does to tensors on their way over the cut, batch by batch."""
    if lanes is None or lanes.spec("evaluation_codec") == "float32":
        return lambda nest, count: nest
    ends: Any = defaultdict(lambda: (lanes.build("evaluation"), lanes.build("evaluation")))

    def through(tensor: Tensor, place: int, count: int | None) -> Tensor:
        sender, receiver = ends[place]
        has_rows = count in (None, len(tensor))
        batches = tensor.split(lanes.settings.batch_size) if has_rows else [tensor]
        decoded = [receiver.decode(sender.encode(batch), batch.shape) for batch in batches]
        return torch.cat(decoded).to(tensor.device)

    def cross(nest: Nest, count: int | None) -> Nest:
        places = itertools.count()
        return mapped(lambda t: through(t, next(places), count) if is_coded(t) else t, nest)

    return cross
