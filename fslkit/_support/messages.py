"""Wording shared by errors across the package."""

import difflib
import importlib
import json
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from types import ModuleType

# What papers and other libraries call some settings. No rule of spelling would lead to ours.
_OTHER_NAMES = {
    "lr": ("learning_rate", "learningrate", "step_size"),
    "client_lr": ("client_learning_rate",),
    "server_lr": ("server_learning_rate",),
    "epochs": ("rounds", "num_rounds", "n_rounds", "global_rounds"),
    "clients": ("num_clients", "n_clients", "num_users"),
    "data": ("dataset", "data_dir", "data_path"),
    "out": ("output", "output_dir", "out_dir"),
    "method": ("algorithm", "strategy"),
    "cut": ("cut_layer", "split_layer"),
    "dp_epsilon": ("epsilon",),
}
OUR_NAME = {other: ours for ours, others in _OTHER_NAMES.items() for other in others}


def nearest(name: str, known: Collection[str], cutoff: float = 0.5) -> str | None:
    if OUR_NAME.get(name) in known:
        return OUR_NAME[name]
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1, cutoff=cutoff)), None)


def unknown(kind: str, name: object, known: Iterable[str], *, listing: bool = True) -> str:
    """Say that `name` is no known `kind`, with the nearest name and the valid ones."""
    names = sorted(known)
    text = f"Unknown {kind} {name!r}."
    if meant := nearest(str(name), names):
        text += f" Did you mean {meant!r}?"
    if listing:
        text += f" Choose from: {', '.join(names)}."
    return text


def blame(error: BaseException, culprit: str) -> BaseException:
    """Say in an error whose it is, and keep its type and its traceback."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{culprit}: {error.args[0]}",)
    else:
        error.add_note(f"{culprit} raised this.")
    return error


class blaming(AbstractContextManager[None]):
    """Any error in the block is the culprit's. A class, since a step enters several of these."""

    def __init__(self, culprit: str) -> None:
        self.culprit = culprit

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            blame(error, self.culprit)


def printable(value: object) -> str:
    """One line, with no control characters for a terminal to obey."""
    return "".join(letter if letter.isprintable() else " " for letter in str(value))


def encodable(text: str) -> str:
    """A file's name from an old archive may not be UTF-8, and no table could then hold it."""
    return text.encode("utf-8", "backslashreplace").decode()


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise  # it is installed, and something in it failed
        raise ImportError(f"This needs {module}. {_how_to_install(extra)}") from error


def _how_to_install(extra: str) -> str:
    """Name the wheel or the repository that this fslkit came from, as pip noted it (PEP 610)."""
    from importlib import metadata  # slow to import

    installed = next(iter(metadata.distributions(name="fslkit")), None)
    origin = json.loads(installed and installed.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        url = origin["url"].replace("file:///", "file://localhost/")  # an older pip needs a host
        source = "{vcs}+{url}@{commit_id}".format(url=url, **origin["vcs_info"])
    elif "archive_info" in origin:
        source = origin["url"]
    else:
        return f'In the fslkit folder, run: pip install ".[{extra}]"'
    return f'Run: pip install "fslkit[{extra}] @ {source}"'
