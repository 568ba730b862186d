"""Whether a run's clients are stacked, which follows from its settings and model alone."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils.data import TensorDataset

from fslkit.provenance import weights_hash
from fslkit.split.methods.splitfed import Merged, SplitFedV1
from fslkit.split.methods.whole import FedAvg, Scaffold
from fslkit.split.model.cost import PeakMemory, Work
from fslkit.split.model.examples import (
    fetch,
    is_fixed,
    makes_own_batches,
    size,
    sources_of,
)
from fslkit.split.model.layers import frozen_in
from fslkit.split.model.learner import Flattener
from fslkit.split.model.nests import Nest, as_float32, mapped, moved, tensors_in
from fslkit.split.model.task import Task
from fslkit.split.plan import Plan
from fslkit.split.stacking.end import Layout, StackEnd

METHODS = (FedAvg, Scaffold, Merged, SplitFedV1)  # not their subclasses, whose code is unknown
FEWEST = 6  # clients in a stack, below which vmap costs more than it saves
# A CPU is kept busy by one client's step, if that has more arithmetic or larger convolutions.
MOST_FLOPS, LARGEST_CONVOLVED_BATCH = 6e7, 32
STACK_BYTES, STACK_BYTES_ON_A_CPU = 2**31, 2**26


def stacker_for(plan: Plan, may_pause: bool) -> "Stacker | None":
    """`may_pause`: an epoch may end while a client waits for a reply."""
    if may_pause or not (_settings_allow(plan) and _model_allows(plan) and _data_allows(plan)):
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would run a loop
        try:
            stacker = Stacker(plan)
            return stacker if stacker.most >= FEWEST and stacker.passes_a_trial() else None
        except Exception:  # vmap cannot run the model. If nothing can, the first step will say so
            return None


def _settings_allow(plan: Plan) -> bool:
    roles, settings = plan.roles, plan.settings
    return (
        type(roles.method) in METHODS
        and settings.engine == "threads"
        and min(len(plan.clients), settings.clients_per_round or FEWEST) >= FEWEST
        and isinstance(settings.optimizer, str)
        and roles.in_flight == settings.local_updates == 1
        and not (settings.buffer_size or settings.dp_epsilon or roles.others or roles.is_vertical)
    )


def _model_allows(plan: Plan) -> bool:
    roles, halves, batch = plan.roles, plan.roles.halves, plan.settings.batch_size
    layers = list(roles.held.modules())
    if halves.is_random or halves.is_pretrained or "loss" in roles.held:
        return False
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in layers):
        return False
    if halves.device.type == "cpu":
        is_convolved = any(isinstance(layer, _ConvNd) for layer in layers)
        flops = batch * roles.declared_flops(roles.deepest)[0]
        if flops > MOST_FLOPS or (is_convolved and batch > LARGEST_CONVOLVED_BATCH):
            return False
    if roles.splits:
        return roles.deepest.learns_before_the_cut and isinstance(halves.activation, Tensor)
    return getattr(halves.task.log_columns, "__func__", None) is Task.log_columns


def _data_allows(plan: Plan) -> bool:
    """All examples must have one shape. In a batch of one, nothing would say if they had not."""
    if plan.task.collate:
        return False
    sources = {id(s): s for data in plan.clients.values() for s in sources_of(data.train)}.values()
    may_vary = [source for source in sources if not is_fixed(source)]
    if may_vary and (plan.settings.batch_size == 1 or any(map(makes_own_batches, may_vary))):
        return False
    batches = (
        own.tensors if type(own) is TensorDataset else fetch(plan.task, own, np.arange(1))
        for own in sources
    )
    return len({tuple((t.shape[1:], t.dtype) for t in tensors_in(own)) for own in batches}) == 1


class Stacker(Layout):
    """It also takes single steps in the usual way, to know what a stack must give and cost."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.roles.deepest)
        self.roles, self.plain = plan.roles, self.halves.copy(plan.roles.held)
        self.data = max((own.train for own in plan.clients.values()), key=size)
        self._flops: dict[int, tuple[float, float]] = {}
        with PeakMemory() as memory:
            self._forward(self._batch(plan.settings.batch_size)).backward()
        weights = 4 * sum(weight.nbytes for weight in self.learner.parameters)  # with Adam's
        room = STACK_BYTES_ON_A_CPU if self.halves.device.type == "cpu" else STACK_BYTES
        self.most = room // (memory.peak + weights)  # clients in one stack

    def flops(self, examples: int) -> tuple[float, float]:
        """Of one client's step, forwards and backwards."""
        if examples not in self._flops:
            with Work().watching(self.plain) as work:
                result = self._forward(self._batch(examples))
                forwards = work.take()
                result.backward()
            self._flops[examples] = forwards, work.take()
        return self._flops[examples]

    def passes_a_trial(self) -> bool:
        """A padded row must get the gradient of a usual step, and the layers must keep no state."""
        plain, batch = Flattener(self.plain), self._batch(3)
        vector = plain.read_vector()
        noise = torch.randn(len(vector), generator=torch.Generator().manual_seed(0))
        plain.write_vector(vector + 0.05 * noise.to(vector.device))  # a zero could hide a layer
        loss = self._forward(mapped(lambda tensor: tensor[:2], batch))
        wanted = torch.autograd.grad(loss, [*plain.named.values()])
        other = mapped(lambda tensor: tensor[[0, 1, 0]], batch)
        found, again = (self._gradients_when_padded(plain.named, own) for own in (batch, other))
        return (
            _are_close(found, wanted, 0.05 if self.halves.in_bfloat16 else 1e-3)
            and _are_close(found, again, 1e-4)
            and not all(map(torch.equal, tensors_in(batch[0]), tensors_in(other[0])))
            and _state(self.plain) == _state(self.roles.held)
        )

    def _gradients_when_padded(self, weights: Mapping[str, Tensor], batch: Nest) -> list[Tensor]:
        """Of the batch's first two examples, as the second row of a stack."""
        named, (inputs, labels) = mapped(lambda t: torch.stack([t, t]), (weights, batch))
        end = StackEnd(self, named, sizes=[3, 2])
        activation = end.half(inputs)
        loss = _some_loss(activation[1, :2]) if self.roles.splits else end.loss(activation, labels)
        return [rows[1] for rows in torch.autograd.grad(loss, [*named.values()])]

    def _batch(self, examples: int) -> tuple[Nest, Tensor]:
        indices = np.linspace(0, size(self.data) - 1, examples).astype(int)
        return moved(fetch(self.halves.task, self.data, indices), self.halves.device)

    def _forward(self, batch: tuple[Nest, Tensor]) -> Tensor:
        with self.halves.autocast():
            activation = as_float32(self.halves.run_client(self.plain["client"], batch[0]))
        if self.roles.splits:
            return _some_loss(activation)
        return self.halves.finish_pass(self.plain, "server", activation, batch[1])[1]


def _some_loss(activation: Tensor) -> Tensor:
    """In place of the server's."""
    return (activation - 1).square().sum()


def _are_close(found: Sequence[Tensor], wanted: Sequence[Tensor], share: float) -> bool:
    ours, theirs = (torch.cat([part.flatten() for part in own]) for own in (found, wanted))
    return bool((ours - theirs).norm() < share * theirs.norm())


def _state(layers: nn.Module) -> list[str]:
    """Whatever a layer could count or remember in, besides the weights that learn."""
    plain = [
        value
        for layer in layers.modules()
        for name, value in vars(layer).items()
        if name not in _OF_EVERY_MODULE and not callable(value)
    ]
    every = (*plain, *layers.buffers(), *frozen_in(layers))
    return [weights_hash({"": v}) if isinstance(v, Tensor) else repr(v) for v in every]


_OF_EVERY_MODULE = vars(nn.Module()).keys()
