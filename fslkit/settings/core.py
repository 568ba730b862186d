"""The settings that every run has, whatever its task."""

import datetime
import os
from collections.abc import Mapping
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from fslkit.settings import protocols
from fslkit.settings.names import BUILT_IN

RATES = ("client_lr", "server_lr")


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class CoreSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    preset: str | None = _setting(None, "A bundle of settings: lean, published or textbook.")
    task: protocols.TaskSpec = _setting(
        "rain", "rain, speech, images, text, table, a registered name, or a Task."
    )
    data: protocols.DataSpec = _setting(
        "nyc", "A sample's name, a file, a folder, or a dict of DataFrames."
    )
    seed: int = _setting(0, "The same seed gives the same weights.", ge=0, lt=2**63)
    out: str | None = _setting(None, "The run folder. Unset: a new folder under runs/.")
    overwrite: bool = _setting(False, "Replace the run that is already in `out`.")
    resume: bool = _setting(False, "Continue the run in `out` from its last checkpoint.")

    clients: int | None = _setting(None, "Deal the data out to this many clients.", ge=1, le=10_000)
    partition: Literal["even", "dirichlet", "labels", "sizes", "columns"] | None = _setting(
        None,
        "How `clients` deals the data; columns is vertical. Unset: evenly, unless the data has "
        "that many clients.",
    )
    dirichlet_alpha: float = _setting(0.5, "Smaller gives a stronger skew.", gt=0)
    labels_per_client: int = _setting(2, "Classes on a client, under partition labels.", ge=1)

    combine: Literal["concat", "sum", "mean"] = _setting(
        "concat", "Vertical: how the server joins the parties' activations."
    )
    party_dropout: float = _setting(
        0.0, "Vertical: the chance that training hides a party from a row.", ge=0, lt=1
    )

    bottleneck: int | None = _setting(None, "Width of a learned narrow layer at the cut.", ge=1)
    init_from: str | None = _setting(None, "Start from this run's or model file's weights.")

    method: protocols.MethodSpec = _setting(
        "splitfed", f"{', '.join(BUILT_IN['method'])}, a registered name, or a Method."
    )
    batch_size: int = _setting(64, "Examples in a step.", ge=1, le=1_000_000)
    local_steps: int = _setting(10, "Steps on every client in an epoch.", ge=1, le=1_000_000)
    local_epochs: int | None = _setting(
        None, "Passes over a client's data in an epoch, in place of `local_steps`.", ge=1, le=10_000
    )
    local_updates: int = _setting(1, "Steps that each end takes on one exchange.", ge=1, le=1000)
    in_flight: int = _setting(
        1, "Batches that a client may have sent without having their gradients.", ge=1, le=100
    )
    epochs: int = _setting(
        20, "Epochs to train. With rho 1, each is what papers call a round.", ge=1, le=1_000_000
    )
    rho: int = _setting(1, "Epochs between weight averagings.", ge=1, le=1_000_000)
    optimizer: protocols.OptimizerSpec = _setting(
        "adam", "adam, adamw, sgd, or a function (parameters, lr). For both halves."
    )
    lr: float | None = _setting(None, "Sets `client_lr` and `server_lr`, unless given.", ge=0)
    client_lr: float = _setting(1e-2, "Learning rate of the client's half.", ge=0)
    server_lr: float = _setting(5e-3, "Learning rate of the server's half.", ge=0)
    lr_schedule: Literal["cosine", "constant"] = _setting("cosine", "Changes once an epoch.")
    momentum: float = _setting(0.0, "SGD's momentum.", ge=0, lt=1)
    reset_optimizer: bool = _setting(False, "Averaged layers start each round with a new one.")
    weight_decay: float = _setting(0.0, "The optimiser's weight decay.", ge=0)
    clip_norm: float = _setting(1.0, "Limit of the client half's gradient norm; 0 is off.", ge=0)
    proximal_mu: float = _setting(0.0, "Pulls clients towards the last average.", ge=0)
    clients_per_round: int | None = _setting(None, "Clients sampled in each round.", ge=1)
    buffer_size: int | None = _setting(
        None,
        "Asynchronous: nobody waits, and an epoch ends with every so many uploads.",
        ge=1,
        le=10_000,
    )
    personal: list[str] | None = _setting(
        None, "Layers that are never averaged: head, norm, or the names of modules."
    )
    weighting: Literal["data", "steps", "equal"] = _setting(
        "data",
        "In an average, a client counts by the examples that it holds, trained on, or as one.",
    )
    averaging: protocols.RuleSpec = _setting(
        "mean", f"{', '.join(BUILT_IN['averaging'])}, a registered name, or a rule."
    )
    averaging_lr: float | None = _setting(
        None, "The server's rate. Unset: 1 for fedavgm, 0.01 for fedadam.", gt=0
    )
    averaging_momentum: float = _setting(0.9, "For fedavgm and fedadam.", ge=0, lt=1)
    trim_ratio: float = _setting(
        0.1, "The share of clients that trimmed_mean drops at each end, rounded up.", ge=0, lt=0.5
    )
    validate_every: int = _setting(2, "Epochs between validations; the last has one too.", ge=1)
    validation_windows: int = _setting(512, "Examples on which each client validates.", ge=1)
    patience: int | None = _setting(None, "Stop after this many epochs with no gain.", ge=1)
    keep: Literal["best", "last"] = _setting("best", "The weights: best in validation, or last.")

    dp_epsilon: float | None = _setting(
        None, "Train with DP-SGD, within this ε for each client's whole run.", gt=0, le=1e6
    )
    dp_delta: float | None = _setting(
        None, "Its δ. Unset: 1e-5, or 0.1 over the count of examples if that is less.", gt=0, lt=1
    )
    # Any lower, and a gradient's squares could round to 0 before they were clipped.
    dp_clip: float = _setting(
        1.0, "Under `dp_epsilon`, the bound on an example's gradient.", ge=1e-10
    )
    dp_seed: int | None = _setting(
        None, "Repeatable noise and samples. The run then has no guarantee.", ge=0, lt=2**63
    )

    codec: protocols.CodecSpec = _setting(
        "float32", "The codec for activations: a name or an object."
    )
    gradient_codec: protocols.CodecSpec = _setting(
        None, "The codec for gradients. Unset: as `codec`."
    )
    sync_codec: protocols.CodecSpec = _setting("float32", "The codec for weight updates.")
    topk_ratio: float = _setting(0.125, "The share of values that top-k keeps.", gt=0, le=1)

    link: protocols.LinkSpec = _setting(
        "none", "A profile, a CSV trace, or a list or dict with one per client."
    )
    real_time: bool = _setting(False, "Sleep through the link's delays.")
    client_gflops: PositiveFloat | list[PositiveFloat] | dict[str, PositiveFloat] = _setting(
        10.0, "A client's speed on the virtual clock, or a list or dict with one per client."
    )
    server_gflops: float = _setting(100.0, "The server's speed on the virtual clock.", gt=0)
    scheduler: protocols.SchedulerSpec = _setting(
        "off", "off, threshold, adaptive, a registered name, or an object."
    )
    profiler: bool = _setting(False, "Clients report a generated latency.")
    profiler_base_ms: float = _setting(2.0, "The generated latency's base.", ge=0)
    profiler_offsets_ms: list[float] = _setting([0.0, 5.0, 12.0], "Added by client, in turn.")
    profiler_jitter_ms: float = _setting(1.0, "Standard deviation of its jitter.", ge=0)
    profiler_burst_every: int = _setting(50, "Steps between its bursts; 0 is none.", ge=0)
    profiler_burst_ms: float = _setting(10.0, "The height of a burst.", ge=0)
    profiler_sleep_fraction: float = _setting(0.0, "The share of it that a client sleeps.", ge=0)

    quorum: float = _setting(
        1.0, "The share of clients that can close a round. Under serve: 0.5.", gt=0, le=1
    )
    grace_seconds: float = _setting(5.0, "How long a quorum waits for the rest.", ge=0)
    client_timeout: float = _setting(30.0, "Seconds of silence that drop a client.", gt=0)
    join_timeout: float = _setting(300.0, "Seconds that a server waits for clients.", gt=0)
    checkpoint_seconds: float = _setting(
        30.0, "Wall time between a simulation's checkpoints.", ge=0
    )
    max_kept_mb: int = _setting(
        2000, "Of coded activations that a server keeps, under frozen.", ge=1
    )
    max_magnitude: float = _setting(1e6, "Larger activations and updates are refused.", gt=0)

    engine: Literal["threads", "processes", "ray"] = _setting("threads", "What hosts the clients.")
    ray_address: str | None = _setting(None, "A Ray cluster. Unset: start one on this machine.")
    device: str | None = _setting(None, "cpu, cuda or cuda:N. Unset: CUDA if present.")
    precision: Literal["float32", "bfloat16"] | None = _setting(
        None, "Of training's arithmetic. Unset: bfloat16 on CUDA, where that is sound."
    )
    threads: int | None = _setting(None, "Cores to use. Unset: those available, up to 8.", ge=1)
    plugins: list[str] = _setting([], "Python files that register tasks, methods and the like.")
    record: int = _setting(0, "Keep this many activations, labels, gradients and updates.", ge=0)
    tensorboard: bool = _setting(False, "Log the history to the run folder's tensorboard/.")
    log_step_details: bool = _setting(False, "Print a line for each step.")

    @model_validator(mode="before")
    @classmethod
    def _one_rate(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("lr") is not None:
            return dict.fromkeys(RATES, values["lr"]) | values
        return values

    @field_validator("optimizer")
    @classmethod
    def _known_optimizer(cls, value: Any) -> Any:
        is_own = callable(value) or str(value).startswith("<")  # as a run folder stores it
        if not is_own and value not in ("adam", "adamw", "sgd"):
            raise ValueError("should be 'adam', 'adamw', 'sgd', or a function (parameters, lr)")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _plain(cls, value: Any, info: Any) -> Any:
        """Accept the spellings that Python, TOML and flags each make natural."""
        if isinstance(value, bool) and info.field_name == "scheduler":
            return "threshold" if value else "off"
        if info.field_name == "data" and isinstance(value, str) and not value.strip():
            raise ValueError("should name a sample, a file or a folder")
        if info.field_name in ("patience", "dp_epsilon") and value == "off":
            return None
        if isinstance(value, bool) and cls.model_fields[info.field_name].annotation is not bool:
            raise ValueError("should not be true or false")
        if info.field_name in ("plugins", "features", "personal") and isinstance(
            value, str | os.PathLike
        ):
            value = [part.strip() for part in os.fspath(value).split(",")]
        if isinstance(value, list | tuple):
            return [os.fspath(v) if isinstance(v, os.PathLike) else v for v in value]
        if isinstance(value, datetime.date):
            return value.isoformat()
        if info.field_name == "device" and value is not None:
            return str(value)
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def to_dict(self) -> dict[str, Any]:
        """The settings that are set, as plain values. An object appears as `<its name>`."""
        return {name: _storable(value) for name, value in self if value is not None}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())


def _storable(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def names_an_object(stored: Any) -> bool:
    """Whether a value of `to_dict` stands for a Python object, which a file cannot bring back."""
    if isinstance(stored, dict | list):
        return any(map(names_an_object, stored.values() if isinstance(stored, dict) else stored))
    return isinstance(stored, str) and stored.startswith("<")
