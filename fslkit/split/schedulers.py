"""Schedulers choose a client's codecs and `rho` from what its own exchanges show."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from fslkit.settings import Settings
from fslkit.settings.own import build
from fslkit.split.memory import restore, state_of
from fslkit.split.model.randomness import generator


@dataclass(frozen=True)
class Exchange:
    """A client's last request and its reply."""

    latency_ms: float = 0.0  # as the client reports it: generated, if the profiler is on
    round_trip_ms: float = 0.0  # without time spent waiting for other clients
    bytes_up: int = 0
    bytes_down: int = 0
    epoch: int = 1
    compute_ms: float = 0.0  # the client's own work between two exchanges


@dataclass(frozen=True)
class Choice:
    """Codecs by name, and `rho`. None leaves a setting as it is.

    >>> Choice(codec="int8", rho=2)
    Choice(codec='int8', gradient_codec=None, sync_codec=None, rho=2)
    """

    codec: str | None = None
    gradient_codec: str | None = None
    sync_codec: str | None = None
    rho: int | None = None


class ThresholdScheduler:
    """The published baseline (arXiv 2606.25003): three tiers of average latency.

    >>> ThresholdScheduler().choose(Exchange(latency_ms=7.0))
    Choice(codec='float16', gradient_codec='float16', sync_codec=None, rho=2)
    """

    SMOOTHING = 0.2
    TIERS = ((4.0, "float32", 1), (10.0, "float16", 2), (math.inf, "int8", 3))  # up to ms

    def __init__(self) -> None:
        self.average_ms: float | None = None

    def choose(self, seen: Exchange) -> Choice | None:
        if 0 < seen.latency_ms < math.inf:
            before = seen.latency_ms if self.average_ms is None else self.average_ms
            self.average_ms = before + self.SMOOTHING * (seen.latency_ms - before)
        if self.average_ms is None:
            return None
        mode, rho = next(tier[1:] for tier in self.TIERS if self.average_ms <= tier[0])
        return Choice(codec=mode, gradient_codec=mode, rho=rho)


class Steering:
    """One client's own copy of the scheduler, and what it has chosen so far."""

    def __init__(self, settings: Settings) -> None:
        scheduler, self.options = build("scheduler", settings)
        if scheduler is not None and not callable(getattr(scheduler, "choose", scheduler)):
            raise ValueError("A scheduler is a name, a function, or an object with choose(seen).")
        self.scheduler: Any = copy.deepcopy(scheduler)
        self.rho = settings.rho
        self.codecs: dict[str, str] = {}  # by setting; the client learns them with its next order
        self.last = Exchange()

    def consult(self, seen: Exchange) -> None:
        choice = getattr(self.scheduler, "choose", self.scheduler)(seen, **self.options)
        if choice is None:
            return
        if not isinstance(choice, Choice):
            raise ValueError(f"The scheduler returned {choice!r}. Return a Choice, or None.")
        chosen = {key: value for key, value in asdict(choice).items() if value is not None}
        rho = chosen.pop("rho", self.rho)
        if (
            not isinstance(rho, int)
            or rho < 1
            or not all(isinstance(c, str) for c in chosen.values())
        ):
            raise ValueError(f"The scheduler chose {choice}. Name the codecs, and keep rho >= 1.")
        self.rho, self.codecs = rho, self.codecs | chosen

    def saved(self) -> dict[str, Any]:
        own = {"last": asdict(self.last), "own": state_of(self.scheduler)}
        return {"rho": self.rho, "codecs": self.codecs} | own

    def restore(self, saved: dict[str, Any]) -> None:
        self.rho, self.codecs, self.last = saved["rho"], saved["codecs"], Exchange(**saved["last"])
        restore(self.scheduler, saved["own"])


class LatencyGenerator:
    """The published system's profiler: base + the client's offset + jitter + bursts, in ms.

    The numbers are the `profiler_*` settings. The same seed and client give the same series.

    >>> latency = LatencyGenerator(0, Settings(profiler_base_ms=20, profiler_burst_every=3))
    >>> [round(latency.next_latency_ms()) for _ in range(4)]
    [22, 19, 31, 21]
    """

    def __init__(self, client_id: int = 0, settings: Settings | None = None) -> None:
        self.client_id, self.settings = client_id, settings or Settings()
        self.step = 0

    def next_latency_ms(self, last_round_trip_ms: float = 0.0) -> float:
        """The next report: never less than a quarter of the last measured round trip."""
        settings = self.settings
        self.step += 1
        offsets = settings.profiler_offsets_ms or [0.0]
        latency = settings.profiler_base_ms + offsets[self.client_id % len(offsets)]
        draw = generator(settings.seed, self.client_id, "latency", self.step)
        latency += draw.normal(0.0, settings.profiler_jitter_ms)
        if settings.profiler_burst_every and self.step % settings.profiler_burst_every == 0:
            latency += settings.profiler_burst_ms
        return max(latency, last_round_trip_ms / 4, 0.0)

    def sleep_seconds(self, latency_ms: float) -> float:
        """How long a client that reports `latency_ms` pauses before it sends."""
        return self.settings.profiler_sleep_fraction * latency_ms / 1000


WINDOW = 66  # exchanges that an estimate looks back on
DWELL = 10  # exchanges on a rung before the next one up is tried
BACK_OFF = 8  # each step down makes that wait this much longer, until the link changes
SURPRISE = 2.0  # a step this many times slower or faster than predicted means a new link
HEADROOM = 0.3  # going up may use only this share of the tolerance, or it would flap


class Rung(NamedTuple):
    choice: Choice
    size: float  # roughly, its bytes over float32's
    tolerance: float  # leave it once bytes take this many times as long as latency and compute


SPARSE = "feedback+topk:ratio=0.1+sign"
LADDER = (
    Rung(Choice("float32", "float32", "float32", 1), 1.0, 0.1),
    Rung(Choice("int8", "int8", "int8", 1), 1 / 4, 0.1),
    Rung(Choice("int3:per=channel", "qsgd:levels=3+entropy", SPARSE, 1), 1 / 18, 25.0),
    # The last rung costs accuracy, so it is only for a link that has all but failed.
    Rung(
        Choice("lowrank:rank=8,every=20+int5", "lowrank:every=20+qsgd", SPARSE, 2), 1 / 65, math.inf
    ),
)


class AdaptiveScheduler:
    """Walks a ladder of ever smaller codecs: down at once, and up one rung at a time.

    It fits round trip = latency + bytes / bandwidth to the client's last 66 exchanges, and starts
    afresh when one takes twice or half the predicted time.

    `ladder` holds a (Choice, size, tolerance) for each rung, with the size as a share of float32's
    bytes. It takes the first rung on which the time for bytes, divided by that for latency and
    arithmetic, is within the tolerance. It climbs only after ten exchanges, and only to a rung that
    would use under 0.3 of its tolerance. Each step down makes that wait eight times longer, until
    the link changes, so that noise cannot make it flap.

    >>> fast = Exchange(round_trip_ms=20, bytes_up=16_000, compute_ms=10)
    >>> slow, scheduler = Exchange(round_trip_ms=900, bytes_up=160_000), AdaptiveScheduler()
    >>> [scheduler.choose(seen).codec for seen in (fast, slow)]
    ['float32', 'int3:per=channel']
    """

    def __init__(self, ladder: Sequence[tuple[Choice, float, float]] = LADDER) -> None:
        self._ladder = [Rung(*rung) for rung in ladder]
        sizes = [rung.size for rung in self._ladder]
        if not sizes or sizes != sorted(sizes, reverse=True) or not sizes[-1] > 0:
            raise ValueError("Give the ladder's rungs positive sizes, from largest to smallest.")
        self.latency_ms, self.ms_per_byte = math.inf, 0.0
        self._timings: list[tuple[int, float]] = []  # bytes and round trip, on the present link
        self._work: list[tuple[float, float]] = []  # bytes and compute time, on the present rung
        self._rung, self._age = 0, 1  # the age counts exchanges since the last change
        self._dwell = DWELL

    def choose(self, seen: Exchange) -> Choice:
        size = seen.bytes_up + seen.bytes_down
        if size and 0 < seen.round_trip_ms < math.inf:
            self._estimate(size, seen.round_trip_ms, seen.compute_ms)
            self._age += 1
            if self._age > 1:  # the first one began before the change
                self._work = [*self._work[1 - WINDOW :], (size, seen.compute_ms)]
                self._move()
        return self._ladder[self._rung].choice

    def _estimate(self, size: int, round_trip_ms: float, compute_ms: float) -> None:
        expected = self.latency_ms + size * self.ms_per_byte + compute_ms
        surprise = (round_trip_ms + compute_ms) / expected
        # A single timing says nothing about a message of another size.
        is_news = len(self._timings) == 1 and not 1 / 4 <= size / self._timings[0][0] <= 4
        if not is_news and not 1 / SURPRISE < surprise < SURPRISE:
            self._timings, self._dwell = [], DWELL
        self._timings = [*self._timings[1 - WINDOW :], (size, round_trip_ms)]
        sizes, times = np.array(self._timings).T
        # Only messages of different sizes can tell latency from bandwidth.
        if sizes.max() > 4 * sizes.min():
            self.latency_ms = max(0.0, float(np.polyfit(sizes, times, 1)[1]))
        self.latency_ms = min(self.latency_ms, float(times.mean()))
        self.ms_per_byte = float((times.mean() - self.latency_ms) / sizes.mean())

    def _move(self) -> None:
        size, compute_ms = np.mean(self._work, axis=0).tolist()
        burden = size * self.ms_per_byte / max(self.latency_ms + compute_ms, 1e-9)
        here, last = self._rung, len(self._ladder) - 1

        def load(rung: int) -> float:
            """The share of that rung's tolerance that this link would use."""
            other = self._ladder[rung]
            return burden * other.size / self._ladder[here].size / other.tolerance

        if load(here) > (1 if len(self._timings) > DWELL else SURPRISE):  # few timings say little
            self._rung = next((rung for rung in range(here, last) if load(rung) <= 1), last)
            self._dwell *= BACK_OFF
        elif here and self._age > self._dwell and load(here - 1) < HEADROOM:
            self._rung -= 1
        if self._rung != here:
            # Start from a whole window of guesses, so that one large message cannot tip it.
            guess = size * self._ladder[self._rung].size / self._ladder[here].size
            self._work, self._age = [(guess, compute_ms)] * WINDOW, 0

    def state_dict(self) -> dict[str, Any]:
        """These keys are in stored checkpoints, so they stay if an attribute is renamed."""
        link = {"latency_ms": self.latency_ms, "ms_per_byte": self.ms_per_byte}
        seen = {"_timings": self._timings, "_work": self._work}
        return link | seen | {"_rung": self._rung, "_age": self._age, "_dwell": self._dwell}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latency_ms, self.ms_per_byte = state["latency_ms"], state["ms_per_byte"]
        self._timings, self._work = state["_timings"], state["_work"]
        self._rung, self._age, self._dwell = state["_rung"], state["_age"], state["_dwell"]
