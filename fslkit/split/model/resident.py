"""Data that fits on the run's device is put there once, and batches are then made there."""

import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fslkit.split.model.examples import Held, fetch, is_fixed
from fslkit.split.model.nests import Nest, mapped, moved, tensors_in
from fslkit.split.model.task import Task

SHARE_OF_A_CARD = 0.25  # of its free memory
BYTES_ELSEWHERE = 10**9  # on a device that does not say how much it has
CHUNK = 4096  # examples


class Resident:
    """Labels stay on the host, where they are packed for the wire."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.room = device, 0.0 if device.type == "cpu" else BYTES_ELSEWHERE
        if device.type == "cuda":
            self.room = SHARE_OF_A_CARD * torch.cuda.mem_get_info(device)[0]
        self.placed: dict[int, tuple[Any, Any]] = {}  # by id: a Dataset, and what stands for it
        self.lock = threading.Lock()

    def fetch(self, task: Task, dataset: Any, indices: np.ndarray) -> tuple[Nest, Tensor]:
        if self.room and task.collate is None and is_fixed(dataset):
            with self.lock:
                if id(dataset) not in self.placed:
                    self.placed[id(dataset)] = dataset, self._place(task, dataset)
            dataset = self.placed[id(dataset)][1]
        return fetch(task, dataset, indices)

    def _place(self, task: Task, dataset: Any) -> Any:
        one = fetch(task, dataset, np.arange(1))[0]
        needed = len(dataset) * sum(tensor.nbytes for tensor in tensors_in(one))
        if needed >= self.room:
            return dataset
        self.room -= needed
        inputs, labels = [], []
        for chunk in np.array_split(np.arange(len(dataset)), math.ceil(len(dataset) / CHUNK)):
            batch = fetch(task, dataset, chunk)
            inputs.append(moved(batch[0], self.device))
            labels.append(batch[1])
        return Held(mapped(lambda *parts: torch.cat(parts), *inputs), torch.cat(labels))
