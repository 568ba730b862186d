"""Drawing batches from a client's Dataset."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, Subset, TensorDataset, default_collate

from fslkit.settings import Settings
from fslkit.split.model.nests import Nest, mapped, on, tensors_in
from fslkit.split.model.randomness import generator
from fslkit.split.model.task import Task

PADDING = -100
LABEL_COLUMNS = ("labels", "label", "target", "y")  # of examples that are dicts


def size(dataset: Any) -> int:
    return 0 if dataset is None else len(dataset)


class Selection(Dataset):
    """Some examples of several datasets, without a copy. `chosen` counts through them all."""

    def __init__(self, parts: Sequence[Any], chosen: np.ndarray | None = None) -> None:
        self.parts = [part for part in parts if size(part)]
        self.starts = np.cumsum([0, *map(len, self.parts)])
        self.chosen = np.arange(self.starts[-1]) if chosen is None else np.sort(chosen)
        self.sources: list[Any] = [source for part in self.parts for source in sources_of(part)]

    def only(self, chosen: np.ndarray) -> "Selection":
        """Another choice among the same parts, at no cost for each of those."""
        other = copy.copy(self)
        other.chosen = chosen
        return other

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Any:
        ((part, inner),) = self.locate(np.array([index]))
        return part[int(inner[0])]

    def locate(self, indices: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        """Group `indices` by part. Sorted indices keep their order."""
        wanted = self.chosen[indices]
        if len(self.parts) == 1:
            return [(self.parts[0], wanted)]
        owners = np.searchsorted(self.starts, wanted, side="right") - 1
        return [(self.parts[i], wanted[owners == i] - self.starts[i]) for i in np.unique(owners)]


@dataclass(eq=False)
class Held(Dataset):
    """Examples that lie in tensors. `described` and `numbers` say which each of them is."""

    inputs: Nest
    labels: Tensor
    described: pd.DataFrame | None = None
    numbers: np.ndarray | None = None
    _is_fixed = True

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Nest, Tensor]:
        return mapped(lambda tensor: tensor[index], (self.inputs, self.labels))

    def batch(self, indices: np.ndarray) -> tuple[Nest, Tensor]:
        chosen = torch.as_tensor(indices)
        return mapped(lambda t: t.index_select(0, on(t.device, chosen)), (self.inputs, self.labels))

    def rows(self, indices: np.ndarray) -> Any:
        if self.described is None:
            return {"example": indices}
        return self.described.iloc[indices].reset_index(drop=True)

    def _origins(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.numbers is None else self.numbers[indices]


def sources_of(dataset: Any) -> list[Any]:
    """The Datasets, as the user gave them, from which this one takes its examples."""
    return dataset.sources if isinstance(dataset, Selection) else [dataset]


def origins(dataset: Any, indices: np.ndarray) -> np.ndarray:
    """Where these examples stand in `sources_of(dataset)`, laid end to end."""
    if not isinstance(dataset, Selection):
        return dataset._origins(indices) if hasattr(dataset, "_origins") else indices
    starts = np.cumsum([0, *(sum(map(len, sources_of(part))) for part in dataset.parts)])
    first = dict(zip(map(id, dataset.parts), starts, strict=False))
    found = [first[id(part)] + origins(part, inner) for part, inner in dataset.locate(indices)]
    return np.concatenate(found)


def located(dataset: Any, indices: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """These examples in the Datasets that really hold them."""
    if not isinstance(dataset, Selection):
        return [(dataset, indices)]
    return [place for part in dataset.locate(indices) for place in located(*part)]


def rows(dataset: Any, indices: np.ndarray) -> pd.DataFrame:
    """What identifies each example in predictions.parquet."""
    if isinstance(dataset, Selection):
        return pd.concat([rows(*place) for place in located(dataset, indices)], ignore_index=True)
    describe = getattr(dataset, "rows", None)
    return pd.DataFrame(describe(indices) if callable(describe) else {"example": indices})


def evaluation_sample(settings: Settings, client: int, phase: str, count: int) -> np.ndarray:
    """Which of its `count` examples a client scores: the same ones every time."""
    if phase == "test" or count <= settings.validation_windows:
        return np.arange(count)
    draw = generator(settings.seed, client, "validation")
    return np.sort(draw.choice(count, settings.validation_windows, replace=False))


def makes_own_batches(dataset: Any) -> bool:
    if isinstance(dataset, Selection):
        return any(map(makes_own_batches, dataset.parts))
    if type(dataset) is Subset:
        return makes_own_batches(dataset.dataset)
    return _has_batch(dataset)


def _has_batch(dataset: Any) -> bool:
    batch = getattr(dataset, "batch", None)
    return callable(batch) and not _regroups(getattr(type(dataset), "batch", None))


@cache
def _regroups(batch: Any) -> bool:
    """Hugging Face's `.batch(batch_size)` makes another data set, and is not ours."""
    return callable(batch) and "batch_size" in list(inspect.signature(batch).parameters)[:2]


def fetch(task: Task, dataset: Any, indices: np.ndarray) -> tuple[Nest, Tensor]:
    """One batch. A Dataset with `batch(indices)` is asked for it whole, which is faster."""
    if task.collate is not None:
        batch: Any = task.collate([dataset[i] for i in indices.tolist()])
    elif _has_batch(dataset):
        batch = dataset.batch(indices)
    elif type(dataset) is TensorDataset:
        chosen = torch.from_numpy(indices)
        batch = [tensor.index_select(0, on(tensor.device, chosen)) for tensor in dataset.tensors]
    elif type(dataset) is StackDataset and (tensors := _stacked_tensors(dataset)) is not None:
        batch = mapped(lambda tensor: tensor[torch.from_numpy(indices)], tensors)
    elif type(dataset) is Subset:
        batch = fetch(task, dataset.dataset, np.array([int(dataset.indices[i]) for i in indices]))
    elif isinstance(dataset, Selection):
        pieces = [fetch(task, *place) for place in dataset.locate(indices)]
        batch = pieces[0] if len(pieces) == 1 else mapped(lambda *all_: torch.cat(all_), *pieces)
    else:
        batch = _stacked([dataset[i] for i in indices.tolist()])
    return from_float64(_as_pair(batch))


def fetch_all(task: Task, dataset: Any) -> tuple[Nest, Tensor]:
    """To be read, and never changed: these may be the Dataset's own tensors."""
    if type(dataset) is TensorDataset and task.collate is None:
        return from_float64(_as_pair(dataset.tensors))
    return fetch(task, dataset, np.arange(len(dataset)))


def is_fixed(dataset: Any) -> bool:
    """Whether it is known to give the same for an example every time, in whichever batch."""
    if isinstance(dataset, Selection):
        return all(map(is_fixed, dataset.parts))
    if type(dataset) is Subset:
        return is_fixed(dataset.dataset)
    return type(dataset) is TensorDataset or getattr(dataset, "_is_fixed", False)


def _stacked_tensors(dataset: Any) -> Nest:
    """What a StackDataset is made of, if that is only tensors."""
    if type(dataset) is not StackDataset:
        return dataset if isinstance(dataset, Tensor) else None
    parts = dataset.datasets
    found = [*map(_stacked_tensors, parts.values() if isinstance(parts, dict) else parts)]
    if any(part is None for part in found):
        return None
    return dict(zip(parts, found, strict=True)) if isinstance(parts, dict) else tuple(found)


def fetch_labels(task: Task, dataset: Any, indices: np.ndarray) -> Tensor:
    """A Dataset with `batch_labels(indices)` is spared the reading of its inputs."""
    if isinstance(dataset, Selection) and task.collate is None:
        return join_batches([fetch_labels(task, *place) for place in dataset.locate(indices)])
    if hasattr(dataset, "batch_labels") and task.collate is None:
        return dataset.batch_labels(indices)
    return fetch(task, dataset, indices)[1]


def from_float64(nest: Nest) -> Nest:
    return mapped(lambda part: part.float() if part.dtype == torch.float64 else part, nest)


def _stacked(examples: list[Any]) -> Any:
    try:
        return default_collate([_with_arrays(example) for example in examples])
    except TypeError as error:
        found = str(error).rpartition("found ")[2]
        advice = "a transform such as torchvision's ToTensor()" if "PIL" in found else "a collate"
        raise ValueError(
            f"A Dataset must give tensors, arrays or numbers, and this one gives {found}. "
            f"Give it {advice}, which makes tensors."
        ) from None
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"The examples cannot be stacked ({error}). Give the Task a collate that pads them."
        ) from None


def _with_arrays(example: Any) -> Any:
    """torch would take a column's list of numbers for so many separate inputs."""
    if not isinstance(example, Mapping):
        return example
    return {name: np.array(v) if isinstance(v, list) else v for name, v in example.items()}


def _as_pair(batch: Any) -> tuple[Nest, Tensor]:
    """(input, label); or more inputs before the label; or a dict with a column of labels."""
    inputs: Any = None
    labels = None
    if isinstance(batch, (list, tuple)) and len(batch) > 1:
        inputs, labels = batch[0] if len(batch) == 2 else batch[:-1], batch[-1]
    elif isinstance(batch, Mapping):
        column = next((name for name in LABEL_COLUMNS if name in batch), None)
        inputs, labels = {k: v for k, v in batch.items() if k != column}, batch.get(column)
        if texts := [name for name, value in batch.items() if not tensors_in(value)]:
            raise ValueError(f"Column {texts[0]!r} holds no numbers. Encode it, or remove it.")
        inputs = next(iter(inputs.values())) if len(inputs) == 1 else inputs
    if not isinstance(labels, Tensor) or not (isinstance(inputs, Tensor) or tensors_in(inputs)):
        raise ValueError(
            "A Dataset must give (input, label) pairs of tensors, arrays or numbers, "
            f"or dicts that have one of the keys {', '.join(LABEL_COLUMNS)}."
        )
    return inputs, labels


def join_batches(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate, padding batches that differ in length, such as transcripts."""
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) == 1:
        return torch.cat(list(batches))
    widest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    padded = [batch.new_full((len(batch), *widest), PADDING) for batch in batches]
    for target, batch in zip(padded, batches, strict=True):
        target[tuple(map(slice, batch.shape))] = batch
    return torch.cat(padded)
