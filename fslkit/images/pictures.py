"""Labelled pictures as a Dataset, in memory if they fit and otherwise decoded for each batch."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from fslkit._support.messages import encodable
from fslkit.images.pixels import ORDINARY, Shape, find_white, fitted, values_of

MAX_DECODED_BYTES = 10**9


@dataclass(eq=False)
class Pictures(Dataset):
    """Gives floats from 0 to 1, channels first, with the number of their class."""

    sources: np.ndarray  # paths or Pillow images, or numbers as (picture, row, column, channel)
    labels: np.ndarray
    shape: Shape
    origins: np.ndarray  # each picture's file name, or its place in an array
    white: float = ORDINARY  # among the numbers of `sources`
    _is_fixed = True

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pictures, labels = self.batch(np.array([index]))
        return pictures[0], labels[0]

    def batch(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels = self.sources[indices]
        if not self.is_decoded:
            pixels = np.stack([fitted(source, self.shape, self.white) for source in pixels])
        return torch.from_numpy(pixels).movedim(-1, 1) / 255, self.batch_labels(indices)

    def batch_labels(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.labels[indices])

    def rows(self, indices: np.ndarray) -> dict[str, Any]:
        if self.origins.dtype.kind != "U":
            return {"example": self.origins[indices]}
        return {"file": list(map(encodable, self.origins[indices]))}

    def spread(self) -> Tensor:
        """Up to 2,000 pictures, and fewer of large ones, taken evenly from first to last."""
        return self.batch(self._evenly(min(2000, 2**23 // math.prod(self.shape[1:]))))[0]

    def own_white(self) -> float:
        """From up to 1,000 pictures. Ordinary photos are slow to decode, and 20 tell enough."""

        def white(count: int) -> float:
            sources = self.sources[self._evenly(count)]
            return find_white(values_of(source, max(self.shape[1:])) for source in sources)

        return ORDINARY if self.sources.dtype == object and white(20) == ORDINARY else white(1000)

    def _evenly(self, most: int) -> np.ndarray:
        return np.linspace(0, len(self) - 1, min(len(self), most)).astype(int)

    @property
    def has_its_shape(self) -> bool:
        return self.sources.shape[1:] == (*self.shape[1:], self.shape.channels)

    @property
    def is_decoded(self) -> bool:
        return self.has_its_shape and self.sources.dtype == np.uint8 and self.white >= ORDINARY

    def decoded(self) -> Self:
        """With every picture decoded now, unless that would take too much memory."""
        if self.is_decoded or len(self) * math.prod(self.shape) > MAX_DECODED_BYTES:
            return self
        pixels = np.empty((len(self), *self.shape[1:], self.shape.channels), np.uint8)
        for index, source in enumerate(tqdm(self.sources, "Pictures", delay=2, disable=None)):
            pixels[index] = fitted(source, self.shape, self.white)
        return replace(self, sources=pixels, white=ORDINARY)

    def only(self, chosen: np.ndarray) -> Self:
        kept = {name: getattr(self, name)[chosen] for name in ("sources", "labels", "origins")}
        return replace(self, **kept)

    def digest(self) -> bytes:
        """Files too many to decode count by their names and sizes."""
        content: Any = self.sources
        if content.dtype == object:
            sizes = [path.stat().st_size for path in content]
            content = ascii([self.origins.tolist(), sizes]).encode()
        return hashlib.sha256(content).digest() + hashlib.sha256(self.labels.data).digest()
