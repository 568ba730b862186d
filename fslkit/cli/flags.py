"""A flag for every setting."""

from __future__ import annotations

import argparse
import ast
import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fslkit._support.messages import OUR_NAME
from fslkit.settings import Settings, own, protocols, read_toml
from fslkit.settings.core import CoreSettings
from fslkit.settings.plugins import load_plugins

PER_CLIENT = ("link", "client_gflops", "cut")
AS_JSON = ("table_columns",)
LISTS = ("features", "personal")


def with_settings(*, only: tuple[str, ...] = (), but: tuple[str, ...] = ()) -> Callable[..., Any]:
    """Turn a command's `**settings` into flags, all of which default to unset."""

    def decorate(command: Any) -> Any:
        fixed = list(inspect.signature(command, eval_str=True).parameters.values())[:-1]
        taken = {*but, *(parameter.name for parameter in fixed)}
        flags = [_flag(name) for name in only or Settings.model_fields if name not in taken]
        command.__signature__ = inspect.Signature([*fixed, *flags])
        command.__annotations__ = {p.name: p.annotation for p in (*fixed, *flags)}
        return command

    return decorate


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    kind: Any = str if protocols.OPEN in field.metadata or name in AS_JSON else field.annotation
    is_mapping = name in ("columns", "units")
    if name in PER_CLIENT:
        kind = list[str]
    elif is_mapping:
        kind = list[str] | dict[str, str]  # given as a list of words, which _pairs makes a dict
    default = "" if str(field.default) in ("None", "False", "[]") else f" Default: {field.default}."
    options = Parameter(
        name=_spellings(name),
        help=f"{field.description}{default}",
        group="Settings",
        negative=None if kind is bool else "",
        show_default=False,
        converter=_pairs if is_mapping else None,
    )
    annotation = Annotated[kind | None, options]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def with_own_flags(command: Any, words: list[str]) -> Any:
    """The command, with a flag for each setting that the plugins in these words declare."""
    parameters = dict(inspect.signature(command).parameters)
    given = {
        word.partition("=")[0].lstrip("-").replace("-", "_") for word in words if word[:2] == "--"
    }
    usual = parameters.keys() - (Settings.model_fields.keys() - CoreSettings.model_fields.keys())
    if "plugins" not in parameters or {name.removeprefix("no_") for name in given} <= usual:
        return command
    load_plugins([path for path in _plugins_in(words) if Path(path).expanduser().is_file()])
    parameters |= {n: _own_flag(p) for n, p in own.declared_by_any().items() if n not in usual}
    for name in sorted(given - parameters.keys()):
        if OUR_NAME.get(name) in parameters:  # cyclopts would suggest by spelling alone
            flags = (f"--{each.replace('_', '-')}" for each in (name, OUR_NAME[name]))
            raise ValueError("Unknown option {}. Did you mean {}?".format(*flags))

    @functools.wraps(command)
    def extended(*arguments: Any, **flags: Any) -> Any:
        return command(*arguments, **flags)

    extended.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    extended.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return extended


def _plugins_in(words: list[str]) -> list[str]:
    scan = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scan.add_argument("--plugins", action="append", nargs="?")
    scan.add_argument("--config", nargs="?")
    found, _ = scan.parse_known_args(words)
    from_file = read_toml(found.config).get("plugins", []) if found.config else []
    return Settings(plugins=list(filter(None, found.plugins or [])) or from_file).plugins


def _own_flag(declared: inspect.Parameter) -> inspect.Parameter:
    name, is_switch = declared.name, own.kind_of(declared) is bool
    is_text = own.kind_of(declared) in (str, str | None) or own.is_path(declared)
    options = Parameter(
        name=_spellings(name),
        help=f"Default: {declared.default!r}.",
        group="Settings of your plugins",
        negative=None if is_switch else "",
        show_default=False,
        converter=None if is_switch else _text if is_text else _literal,
    )
    annotation = Annotated[bool | None if is_switch else Any, options]  # type: ignore[valid-type]
    return declared.replace(kind=declared.KEYWORD_ONLY, default=None, annotation=annotation)


def _text(kind: Any, tokens: Any) -> str:
    return tokens[-1].value


def _literal(kind: Any, tokens: Any) -> Any:
    """`--width 16`, or `--widths 64,32`. What is no Python literal stays text."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(tokens[-1].value)
    return tokens[-1].value


def _pairs(kind: Any, tokens: Any) -> dict[str, str]:
    """`--units rain=in,temperature=F`, or the flag once for each pair."""
    pairs = {}
    for token in tokens:
        for pair in re.split(r",\s*(?=\w+=)", token.value):
            if "=" not in pair:
                raise ValueError(f"Write {pair!r} as NAME=VALUE, as in rain=mm.")
            key, value = pair.split("=", 1)
            pairs[key.strip()] = value.strip()
    return pairs


def from_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """A flag for a list may be repeated, or hold the items with commas between them."""
    settings = dict(flags)
    for name in filter(lambda name: isinstance(settings.get(name), list), (*PER_CLIENT, *LISTS)):
        words = settings[name]
        if name != "link":  # whose traces' names may have commas
            settings[name] = words = [word.strip() for word in ",".join(map(str, words)).split(",")]
        if name in LISTS:
            continue
        if words and all("=" in word for word in words):  # CLIENT=VALUE
            settings[name] = dict(word.split("=", 1) for word in words)
        elif len(words) == 1:
            settings[name] = words[0]
    return settings
