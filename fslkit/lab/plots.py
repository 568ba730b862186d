"""The standard pictures: of a run, of several side by side, of a partition, and of the cuts."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from fslkit._support.messages import require
from fslkit.lab.style import COLOURS, PLAIN, ROLES, figure_output, publish

if TYPE_CHECKING:
    import pandas as pd

REDRAW_SECONDS = 1.0  # drawing takes a tenth of a second away from training
MOST_WRITTEN = 200  # cells of a partition's picture that have room for their number
CUT_PANELS = {
    "client_memory": ("A client's peak memory", "B"),
    "client_flops": ("A client's arithmetic in a step", "FLOP"),
    "step_bytes": ("Bytes in a step", "B"),
    "round_seconds": ("The time of a round", "s"),
}


def _curves(loss: Axes, score: Axes, history: pd.DataFrame, untrained: float | None = None) -> None:
    loss.plot(history["epoch"], history["loss"], marker=".")
    loss.set(title="Training loss", xlabel="epoch", ylabel="mean loss")
    if len(history) and history["loss"].isna().all():  # as under dp_epsilon
        loss.set(title="No training loss was reported", yticks=[])
    validated = history.dropna(subset="validation_score")
    score.set(title="Validation score", xlabel="epoch", ylabel="score")
    if len(validated) or "test_score" not in history:
        points = dict(zip(validated["epoch"], validated["validation_score"], strict=True))
        if untrained is not None:
            points = {0: untrained} | points
            score.annotate("untrained", (0, untrained), (8, 0), textcoords="offset points")
        score.plot(*zip(*points.items(), strict=True), ".-", c=COLOURS["green"], label="validation")
    if "test_score" in history:
        tested = history.dropna(subset="test_score")
        score.plot(tested["epoch"], tested["test_score"], ".-", color="black", label="test")
        score.set(title="Score", xlabel="epoch (a round, where rho is 1)")
        score.legend()
    score.sharex(loss)
    loss.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _baselines(axes: Axes, scores: dict[str, float]) -> None:
    for name, value in scores.items():
        axes.axhline(value, color=ROLES["baseline"], linestyle="--")
        place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        axes.text(0.99, value, name.replace("_", " "), place, color=ROLES["baseline"])
    if scores:
        axes.set_ylim(bottom=0)


def _traffic(axes: Axes, bytes_by_kind: dict[str, int]) -> None:
    size = EngFormatter(unit="B", places=1)
    kinds = sorted(bytes_by_kind, key=bytes_by_kind.__getitem__)
    counts = [bytes_by_kind[kind] for kind in kinds]
    axes.bar_label(axes.barh(kinds, counts), [size(count) for count in counts], padding=3)
    axes.set(title=f"{size(sum(counts))} on the wire", xlabel="bytes, both directions")
    axes.set_xlim(0, 1.3 * max([*counts, 1]))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.grid(False, axis="y")


def _precision_recall(axes: Axes, rained: pd.Series, probability: pd.Series) -> None:
    from sklearn.metrics import average_precision_score, precision_recall_curve

    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    if rained.all() or not rained.any():
        axes.set_title(f"{'Only' if rained.any() else 'No'} rain in the test windows")
        return
    precision, recall, _ = precision_recall_curve(rained, probability)
    axes.plot(recall, precision, drawstyle="steps-post", label="model")
    axes.axhline(rained.mean(), color=COLOURS["grey"], linestyle="--", label="no skill")
    axes.set_title(f"Test average precision {average_precision_score(rained, probability):.3f}")
    axes.legend(loc="upper right")


def plot_run(run: Any) -> Figure:
    """Draw a run's loss, validation score and bytes, and for rain its precision and recall.

    >>> import fslkit
    >>> plot_run(fslkit.train(epochs=1)).savefig("run.png")
    """
    with matplotlib.rc_context(PLAIN):
        figure = Figure(figsize=(9, 6))
        (loss, score), (traffic, skill) = figure.subplots(2, 2)
        _curves(loss, score, run.history, run.summary.get("untrained_validation_score"))
        _baselines(score, run.summary.get("validation_baselines", {}))
        _traffic(traffic, run.summary["bytes_by_kind"])
        if "rain_probability" in run.predictions:
            rained = run.predictions["target"].round(2) > run.settings.rain_threshold
            _precision_recall(skill, rained, run.predictions["rain_probability"])
        else:
            skill.remove()
    return figure


class LiveLoss:
    """A plot that grows during training: `fslkit.train(progress=lab.LiveLoss())`.

    >>> import fslkit
    >>> run = fslkit.train(epochs=1, progress=LiveLoss("The loss, as it falls."))
    """

    def __init__(self, alt: str = "Training loss and validation score by epoch.") -> None:
        self._alt = alt
        self._display_id = uuid.uuid4().hex
        self._drawn_at: float | None = None
        self._undrawn: pd.DataFrame | None = None

    def __call__(self, history: pd.DataFrame) -> None:
        shell = require("IPython", "lab").get_ipython()
        if shell is None:
            return  # a script has nowhere to draw
        if self._undrawn is None:
            shell.events.register("post_execute", self._draw)  # so that the last epochs appear
        self._undrawn = history
        if self._drawn_at is None or time.monotonic() - self._drawn_at > REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        require("IPython", "lab").get_ipython().events.unregister("post_execute", self._draw)
        with matplotlib.rc_context(PLAIN):
            figure = Figure(figsize=(7.5, 2.8))
            loss, score = figure.subplots(1, 2)
            _curves(loss, score, self._undrawn)
            output = figure_output(figure, self._alt)
        publish(*output, display_id=self._display_id, update=self._drawn_at is not None)
        self._drawn_at, self._undrawn = time.monotonic(), None


def class_counts(**settings: Any) -> pd.DataFrame:
    """The training examples that `fslkit.train(**settings)` would give each client, by class.

    >>> counts = class_counts(task="images", clients=5, partition="labels", labels_per_client=2)
    >>> counts.shape, (counts > 0).sum(axis=1).tolist()
    ((5, 10), [2, 2, 2, 2, 2])
    """
    import pandas as pd

    from fslkit.settings.resolve import start_settings
    from fslkit.split.model.examples import Selection, size
    from fslkit.split.model.partitions import classes_of
    from fslkit.split.plan import make_plan

    plan = make_plan(start_settings(settings.pop("config", None), settings)[0])
    parts = {name: data.train for name, data in plan.clients.items()}
    owners = pd.Series(list(parts), name="client").repeat([size(own) for own in parts.values()])
    classes = classes_of(plan.task, Selection(list(parts.values())))
    counts = pd.crosstab(owners.to_numpy(), classes, rownames=["client"], colnames=["class"])
    return counts.loc[list(parts)].rename(columns=dict(enumerate(plan.task.class_names)))


def plot_partition(counts: pd.DataFrame, axes: Any = None) -> Figure:
    """Draw a table of `class_counts`, in a new figure or on `axes`.

    >>> plot_partition(class_counts(task="images", partition="dirichlet")).savefig("who.png")
    """
    with matplotlib.rc_context(PLAIN):
        is_alone, axes = axes is None, axes or Figure(figsize=(7.5, 4)).subplots()
        image = axes.imshow(counts, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        for axis, names in ((axes.yaxis, counts.index), (axes.xaxis, counts.columns)):
            places = range(0, len(names), len(names) // 25 + 1)
            axis.set_ticks(places, [str(names[place]) for place in places], parse_math=False)
        axes.tick_params(axis="x", labelrotation=90 * (max(map(len, map(str, counts))) > 2))
        axes.set(title="Training examples that each client holds", xlabel="class", ylabel="client")
        axes.grid(False)
        axes.figure.colorbar(image, ax=axes)
        if is_alone and counts.size <= MOST_WRITTEN:
            for row, column in zip(*counts.to_numpy().nonzero(), strict=True):
                count = counts.iat[row, column]
                colour = "white" if image.norm(count) > 0.6 else "black"
                axes.text(column, row, count, ha="center", va="center", size=8, color=colour)
    return axes.figure


def plot_curves(runs: Mapping[str, Any], target: float | None = None) -> Figure:
    """Draw runs' scores by round, by bytes and by simulated time, with a line at `target`.

    A list of runs, such as one for each seed, is drawn as its mean and range. The score is the
    test's where every task has a test set, and else the validation's.

    >>> import fslkit
    >>> runs = {name: fslkit.train(method=name, epochs=4) for name in ("splitfed", "fedavg")}
    >>> plot_curves(runs, target=0.3).savefig("curves.png")
    """
    import pandas as pd

    groups = {name: own if isinstance(own, Sequence) else [own] for name, own in runs.items()}
    every = [run for group in groups.values() for run in group]
    if not every:
        raise ValueError('Give runs by name, as in {"fedavg": run}.')
    phase = "test" if all("test_score" in run.history for run in every) else "validation"
    is_round = all(run.settings.rho == 1 for run in every)
    across = {
        "epoch": "round (an epoch, in fslkit)" if is_round else "epoch (a round is rho of them)",
        "bytes": "bytes, both directions",
        "simulated_seconds": "simulated seconds",
    }
    with matplotlib.rc_context(PLAIN):
        figure = Figure(figsize=(9.5, 3.4))
        panels = figure.subplots(1, 3, sharey=True)
        for number, group in enumerate(groups.values()):
            rows = pd.concat(run.history for run in group).dropna(subset=f"{phase}_score")
            by_epoch = rows.assign(bytes=rows["bytes_up"] + rows["bytes_down"]).groupby("epoch")
            means, scores = by_epoch.mean().reset_index(), by_epoch[f"{phase}_score"]
            for axes, column in zip(panels, across, strict=True):
                style = ".-" if number < len(COLOURS) - 1 else ".--"  # the colours repeat
                [line] = axes.plot(means[column], scores.mean(), style, color=f"C{number}")
                band = means[column], scores.min(), scores.max()
                axes.fill_between(*band, color=line.get_color(), alpha=0.15, linewidth=0)
        figure.legend(list(panels[0].lines), list(groups), loc="outside right center")
        for axes, label in zip(panels, across.values(), strict=True):
            axes.set_xlabel(label)
            if target is not None:
                axes.axhline(target, color=COLOURS["grey"], linestyle=":")
        panels[0].set_ylabel(f"{phase} {every[0].summary.get('metric', 'score')}".replace("_", " "))
        panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        panels[1].set_xscale("log")
        fewest, most = panels[1].get_xlim()
        if most < 100 * fewest:  # powers of ten alone might leave a single label
            panels[1].xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panels[1].xaxis.set_major_formatter(EngFormatter(unit="B"))
        panels[1].tick_params(which="minor", labelbottom=False)
    return figure


def plot_cuts(table: pd.DataFrame) -> Figure:
    """Draw each cost in a table of `fslkit.cuts` against the cut, with a line for `fedavg`.

    >>> import fslkit
    >>> plot_cuts(fslkit.cuts(task="images", link="lte")).savefig("cuts.png")
    """
    cuts = table.drop("fedavg")
    with matplotlib.rc_context(PLAIN):
        figure = Figure(figsize=(7.5, 5))
        panels = figure.subplots(2, 2, sharex=True)
        for axes, (column, (title, unit)) in zip(panels.flat, CUT_PANELS.items(), strict=True):
            bars = axes.bar(range(len(cuts)), cuts[column])
            line = axes.axhline(table.at["fedavg", column], color=ROLES["baseline"], linestyle="--")
            line.set_clip_on(False)  # it sends nothing in a step
            axes.set_xticks(range(len(cuts)), map(str, cuts.index))
            axes.yaxis.set_major_formatter(EngFormatter(unit))
            axes.xaxis.grid(False)
            axes.set_title(title)
        figure.supxlabel("cut", size=10)
        figure.legend([bars, line], ["split", "fedavg"], loc="outside upper right", ncols=2)
    return figure
