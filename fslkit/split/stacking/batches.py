"""One step's batches of several clients, padded to one size and stacked."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fslkit.split.model.examples import fetch_all, is_fixed
from fslkit.split.model.halves import Halves
from fslkit.split.model.nests import Nest, mapped, moved, on, tensors_in
from fslkit.split.model.randomness import Batches

WINDOW_BYTES = 2**26  # of the batches that are read at once


class Stacked(NamedTuple):
    """Tensors are (clients, examples, ...). Beyond its `sizes`, a row repeats real examples."""

    inputs: Nest
    labels: Tensor
    sizes: list[int]


class Source(NamedTuple):
    dataset: Any
    batches: Batches
    steps: range


def stacked(batches: Sequence[tuple[Nest, Tensor]], device: torch.device) -> Stacked:
    sizes = [len(labels) for _, labels in batches]
    widest = max(sizes)

    def padded(tensor: Tensor) -> Tensor:
        short = widest - len(tensor)
        tensor = (
            torch.cat([tensor, tensor[:1].expand(short, *tensor.shape[1:])]) if short else tensor
        )
        return on(device, tensor)

    inputs, labels = mapped(lambda *rows: torch.stack([*map(padded, rows)]), *batches)
    return Stacked(inputs, labels, sizes)


def turn_of(sources: Sequence[Source], halves: Halves) -> Iterator[Stacked]:
    """Step by step. Sources with more steps come first, so the rows of a step are the first few."""
    steps = len(sources[0].steps)
    if not all(is_fixed(source.dataset) for source in sources):
        for step in range(steps):
            busy = [source for source in sources if step < len(source.steps)]
            batches = [halves.fetch(s.dataset, s.batches.indices(s.steps[step])) for s in busy]
            yield stacked(batches, halves.device)
        return
    example = sum(tensor[0].nbytes for tensor in tensors_in(halves.example))
    window = max(1, WINDOW_BYTES // (example * len(sources) * halves.settings.batch_size))
    for first in range(0, steps, window):
        parts = [source._replace(steps=source.steps[first : first + window]) for source in sources]
        yield from _read_together([part for part in parts if part.steps], halves)


def _read_together(sources: Sequence[Source], halves: Halves) -> Iterator[Stacked]:
    """One read for each client, into a pool from which one call gathers each step."""
    places = np.full((len(sources[0].steps), len(sources), halves.settings.batch_size), -1)
    read, starts = [], [0]
    for row, (dataset, batches, steps) in enumerate(sources):
        table = batches.table(steps)
        if table.size < batches.examples or halves.device.type != "cpu":
            wanted = np.unique(table[table >= 0])
            table = np.where(table < 0, -1, wanted.searchsorted(table))
            read.append(halves.fetch(dataset, wanted))
        else:
            read.append(fetch_all(halves.task, dataset))
        places[: len(steps), row] = table
        starts.append(starts[-1] + read[-1][1].shape[0])
    pool = moved(
        mapped(lambda *parts: torch.cat([on(parts[0].device, t) for t in parts]), *read),
        halves.device,
    )
    sizes = [[size for size in step if size] for step in (places >= 0).sum(axis=2).tolist()]
    places = np.where(places < 0, places[..., :1], places) + np.array(starts[:-1])[:, None]
    for chosen, own in zip(on(halves.device, torch.from_numpy(places)), sizes, strict=True):
        yield Stacked(*_gathered(pool, chosen[: len(own), : max(own)]), own)


def _gathered(pool: Nest, places: Tensor) -> tuple[Nest, Tensor]:
    return mapped(lambda t: t.index_select(0, places.flatten()).unflatten(0, places.shape), pool)
