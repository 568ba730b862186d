"""The `client` that a method's step is handed when it stands for a whole stack of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fslkit.split.model.halves import Halves
from fslkit.split.model.layers import Swapping
from fslkit.split.model.learner import Learner, rate_factor
from fslkit.split.model.nests import Nest, as_float32, mapped
from fslkit.split.placement import Placement
from fslkit.split.stacking import rows
from fslkit.split.stacking.rows import Named


class Layout:
    """What a run's stacks share: one copy of the layers, and the weights' names and shapes."""

    def __init__(self, placement: Placement) -> None:
        self.halves: Halves = placement.halves
        self.layers = self.halves.copy(placement.held)
        self.swapping = Swapping(self.layers)
        self.learner = Learner(self.layers, self.halves.settings, averaged=placement.sent)
        shapes = {name: weight.shape for name, weight in self.learner.named.items()}
        self.sent = {name: shapes[name] for name in placement.sent if name in shapes}
        self.kept = {name: shapes[name] for name in placement.kept if name in shapes}


@dataclass
class StackEnd:
    """As a `ClientEnd`, but every tensor has a row for each client. `sizes` are their batches'."""

    layout: Layout
    named: Named  # the weights, as leaves of the graph
    sizes: list[int]
    moments: dict[str, Named] = field(default_factory=dict)
    anchors: Named = field(default_factory=dict)  # for FedProx
    epoch: int = 1
    losses: Any = None  # by client, once `loss` has been called

    def half(self, inputs: Nest) -> Nest:
        halves = self.layout.halves
        with halves.autocast():
            return as_float32(self._each(halves.run_client, "client", inputs))

    def loss(self, activation: Nest, labels: Tensor) -> Tensor:
        """The sum of the clients' losses, whose gradient is each one's own.

        A loss may weigh a batch's examples in any way. So it is not masked, but is given only the
        real ones, once for each size that the batches have.
        """
        halves = self.layout.halves
        with halves.autocast():
            outputs = self._each(halves.run_server, "server", activation, labels)
        outputs = as_float32(outputs) if halves.in_bfloat16 else outputs
        loss = torch.vmap(lambda *batch: halves.fixed_loss(*batch).reshape(()))
        if len(set(self.sizes)) == 1:
            self.losses = loss(outputs, labels)
            return self.losses.sum()
        sizes, parts = torch.tensor(self.sizes), []
        for size in sorted(set(self.sizes)):
            chosen = (sizes == size).nonzero()[:, 0]
            parts.append(loss(*mapped(lambda t: t[chosen, :size], (outputs, labels))))  # noqa: B023
        self.losses = torch.cat(parts)[sizes.argsort(stable=True).argsort()]
        return self.losses.sum()

    def backward(self, values: Tensor, gradient: Tensor) -> None:
        values.backward(gradient)

    def step(self) -> None:
        rows.step(self.named, self.moments, self.anchors, self.layout.halves.settings, self.epoch)

    def weights(self) -> Tensor:
        return rows.joined(self.named, self.layout.sent)

    def set_weights(self, vectors: Tensor) -> None:
        for name, piece in rows.taken_apart(vectors, self.layout.sent).items():
            self.named[name].detach().copy_(piece)

    def learning_rates(self) -> Tensor:
        learner = self.layout.learner
        return learner.base_rates * rate_factor(learner.settings, self.epoch)

    def _each(self, run: Callable[..., Any], half: str, *batches: Nest) -> Any:
        """`run` on each client's batch, with that client's weights in the half."""
        one = partial(self.layout.swapping.run, partial(run, self.layout.layers[half]))
        return torch.vmap(one)(self.named, *batches)
