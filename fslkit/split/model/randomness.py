"""All randomness derives from (seed, client, purpose, step), never from who ran first.

That goes for the examples of each step, the clients of each round, and what layers draw.
"""

import hashlib
import math
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fslkit.settings import Settings

# Threads share the global generators, so only one at a time may swap its own state in.
_GLOBAL_GENERATORS = threading.RLock()


def derive(seed: int, *keys: int | str) -> int:
    digest = hashlib.blake2b(repr((seed, *keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, *keys: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *keys))


class Draws:
    """A seeded stream that stands in for the global generators inside `with` blocks.

    Each block goes on where the one before it stopped.
    """

    def __init__(self, seed: int, *keys: int | str) -> None:
        self.seed, self.keys = seed, keys
        self.own: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        _GLOBAL_GENERATORS.acquire()
        self.outer = _states()
        if self.own is not None:
            return _set_states(*self.own)
        value = derive(self.seed, *self.keys)
        for source in _torch_generators():
            source.manual_seed(value)
        random.seed(value)
        np.random.seed(value % 2**32)

    def __exit__(self, *exception: object) -> None:
        try:
            self.own = _states()
            _set_states(*self.outer)
        finally:
            _GLOBAL_GENERATORS.release()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside a block: let other threads draw, while this one waits for them."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class DropoutDraws(Draws):
    """The same numbers, for a model that draws only for dropout. The generators are swapped for
    just those calls, so other threads compute meanwhile."""

    def __enter__(self) -> None:
        self.mode = _AtDropout(self).__enter__()

    def __exit__(self, *exception: object) -> None:
        self.mode.__exit__(None, None, None)
        del self.mode


class _AtDropout(TorchFunctionMode):
    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _WITH_DROPOUT:
            return func(*args, **(kwargs or {}))
        with _GLOBAL_GENERATORS:
            sources, draws = _torch_generators(), self.draws
            outer = [source.get_state() for source in sources]
            for place, source in enumerate(sources):
                if draws.own:
                    source.set_state(draws.own[place])
                else:
                    source.manual_seed(derive(draws.seed, *draws.keys))
            try:
                return func(*args, **(kwargs or {}))
            finally:
                draws.own = tuple(source.get_state() for source in sources)
                for source, state in zip(sources, outer, strict=True):
                    source.set_state(state)


_WITH_DROPOUT = {
    *(getattr(functional, name) for name in dir(functional) if "dropout" in name),
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(torch.dropout, torch.lstm, torch.gru),
}
_OF_MPS = SimpleNamespace(
    manual_seed=torch.mps.manual_seed,
    get_state=torch.mps.get_rng_state,
    set_state=torch.mps.set_rng_state,
)


def _torch_generators() -> list[Any]:
    on_cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_cuda, *[_OF_MPS] * torch.backends.mps.is_available()]


def _states() -> tuple[Any, ...]:
    of_torch = [source.get_state() for source in _torch_generators()]
    return of_torch, random.getstate(), np.random.get_state()


def _set_states(of_torch: list[Any], of_python: Any, of_numpy: Any) -> None:
    for source, state in zip(_torch_generators(), of_torch, strict=False):
        source.set_state(state)
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def draws_randomness(action: Callable[[], object]) -> bool:
    """Whether `action` uses a global generator, as dropout and augmentation do."""

    def next_draws() -> tuple[float, ...]:
        return torch.rand(1).item(), random.random(), np.random.random()

    with Draws(0):
        untouched = next_draws()
    with Draws(0):
        action()
        return next_draws() != untouched


def draws_only_for_dropout(action: Callable[[AbstractContextManager[None]], list[Tensor]]) -> bool:
    """Whether `action` gives the same under `DropoutDraws` as under `Draws`, and draws no more."""
    wanted, found = action(Draws(1)), list[Tensor]()
    draws_more = draws_randomness(lambda: found.extend(action(DropoutDraws(1))))
    return not draws_more and all(map(torch.equal, found, wanted))


MAX_STEPS_PER_EPOCH = 1_000_000
PANEL = 100


@dataclass(frozen=True)
class Batches:
    """`local_steps` independent draws in an epoch, or `local_epochs` shuffled passes."""

    settings: Settings
    client: int
    examples: int

    @property
    def per_pass(self) -> int:
        return math.ceil(self.examples / self.settings.batch_size)

    @property
    def per_epoch(self) -> int:
        passes = self.settings.local_epochs
        return passes * self.per_pass if passes else self.settings.local_steps

    @property
    def expected(self) -> int:
        """The mean size of a batch under `dp_epsilon`, where each example is drawn at `rate`."""
        return min(self.settings.batch_size, self.examples)

    @property
    def rate(self) -> float:
        return self.expected / self.examples

    def in_the_run(self, clients: int) -> int:
        """All its steps, in a federation of so many clients."""
        settings = self.settings
        if not settings.clients_per_round:
            return settings.epochs * self.per_epoch
        starts = range(0, settings.epochs, settings.rho)
        rounds = [(start, min(start + settings.rho, settings.epochs)) for start in starts]
        own = [
            end - start for start, end in rounds if self.client in cohort(settings, clients, end)
        ]
        return sum(own) * self.per_epoch

    def size(self, step: int) -> int:
        """The last batch of a pass holds what is left."""
        full = self.settings.batch_size
        if not self.settings.local_epochs or self.settings.dp_epsilon:
            return full
        return min(full, self.examples - step % self.per_pass * full)

    def indices(self, step: int) -> np.ndarray:
        seed, full = self.settings.seed, self.settings.batch_size
        if not self.settings.local_epochs:
            return batch_indices(seed, self.client, step, self.examples, full)
        return _of_a_pass(
            seed, self.client, *divmod(step, self.per_pass), self.examples, full
        ).copy()

    def table(self, steps: range) -> np.ndarray:
        """A row of `indices` for each step, in any order, with -1 where a batch is short."""
        if not self.settings.local_epochs:
            return np.array([self.indices(step) for step in steps])
        full, per_pass = self.settings.batch_size, self.per_pass
        first, skipped = divmod(steps.start, per_pass)
        passes = np.full((math.ceil((skipped + len(steps)) / per_pass), per_pass * full), -1)
        for number, own in enumerate(passes, first):
            own[: self.examples] = _shuffled(self.settings.seed, self.client, number, self.examples)
        return passes.reshape(-1, full)[skipped : skipped + len(steps)]


def cohort(settings: Settings, clients: int, epoch: int) -> list[int]:
    """The clients of the round that ends with this epoch."""
    count = settings.clients_per_round
    if count is None or count >= clients:
        return list(range(clients))
    draw = generator(settings.seed, "cohort", epoch)
    return sorted(draw.choice(clients, count, replace=False).tolist())


def panel(settings: Settings, clients: int) -> list[int]:
    """The clients that validate: always the same, and of a large sampled federation only some."""
    count = max(settings.clients_per_round or clients, PANEL)
    return cohort(settings.model_copy(update={"clients_per_round": count}), clients, 0)


def largest_batch(settings: Settings) -> int:
    """Under `dp_epsilon`, a draw is larger than this in fewer than one step in 10**20."""
    usual = settings.batch_size
    return usual + 10 * math.ceil(math.sqrt(usual)) + 30 if settings.dp_epsilon else usual


def batch_indices(seed: int, client: int, step: int, examples: int, batch_size: int) -> np.ndarray:
    draw = generator(seed, client, "batch", step)
    return np.sort(draw.choice(examples, batch_size, replace=examples < batch_size))


@lru_cache(maxsize=4)  # in a vertical step, every party and the server ask for the same
def _of_a_pass(seed: int, client: int, number: int, place: int, examples: int, size: int) -> Any:
    return np.sort(_shuffled(seed, client, number, examples)[place * size : (place + 1) * size])


@lru_cache(maxsize=32)  # few clients are large enough for a shuffle to cost much
def _shuffled(seed: int, client: int, number: int, examples: int) -> np.ndarray:
    return generator(seed, client, "pass", number).permutation(examples)
