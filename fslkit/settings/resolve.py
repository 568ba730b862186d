"""From keywords, a TOML file and a preset to the settings of one run."""

import os
import tomllib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ConfigDict, ValidationError

from fslkit._support.files import read_text
from fslkit._support.messages import unknown
from fslkit.audio import settings as speech
from fslkit.images import settings as images
from fslkit.settings import names, own
from fslkit.settings.core import RATES, CoreSettings
from fslkit.settings.plugins import load_plugins
from fslkit.table import settings as table
from fslkit.text import settings as text
from fslkit.weather import settings as rain

MAX_FILE_MB = 1

PRESETS: dict[str, dict[str, Any]] = {
    "lean": {
        "bottleneck": 2,
        "head_size": 8,
        "codec": "int4:per=channel+entropy",
        "gradient_codec": "qsgd:levels=3+entropy",
        "sync_codec": "feedback+topk:ratio=0.05+sign",
    },
    "published": {
        "profiler": True,
        "scheduler": "threshold",
        "classification_loss_weight": 1.0,
        "regression_loss_weight": 1.0,
    },
    "textbook": {
        "optimizer": "sgd",
        "lr": 0.01,
        "lr_schedule": "constant",
        "clip_norm": 0.0,
        "local_epochs": 1,
        "weighting": "data",
        "reset_optimizer": True,
        "quorum": 1.0,
        "validate_every": 1,
        "keep": "last",
    },
}

# Each built-in task's settings, and the core's defaults that it replaces.
TASK_SETTINGS: dict[str, Any] = {
    "rain": rain.RainSettings,
    "speech": speech.SpeechSettings,
    "images": images.ImageSettings,
    "text": text.TextSettings,
    "table": table.TableSettings,
}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "speech": speech.DEFAULTS,
    "images": images.DEFAULTS,
    "text": text.DEFAULTS,
    "table": table.DEFAULTS,
}
# A task's own bundle, in place of the preset of that name.
TASK_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("images", "lean"): images.LEAN,
    ("text", "lean"): text.LEAN,
    ("table", "lean"): table.LEAN,
}
# Only activations travel, and no layer at the cut could learn. Other tasks take text's.
LEAN_IF_FROZEN = {"text": {"codec": "nearest:step=1.5"}, "speech": {"codec": "dct+zstd"}}
# The defaults under `dp_epsilon`: no score chooses the weights, and only examples are clipped.
PRIVATE = {"keep": "last", "clip_norm": 0.0}
# The defaults of `serve`: a real client may be slow for a long time, so nobody waits for the last.
SERVED = {"quorum": 0.5}
STATION_READING = rain.READING
READING = (*STATION_READING, *text.READING, *table.READING)  # how to read one's own files
# What a client that joins sets for itself. The server sets the rest.
JOIN_SETTINGS = (
    "data",
    *READING,
    "plugins",
    "device",
    "precision",
    "threads",
    "join_timeout",
)
# Settings that are gone, and that stored files still name.
RETIRED = ("count_frames",)
SAMPLE_TASKS = {"fashion": "images", "banking": "text"} | dict.fromkeys(table.SAMPLES, "table")

Config = str | os.PathLike[str] | None


class Settings(
    table.TableSettings,
    text.TextSettings,
    images.ImageSettings,
    speech.SpeechSettings,
    rain.RainSettings,
    CoreSettings,
):
    """The settings of one run. Build it with `resolve_settings`, which applies presets.

    >>> Settings(epochs="3").epochs
    3
    """


class _WithOwn(Settings):
    """With those that a user's task, method, scheduler or rule declares."""

    model_config = ConfigDict(extra="allow")


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a TOML file as editors save it: UTF-8 with or without a mark, or UTF-16.

    >>> from pathlib import Path
    >>> _ = Path("run.toml").write_text("epochs = 3", encoding="utf-16")
    >>> read_toml("run.toml")
    {'epochs': 3}
    """
    content = read_text(path, MAX_FILE_MB, "It cannot be a settings file.")
    try:
        return tomllib.loads(content.replace("\r\n", "\n").replace("\r", "\n"))
    except tomllib.TOMLDecodeError as error:
        hint = (
            " It has no-break spaces, as from a web page: retype them." if "\xa0" in content else ""
        )
        raise ValueError(f"{path} is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a settings file.") from None


def resolve_settings(config: Config = None, **explicit: Any) -> Settings:
    """Combine default < preset < the TOML file `config` < `explicit`. None means unset.

    `plugins` are run if a setting or a name is not known without them.

    >>> settings = resolve_settings(preset="lean", bottleneck=4)
    >>> settings.bottleneck, settings.head_size
    (4, 8)
    >>> def my_task(width: int = 8): ...
    >>> resolve_settings(task=my_task, width="16").width
    16
    """
    return resolve_under({}, config, explicit)


def resolve_under(usual: Mapping[str, Any], config: Config, explicit: dict[str, Any]) -> Settings:
    """As `resolve_settings`, with `usual` in place of some defaults."""
    given, sources = _gathered(config, explicit)
    if sources.keys() - Settings.model_fields.keys() or not names.are_known(given):
        load_plugins(_plugins(given, sources))
    return _resolved(given, sources, usual)


def start_settings(
    config: Config,
    explicit: dict[str, Any],
    usual: Mapping[str, Any] | None = None,
    inherit: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> tuple[Settings, dict[str, str]]:
    """For a run that starts now: its settings, and the hashes of its plugins, which have run.

    `usual` replaces defaults. `inherit` adds to what is given, for a run that resumes.
    """
    given, sources = _gathered(config, explicit)
    hashes = load_plugins(_plugins(given, sources))
    if inherit:
        given = inherit(given) | given
    return _resolved(given, dict.fromkeys(given, "") | sources, usual), hashes


def setting_names(config: Config, explicit: dict[str, Any]) -> set[str]:
    """The names that such a run would take. Its plugins are run, since they may declare some."""
    given, sources = _gathered(config, explicit)
    load_plugins(_plugins(given, sources))
    return _names(given)


def _names(given: dict[str, Any]) -> set[str]:
    return {*Settings.model_fields, *own.declared_by(given), *own.declared_by_any()}


def restored_settings(stored: dict[str, Any]) -> Settings:
    """From what `to_dict` gave. Settings of a user's own code are checked when that is built."""
    stored = _without_retired(stored)
    theirs = set(stored) - set(Settings.model_fields)
    if str(stored.get("task", "rain")) not in TASK_SETTINGS:
        theirs = set(stored) - set(CoreSettings.model_fields)
    ours = {name: value for name, value in stored.items() if name not in theirs}
    return _joined(Settings(**ours), {name: stored[name] for name in stored if name in theirs})


def _gathered(config: Config, explicit: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """What is given, and for each name the words that say where."""
    from_file = _without_retired(read_toml(config)) if config is not None else {}
    if "grid" in from_file or "variants" in from_file:
        raise ValueError(f"{config} is a sweep. Run it with: fslkit sweep {config}")
    if config is not None and not from_file:
        warnings.warn(f"{config} holds no settings.", stacklevel=1)
    keywords = {name: value for name, value in explicit.items() if value is not None}
    sources = dict.fromkeys(explicit, "") | dict.fromkeys(from_file, f"{config}: ")
    return from_file | keywords, sources | dict.fromkeys(keywords, "")


def _without_retired(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in RETIRED}


def _plugins(given: dict[str, Any], sources: dict[str, str]) -> list[str]:
    return _checked({"plugins": given.get("plugins", [])}, sources).plugins


def _resolved(
    given: dict[str, Any], sources: dict[str, str], usual: Mapping[str, Any] | None = None
) -> Settings:
    anyones = _names(given)
    for name in sources.keys() - anyones:
        hint = " If a plugin declared it, give plugins again." if given.get("resume") else ""
        raise ValueError(sources[name] + unknown("setting", name, anyones, listing=False) + hint)
    if (preset := given.get("preset")) == "none":
        preset = given["preset"] = None
    if preset is not None and str(preset) not in PRESETS:
        raise ValueError(unknown("preset", preset, PRESETS))
    if "task" not in given and speech.is_speech(given.get("data")):
        given["task"] = "speech"
    if "task" not in given and isinstance(data := given.get("data"), str) and data in SAMPLE_TASKS:
        given["task"] = SAMPLE_TASKS[data]
    if isinstance(method := given.get("method"), str) and method not in names.known("method"):
        raise ValueError(sources["method"] + names.unknown_name("method", method))
    defaults = TASK_DEFAULTS.get(str(given.get("task")), {}) | own.defaults(given)
    if given.get("task") == "text" and "lora_rank" in given:
        defaults |= text.rates_for(_checked({"lora_rank": given["lora_rank"]}, sources))
    if given.get("task") == "table":
        defaults |= table.defaults_for(given)
    bundle = TASK_PRESETS.get((str(given.get("task")), str(preset)), PRESETS.get(str(preset), {}))
    if preset == "lean" and given.get("method") == "frozen":
        bundle = LEAN_IF_FROZEN.get(str(given.get("task")), LEAN_IF_FROZEN["text"])
    values = _layered(defaults, dict(usual or {}), bundle, given)
    if values.get("dp_epsilon", "off") != "off":
        values = PRIVATE | values
    declared = own.declared_by(given)
    theirs = {n: v for n, v in values.items() if n in declared or n not in Settings.model_fields}
    for name in theirs.keys() & declared.keys():
        theirs[name] = own.converted(declared[name], theirs[name], sources.get(name, ""))
    ours = {name: value for name, value in values.items() if name not in theirs}
    return _joined(_checked(ours, sources), theirs)


def _layered(*layers: dict[str, Any]) -> dict[str, Any]:
    """A later layer also replaces what an earlier one says under another name."""
    values: dict[str, Any] = {}
    for layer in layers:
        replaced = RATES * ("lr" in layer) + ("local_epochs",) * ("local_steps" in layer)
        values = {name: values[name] for name in values if name not in replaced} | layer
    return values


def _checked(values: dict[str, Any], sources: dict[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise ValueError(sources.get(name, "") + own.complaint(name, error)) from None


def _joined(settings: Settings, theirs: dict[str, Any]) -> Settings:
    if theirs.keys() - Settings.model_fields.keys():
        settings = _WithOwn.model_construct(**dict(settings))
    return settings.model_copy(update=theirs)
