"""The `client` that a method's step is handed when it stands for a whole stack of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fslkit.split.model.examples import PADDING
from fslkit.split.model.halves import Halves
from fslkit.split.model.layers import Swapping
from fslkit.split.model.learner import Learner, rate_factor
from fslkit.split.model.nests import Nest, as_float32, mapped, on
from fslkit.split.placement import Placement
from fslkit.split.stacking import rows
from fslkit.split.stacking.rows import Named


class Layout:
    """What a run's stacks share: one copy of the layers, and the weights' names and shapes."""

    def __init__(self, placement: Placement) -> None:
        self.halves: Halves = placement.halves
        self.layers = self.halves.copy(placement.held)
        self.has_cross_entropy = _is_cross_entropy(self.halves.fixed_loss)
        self.swapping = Swapping(self.layers)
        self.learner = Learner(self.layers, self.halves.settings, averaged=placement.sent)
        shapes = {name: weight.shape for name, weight in self.learner.named.items()}
        self.sent = {name: shapes[name] for name in placement.sent if name in shapes}
        names = {weight: name for name, weight in self.learner.named.items()}
        self.in_half = {
            half: [names[weight] for weight in layer.parameters() if weight in names]
            for half, layer in self.layers.items()
        }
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
        """The sum of the clients' losses, whose gradient is each one's own."""
        halves = self.layout.halves
        with halves.autocast():
            outputs = self._each(halves.run_server, "server", activation, labels)
        outputs = as_float32(outputs) if halves.in_bfloat16 else outputs
        if self.layout.has_cross_entropy and labels.ndim == 2 and outputs.ndim == 3:
            self.losses = _masked_cross_entropy(outputs, labels, self.sizes)
        else:
            self.losses = _by_size(halves.fixed_loss, outputs, labels, self.sizes)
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
        own = {name: self.named[name] for name in self.layout.in_half[half]}
        return torch.vmap(one)(own, *batches)


def _is_cross_entropy(loss: Any) -> bool:
    if type(loss) is not torch.nn.CrossEntropyLoss:
        return loss is cross_entropy
    options = loss.ignore_index, loss.reduction, loss.label_smoothing
    return loss.weight is None and options == (PADDING, "mean", 0)


def _masked_cross_entropy(logits: Tensor, labels: Tensor, sizes: list[int]) -> Tensor:
    """The commonest loss is a mean over examples, and already has a label for those to skip."""
    if min(sizes) < labels.shape[1]:
        is_padding = torch.arange(labels.shape[1]) >= torch.tensor(sizes)[:, None]
        labels = labels.masked_fill(on(labels.device, is_padding), PADDING)
    each = cross_entropy(logits.mT, labels, reduction="none")
    return each.sum(dim=1) / (labels != PADDING).sum(dim=1)


def _by_size(
    loss: Callable[..., Tensor], outputs: Nest, labels: Tensor, sizes: list[int]
) -> Tensor:
    """Another may weigh examples in any way, so it is given only the real ones."""
    of_each = torch.vmap(lambda *batch: loss(*batch).reshape(()))
    if len(set(sizes)) == 1:
        return of_each(outputs, labels)
    counts, parts = torch.tensor(sizes), []
    for size in sorted(set(sizes)):
        chosen = on(labels.device, (counts == size).nonzero()[:, 0])
        parts.append(of_each(*mapped(lambda t: t[chosen, :size], (outputs, labels))))  # noqa: B023
    return torch.cat(parts)[on(labels.device, counts.argsort(stable=True).argsort())]
