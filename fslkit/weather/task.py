"""The rain task: each station is a client that forecasts its own next hours."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor, nn

from fslkit._support.held_out import phase_of
from fslkit._support.messages import unknown
from fslkit.settings import Settings
from fslkit.split import ClientData, Task
from fslkit.split.model.examples import Selection
from fslkit.weather import windows
from fslkit.weather.forecast import forecast, pooled, stored_normalisers
from fslkit.weather.model import MAX_LOG_AMOUNT, build_halves, loss_parts, read_outputs
from fslkit.weather.other_data import with_task_advice
from fslkit.weather.periods import OWN, Split, check_outlines, outlines, split_stations
from fslkit.weather.settings import READING
from fslkit.weather.stations import READINGS, data_credit, load_stations, stations_in
from fslkit.weather.stations.options import checked_options
from fslkit.weather.targets import pack_totals, rain_cutoff, unpack_totals

EVALUATION_WINDOWS = 512


def _by_station(dataset: Any, indices: np.ndarray) -> list[tuple[windows.Windows, np.ndarray]]:
    """A client may have been dealt the windows of several stations."""
    if isinstance(dataset, Selection):
        return [found for place in dataset.locate(indices) for found in _by_station(*place)]
    return [(dataset, indices)] if isinstance(dataset, windows.Windows) else []


class RainTask(Task):
    """Labels are rain totals in mm. Outputs are the logit of rain, and log1p of the amount."""

    builds_bottleneck = fixed_input_shape = _is_vetted = True
    step_columns: tuple[str, ...] = (
        *("Target", "Prediction", "RainFlag", "Loss", "RainProbability"),
        *("ClassificationLoss", "RegressionLoss"),
    )
    words = ("readings", "rain totals", "each reading's mean and spread")
    _client_word = "station"

    def __init__(self, settings: Settings) -> None:
        client, server = build_halves(settings)
        metrics = {"average_precision": self.average_precision, "roc_auc": self.roc_auc}
        super().__init__(client, server, {}, self.rain_loss, metrics, name="rain")
        self.settings, self.cutoff = settings, rain_cutoff(settings.rain_threshold)
        self.example = torch.zeros(2, settings.seq_len, client.lstm.input_size), torch.zeros(2)
        self.evaluation_batch_size = (
            max(1, EVALUATION_WINDOWS // settings.batch_size) * settings.batch_size
        )
        self.normalisers: dict[str, windows.Normaliser] = {}
        self.tests: list[windows.Windows] = []

    def rain_loss(self, outputs: Tensor, totals: Tensor) -> Tensor:
        settings = self.settings
        classification, regression = loss_parts(outputs, totals, settings)
        return (
            settings.classification_loss_weight * classification
            + settings.regression_loss_weight * regression
        )

    def _rainy(self, totals: Tensor) -> np.ndarray:
        """A ranking means nothing unless there are windows of both kinds."""
        rainy = (totals > self.cutoff).numpy()
        if rainy.all() or not rainy.any():
            raise ValueError(f"it {'always' if rainy.any() else 'never'} rains in these windows")
        return rainy

    def average_precision(self, outputs: Tensor, totals: Tensor) -> float:
        return average_precision_score(self._rainy(totals), read_outputs(outputs)[0].numpy())

    def roc_auc(self, outputs: Tensor, totals: Tensor) -> float:
        return roc_auc_score(self._rainy(totals), read_outputs(outputs)[0].numpy())

    def pack_labels(self, labels: Tensor) -> bytes:
        return pack_totals(labels.numpy(force=True))

    def unpack_labels(self, data: bytes, count: int) -> Tensor:
        return torch.from_numpy(unpack_totals(data, count))

    def log_columns(self, outputs: Tensor, labels: Tensor) -> dict[str, Any]:
        logit, log_amount = outputs.unbind(dim=1)
        amount = log_amount.clamp(0, MAX_LOG_AMOUNT).expm1()
        means = torch.stack([labels, amount, labels > self.cutoff, logit.sigmoid()]).mean(dim=1)
        names = [name for name in self.step_columns if name != "Loss"]
        return dict(zip(names, (*means, *loss_parts(outputs, labels, self.settings)), strict=True))

    def tabulate(self, predictions: Tensor, labels: Tensor) -> dict[str, Any]:
        probability, amount = read_outputs(predictions)
        target = labels.double().numpy().round(2)
        return {"rain_probability": probability.numpy(), "amount": amount.numpy(), "target": target}

    def classes(self, labels: Tensor) -> Tensor:
        return (labels > self.cutoff).long()

    def auxiliary_head(self) -> nn.Module:
        return nn.Linear(self.settings.bottleneck or self.settings.hidden_size, 2)

    def extras(self) -> dict[str, Tensor]:
        return {
            f"normaliser/{station}/{name}": tensor
            for station, normaliser in self.normalisers.items()
            for name, tensor in normaliser._asdict().items()
        }

    def load_extras(self, extras: dict[str, Tensor]) -> None:
        self.normalisers = stored_normalisers(extras)

    def read(self, data: Any, **options: Any) -> dict[str, Any]:
        """As the run read its own files, unless the caller or the file says otherwise."""
        run, asked = checked_options(**_reading(self.settings)), checked_options(**options)
        return stations_in(data, replace(asked, run=run, overridden=self.settings.overridden))

    def also_told(self) -> list[str]:
        told = {
            "periods": "the data's first and last month, and a hash of the dates that split it",
            "read_with": "the names of the options that it was read with",
        }
        return [told[key] for key in told if any(key in info for info in self.data_info)]

    def check_extras(self, extras: dict[str, Tensor]) -> None:
        """One bad normaliser would spoil the pooled one, which forecasts for every new station."""
        shape = (len(self.settings.features or READINGS),)
        parts = [
            part for own in stored_normalisers(extras).values() for part in own._asdict().items()
        ]
        if not 0 < len(parts) == len(extras) or not all(
            tensor.shape == shape
            and tensor.dtype == torch.float32
            and tensor.abs().max() <= self.settings.max_magnitude
            and ("std" not in name or tensor.min() > 0)
            for name, tensor in parts
        ):
            raise ValueError("its normaliser is malformed")

    def check_joining(self, joining: list[dict[str, Any]], present: list[dict[str, Any]]) -> None:
        """A server's check of one client's `data_info` against that of the others."""
        new, old = ({s["periods"] for s in sets if "periods" in s} for sets in (joining, present))
        check_outlines(new, old)

    def predict_table(self, name: str, data: pd.DataFrame, client: str | None) -> pd.DataFrame:
        """Normalised as station `client`, or as itself, or else as all stations together."""
        known = self.normalisers
        if not known:
            raise ValueError("The model file has no normaliser, because no client reported one.")
        if client is not None and client not in (*known, self._owner):
            raise ValueError(unknown("station", client, known))
        normaliser = known.get(client or name) or known.get(name) or pooled(list(known.values()))
        return forecast(
            nn.Sequential(self.client, self.server), normaliser, self.settings, name, data
        )

    def baselines(self) -> dict[str, float]:
        """AP of a constant forecast, and of taking the last hour's rain as the score."""
        tests = Selection(self.tests)
        return self._baselines_on(tests, np.arange(len(tests)))

    def _baselines_on(self, dataset: Any, indices: np.ndarray) -> dict[str, float]:
        rainy, last_hour = [], []
        for station, chosen in _by_station(dataset, indices):
            ends = station.ends[chosen]
            rainy += (station.totals.numpy()[ends] > self.cutoff).tolist()
            last_hour += np.nan_to_num(station.frame["rain"].to_numpy()[ends]).tolist()
        if all(rainy) or not any(rainy):
            return {}
        persistence = average_precision_score(rainy, last_hour)
        return {"no_skill": float(np.mean(rainy)), "persistence": float(persistence)}

    def _unit(self) -> str:
        hours = self.settings.seq_len + self.settings.horizon
        return f"one training window (an hour lies in many, {hours} or more, so is protected less)"

    def add_station(self, name: str, frame: pd.DataFrame, split: Split) -> None:
        settings = self.settings
        table = windows.readings(name, frame, settings)
        totals = windows.coming_rain(frame, settings.horizon)
        normalise = windows.fixed_normaliser if settings.dp_epsilon else windows.fit_normaliser
        self.normalisers[name] = normalise(table[split.is_training])
        shared = (
            name,
            frame,
            windows.model_inputs(table, self.normalisers[name]),
            torch.tensor(totals),
        )
        train, validation, test = (
            windows.Windows(*shared, e, settings.seq_len) for e in split.ends
        )
        self.clients = {**dict(self.clients), name: ClientData(train, validation, test)}
        self.tests.append(test)


def rain_task(settings: Settings) -> RainTask:
    """The task that `settings` describes. With `data` None it has no clients: a server's view.

    >>> task = rain_task(Settings(data="nyc"))
    >>> list(task.clients), task.clients["jfk"].train[0][0].shape
    (['jfk', 'laguardia', 'newark'], torch.Size([24, 10]))
    """
    features = READINGS if settings.features is None else settings.features
    for feature in features:
        if feature not in READINGS:
            raise ValueError(unknown("reading in features:", feature, READINGS))
    if not features or len(set(features)) < len(features):
        raise ValueError("Setting features must name at least one reading, and each only once.")
    task = RainTask(settings)
    if settings.data is None:
        return task
    try:
        stations = load_stations(settings.data, **_reading(settings))
    except (ValueError, FileNotFoundError) as error:
        raise with_task_advice(error, settings.data) from None
    _refuse_files_by_use(list(stations), settings)
    splits, decided = split_stations(stations, settings)
    if (settings.units or settings.timezone) and not settings.resume:
        stated = {s for frame in stations.values() for s in frame.attrs.get("overridden", [])}
        decided["overridden"] = sorted(stated)
    task.settings, task.decided = settings.model_copy(update=decided), decided
    credit, outline = data_credit(settings.data), outlines(stations, splits)
    for name, frame in stations.items():
        task.add_station(name, frame, splits[name])
        digest = hashlib.sha256(pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes())
        info = credit | {"name": name, "hash": digest.hexdigest(), "rows": len(frame)}
        if settings.test_from in (None, OWN):  # or else the server has chosen for all
            info["periods"] = outline[name]
        if options := [option for option, value in _reading(settings).items() if value]:
            info["read_with"] = " ".join(options)  # a server learns their names, and no values
        task.data_info.append(info)
        validation, test = splits[name].dates
        dates = f"Validation begins on {validation:%F %R} UTC, and the test on {test:%F %R} UTC."
        task.notes[name] = [*frame.attrs["report"], dates]
    return task


def _refuse_files_by_use(names: list[str], settings: Settings) -> None:
    """Each would be a station that trains. A lone name such as val_thorens is no sign of that."""
    uses = {phase_of(name): name for name in names}
    held_out = uses.get("test") or uses.get("validation")
    if "train" in uses and held_out and not settings.resume:
        raise ValueError(
            f"The data has {uses['train']} and {held_out}, but rain is held out by date. Put each "
            "station's hours in one file, and set validation_from and test_from."
        )


def _reading(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in READING}
