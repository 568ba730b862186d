"""Scoring predictions by a task's metrics, whose names must not meet the summary's own."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from fslkit.split.model.examples import join_batches
from fslkit.split.model.task import Task

T = TypeVar("T")
Scored = tuple[float | None, float, int]  # a score, a loss, and the count of examples

# What summary.json holds besides a task's metrics. A test keeps this complete.
SUMMARY_KEYS = {
    *("metric", "undefined", "test_score", "test_score_without_codec", "test_loss", "baselines"),
    *("test_score_by_client", "validation_score", "best_epoch", "weights_hash", "epochs"),
    *("clients", "windows", "client_flops", "train_seconds", "simulated_seconds", "bytes_total"),
    *("bytes_up", "bytes_down", "bytes_by_kind", "bytes_by_client", "bytes_by_client_and_kind"),
    *("bytes_reporting", "rounds", "partial_rounds", "stale_updates", "events", "test_codecs"),
    *("untested_clients", "notes", "plugins", "format_version", "higher_is_better"),
    *("untrained_validation_score", "validation_baselines", "flops_by_client"),
    *("personal_test_score", "test_score_without_party", "matching", "stacked"),
}


def own_name(name: str, ours: Container[str]) -> str:
    return f"own_{name}" if name in ours else name


def beside(own: Mapping[str, T], ours: Container[str]) -> dict[str, T]:
    return {own_name(name, ours): value for name, value in own.items()}


@dataclass
class Tally:
    """The predictions, labels and loss of an evaluation's batches so far."""

    predictions: list[Tensor] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)
    loss_sum: float = 0.0
    count: int = 0

    @property
    def loss(self) -> float:
        return self.loss_sum / self.count if self.count else math.nan

    def add(self, predictions: Any, labels: Tensor, loss: float) -> None:
        if not isinstance(predictions, Tensor):
            raise ValueError(
                f"The server's half returns a {type(predictions).__name__}, and metrics need a "
                "tensor. Return one, or choose one in your Task's predict method."
            )
        self.predictions.append(predictions.cpu())
        self.labels.append(labels.cpu())
        self.loss_sum, self.count = self.loss_sum + loss * len(labels), self.count + len(labels)


def combine(scores: Iterable[Scored]) -> tuple[float | None, float | None]:
    """The clients' mean score and loss, weighted by examples. Undefined ones are left out."""
    rows: list[Any] = [row for row in scores if row[2]]

    def mean(column: int) -> float | None:
        pairs = [(row[column], row[2]) for row in rows]
        defined = [(value, n) for value, n in pairs if value is not None and math.isfinite(value)]
        return sum(v * n for v, n in defined) / sum(n for _, n in defined) if defined else None

    return mean(0), mean(1)


def scored(task: Task, tally: Tally) -> Scored:
    return score(task, tally), tally.loss, tally.count


def score(task: Task, tally: Tally) -> float | None:
    """The first metric, or the loss for a task with no metrics."""
    if not tally.count or not task.metrics:
        return tally.loss if tally.count else None
    columns = join_batches(tally.predictions), join_batches(tally.labels)
    return next(iter(measure(task, *columns, _metrics(task)[:1])[0].values()), None)


def _metrics(task: Task) -> list[tuple[str, Any]]:
    if isinstance(task.metrics, Mapping):
        return list(task.metrics.items())
    return [(getattr(task.metrics, "__name__", "score"), task.metrics)] if task.metrics else []


def metric_names(task: Task) -> list[str]:
    return [own_name(name, SUMMARY_KEYS) for name, _ in _metrics(task)]


def measure(
    task: Task, predictions: Tensor, labels: Tensor, metrics: list[tuple[str, Any]] | None = None
) -> tuple[dict[str, float | None], dict[str, str]]:
    values: dict[str, float | None] = {}
    reasons: dict[str, str] = {}
    for name, metric in metrics or _metrics(task):
        try:
            result = metric(predictions, labels)
        except ValueError as error:
            result, reasons[name] = math.nan, str(error)
        for key, value in (result if isinstance(result, Mapping) else {name: result}).items():
            defined = value is not None and math.isfinite(value)
            values[key] = float(value) if defined else None
            if not defined:
                reasons.setdefault(key, "the metric is undefined on these examples")
    return beside(values, SUMMARY_KEYS), beside(reasons, SUMMARY_KEYS)
