"""A run's own copy of the model, and how either end runs a half of it."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fslkit.provenance import weights_hash
from fslkit.settings import Settings
from fslkit.split.model.cost import Work, measure_cost
from fslkit.split.model.cutting import check_uncompiled
from fslkit.split.model.examples import fetch, is_fixed, size, sources_of
from fslkit.split.model.layers import (
    Shared,
    allowing_one_example,
    batch_norms,
    check_trainable,
    copy_of,
    evaluating,
    find_device,
    frozen_hash,
    frozen_in,
    has_absent,
    learns,
    load_stored,
    placed,
    start_training,
    stored_state,
    uses_bfloat16,
)
from fslkit.split.model.nests import Nest, as_float32, call, mapped, moved, tensors_in
from fslkit.split.model.randomness import (
    Draws,
    DropoutDraws,
    draws_only_for_dropout,
    draws_randomness,
)
from fslkit.split.model.resident import Resident
from fslkit.split.model.task import Task

T = TypeVar("T")


class Halves:
    """The initial model, and facts measured on one batch. `datasets` are the clients' to train on.

    It is never trained: each end trains a copy of the layers that it holds.
    """

    party = ""  # in a vertical run, the one whose half is `task.client`

    def __init__(self, task: Task, settings: Settings, datasets: list[Any]) -> None:
        self.settings, self.device = settings, find_device(settings.device)
        self.task, self.resident = own_copy(task), Resident(self.device)
        self.is_pretrained, self.half_only = bool(task.base_model), has_absent(task.server)
        self.evaluation_size = task.evaluation_batch_size or settings.batch_size
        self.task._example_is_data = task.example is None or task._example_is_data
        self.task.example = self.example = self._example(datasets)
        before = _buffers(model_of(self.task)) if settings.dp_epsilon else {}
        self.measure()
        self.remembering = _changed(before, self.model)  # under dp_epsilon: what a pass writes to
        if settings.bottleneck and not task.builds_bottleneck:
            if not isinstance(self.activation, Tensor):
                raise ValueError("Setting bottleneck narrows a cut of one tensor. Leave it unset.")
            add_bottleneck(self.task, self.activation.shape[1:], settings.bottleneck)
            self.measure()
        sources = {id(part): part for dataset in datasets for part in sources_of(dataset)}
        unknown = [own for own in sources.values() if task.collate or not is_fixed(own)]
        self.fetch_draws = draws_randomness(
            lambda: [fetch(self.task, source, np.arange(1)) for source in unknown]
        )

    def measure(self) -> None:
        """Take the task's halves as they now are. Lazy layers get their shapes here."""
        self.model = model_of(self.task).cpu()
        start_training(self.model)  # each end's copy inherits these modes
        check_trainable(self.model)
        self.shared = Shared(frozen_in(self.model) if self.is_pretrained else [])
        self.has_batch_norm = bool(batch_norms(self.model))
        self.in_bfloat16 = uses_bfloat16(self.settings.precision, self.device, self.model)
        self.cost, self.activation, self.outputs = measure_cost(
            self.task, self.model, *self.example
        )
        # Where an end holds no "loss" layer, it shares this one, which therefore must not learn.
        loss = self.task.loss
        if "loss" in self.model:
            loss = copy.deepcopy(self.model["loss"]).requires_grad_(False)
        self.fixed_loss = placed(loss, self.device)

    def rehearse(self) -> None:
        """Find out whether training draws from the global generators, as dropout does; and
        which frozen weights really stay as they are, which a codebook's moving average does not."""
        trial = self.shared.copy(self.model)
        with torch.no_grad():
            self.is_random = (
                draws_randomness(lambda: self._training_pass(trial)) or self.fetch_draws
            )
        may_only_drop = self.is_random and not (self.fetch_draws or self.half_only)
        self.only_drops = may_only_drop and draws_only_for_dropout(self._gradients)
        if self.settings.dp_epsilon:
            self.remembering += _changed(_buffers(self.model), trial)
        if not self.is_pretrained:
            pairs = zip(frozen_in(self.model), frozen_in(trial), strict=True)
            self.shared = Shared(p for p, after in pairs if torch.equal(p, after))

    def at(self, cut: int) -> "Halves":
        """The same model, with the very same weights, as a client with this cut sees it."""
        other = copy.copy(self)
        other.task = task = copy.copy(self.task)
        task.client, task.server = task._other_cuts[cut]
        other.model = model_of(task)
        start_training(other.model)
        other.cost, other.activation, other.outputs = measure_cost(task, other.model, *self.example)
        return other

    def of_party(self, name: str) -> "Halves":
        """A vertical model as one party sees it."""
        other = copy.copy(self)
        other.party, other.task = name, copy.copy(self.task)
        other.task.client = half = self.task.halves[name]
        inputs, labels = other.task.example = other.example = self.example[0][name], self.example[1]
        with torch.no_grad(), evaluating(half), Work().watching(half) as work:
            other.activation = call(half, inputs)
        other.cost = self.cost._replace(client=work.flops / len(labels))
        return other

    def copy(self, layers: T, same: Mapping[int, Any] = {}) -> T:
        """A copy of some of the model, or of objects that hold some, on the run's device."""
        copied = self.shared.copy(layers, self.device, same)
        return copied.to(self.device) if isinstance(copied, nn.Module) else copied

    def fetch(self, dataset: Any, indices: np.ndarray) -> tuple[Nest, Tensor]:
        """A batch, whose inputs may be on the device already."""
        return self.resident.fetch(self.task, dataset, indices)

    def stored(self, layers: nn.Module) -> dict[str, Tensor]:
        return stored_state(layers, self.is_pretrained)

    @cached_property
    def base_hash(self) -> str:
        return frozen_hash(self.model) if self.is_pretrained else ""

    def load_initial(self, state: dict[str, Tensor]) -> None:
        load_stored(self.model, state, self.is_pretrained)
        self.shared.by_device.clear()
        if isinstance(self.fixed_loss, nn.Module) and "loss" in self.model:
            self.fixed_loss.load_state_dict(self.model["loss"].state_dict())

    def randomness(self, *keys: int | str) -> AbstractContextManager[None]:
        """Seeded global generators for a block. A task with no randomness skips their lock."""
        if not self.is_random:
            return nullcontext()
        return (DropoutDraws if self.only_drops else Draws)(self.settings.seed, *keys)

    def autocast(self) -> AbstractContextManager[object]:
        if self.in_bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext()

    def run_client(self, half: nn.Module, inputs: Nest) -> Nest:
        with self.allowing_one(half, inputs):
            return self.unsqueezed(call(half, moved(inputs, self.device)), self.activation)

    def run_server(self, half: nn.Module, activation: Nest, labels: Tensor) -> Any:
        copied = mapped(Tensor.clone, activation)  # so that a first layer may work in place
        with self.allowing_one(half, labels):
            return self.unsqueezed(self.task.run_server(half, copied, labels), self.outputs)

    def allowing_one(self, half: nn.Module, batch: Nest) -> AbstractContextManager[None]:
        """The last batch of a pass may hold a single example."""
        is_one = self.has_batch_norm and any(t.shape[:1] == (1,) for t in tensors_in(batch))
        return allowing_one_example(half) if is_one else nullcontext()

    def loss_in(self, layers: nn.ModuleDict) -> Any:
        return layers["loss"] if "loss" in layers else self.fixed_loss  # noqa: SIM401

    def finish_pass(
        self, layers: nn.ModuleDict, through: str, activation: Nest, labels: Tensor
    ) -> tuple[Any, Tensor]:
        """A training pass from the cut on: the outputs, and their loss."""
        with self.autocast():
            outputs = self.run_server(layers[through], activation, labels)
        if self.in_bfloat16:  # losses need float32's digits, and BCELoss refuses autocast
            outputs = as_float32(outputs)
        return outputs, self.loss_in(layers)(outputs, labels)

    def unsqueezed(self, result: Any, usual: Any) -> Any:
        """`.squeeze()` also removes the batch's dimension when a batch has one example."""
        if not (isinstance(result, Tensor) and isinstance(usual, Tensor)):
            return result
        return result[None] if result.ndim == usual.ndim - 1 and 1 not in result.shape else result

    def _example(self, datasets: list[Any]) -> tuple[Nest, Tensor]:
        if self.task.example is not None:
            return self.task.example
        if not datasets:
            raise ValueError("The task has no clients. Give it data, or an `example` batch.")
        return fetch(self.task, datasets[0], np.arange(2) % size(datasets[0]))

    @torch.enable_grad()
    def _gradients(self, drawing: AbstractContextManager[None]) -> list[Tensor]:
        """A backward pass may draw again, as it does through `torch.utils.checkpoint`."""
        trial = self.shared.copy(self.model)
        with drawing:
            loss = self._training_pass(trial)
        if loss.requires_grad:
            loss.backward()
        return [loss, *(weight.grad for weight in trial.parameters() if weight.grad is not None)]

    def _training_pass(self, model: nn.ModuleDict) -> Tensor:
        inputs, labels = self.example
        if len(labels) == 1 and self.has_batch_norm:
            inputs, labels = mapped(lambda tensor: torch.cat([tensor] * 2), (inputs, labels))
        activation = call(model["client"], inputs)
        if self.half_only:
            return torch.zeros(())
        outputs = self.task.run_server(model["server"], activation, labels)
        return (model["loss"] if "loss" in model else placed(self.task.loss, "cpu"))(
            outputs, labels
        )

    def activation_values(self) -> int:
        """How many values cross the cut for one example."""
        return sum(t.numel() for t in tensors_in(self.activation)) // len(self.example[1])


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {n: b.to("cpu", copy=True) for n, b in model.named_buffers() if not is_lazy(b)}


def _changed(before: dict[str, Tensor], model: nn.Module) -> list[str]:
    return [name for name, was in before.items() if not torch.equal(was, model.get_buffer(name))]


def short_hash(state: dict[str, Tensor]) -> bytes:
    return weights_hash(state)[-16:].encode()


def own_copy(task: Task) -> Task:
    """The caller's modules are never trained, moved or changed."""
    check_uncompiled(task.client)
    check_uncompiled(task.server)
    own, shared = copy.copy(task), frozen_in(model_of(task)) if task.base_model else []
    parts = task.client, task.server, task._other_cuts, _learning_loss(task)
    own.client, own.server, own._other_cuts, loss = copy_of(parts, shared)
    own.loss = placed(task.loss, "cpu") if loss is None else loss
    return own


def model_of(task: Task) -> nn.ModuleDict:
    """All that a model file holds of a task."""
    parts = {"client": task.client, "server": task.server, "loss": _learning_loss(task)}
    return nn.ModuleDict({name: part for name, part in parts.items() if part is not None})


def _learning_loss(task: Task) -> nn.Module | None:
    return task.loss if isinstance(task.loss, nn.Module) and learns(task.loss) else None


def add_bottleneck(task: Task, shape: tuple[int, ...], width: int) -> None:
    """Narrow an image's channels, or else the last dimension of an activation of this `shape`."""
    if len(shape) == 3:
        pair: list[nn.Module] = [nn.Conv2d(shape[0], width, 1), nn.Conv2d(width, shape[0], 1)]
    else:
        pair = [nn.Linear(shape[-1], width), nn.Linear(width, shape[-1])]
    rest = list(task.server) if type(task.server) is nn.Sequential else [task.server]
    task.client, task.server = nn.Sequential(task.client, pair[0]), nn.Sequential(pair[1], *rest)
