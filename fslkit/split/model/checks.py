"""Reading numbers from a device. A read waits for all that is queued there, so few are made."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Number = float | Tensor  # a tensor of no dimensions, which nobody has read yet
MOST_UNREAD = 10_000


def read_all(numbers: Sequence[Any]) -> list[Any]:
    """With a float in the place of each tensor.

    >>> read_all([torch.tensor(0.5), 2, torch.tensor(3)])
    [0.5, 2, 3.0]
    """
    results, alike = list(numbers), defaultdict(list)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor):
            alike[number.device, number.dtype].append(place)
    for places in alike.values():
        values = torch.stack([numbers[place] for place in places]).tolist()
        for place, value in zip(places, values, strict=True):
            results[place] = float(value)
    return results


class Checks:
    """One end's checks for NaN. Those of a simulation's steps wait for `settle`.

    >>> checks = Checks(may_wait=True)
    >>> with checks.in_step("ann", 3):
    ...     checks.require(torch.tensor(math.nan), "the loss is NaN")
    >>> checks.settle()
    Traceback (most recent call last):
    ValueError: Client 'ann', step 3: the loss is NaN
    """

    def __init__(self, may_wait: bool = False) -> None:
        self.may_wait = may_wait
        self.place: tuple[str | None, int] | None = None
        self.waiting: list[tuple[Number, float, str, tuple[str | None, int]]] = []

    @contextmanager
    def in_step(self, client: str | None, step: int) -> Iterator[None]:
        """A joint step has no one `client`."""
        outer, self.place = self.place, (client, step) if self.may_wait else None
        try:
            yield
        finally:
            self.place = outer

    def require(self, number: Number, complaint: str, limit: float = math.inf) -> None:
        """It must be finite, and within the `limit`."""
        if self.place:
            self.waiting.append((number, limit, complaint, self.place))
        elif not _passes(float(number), limit):
            raise ValueError(complaint)
        if len(self.waiting) >= MOST_UNREAD:
            self.settle()

    def settle(self) -> None:
        """A NaN spreads to whatever comes after it, so the first failure is the one to tell."""
        waiting, self.waiting = self.waiting, []
        numbers = read_all([entry[0] for entry in waiting])
        for number, (_, limit, complaint, (client, step)) in zip(numbers, waiting, strict=True):
            if not _passes(number, limit):
                whose = "The clients' joint" if client is None else f"Client {client!r},"
                raise ValueError(f"{whose} step {step}: {complaint}") from None

    @contextmanager
    def telling_first(self) -> Iterator[None]:
        """An error in this block may be only the consequence of a failure that is still waiting."""
        try:
            yield
        except Exception:
            self.settle()
            raise


def _passes(number: float, limit: float) -> bool:
    return math.isfinite(number) and abs(number) <= limit
