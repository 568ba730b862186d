"""The `fslkit` command. Each subcommand is the function of its name, in a module beside this."""

import errno
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import App, Parameter

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]  # with no --no-NAME twin

# Each command's module, and its line in the overview, which then has nothing to import.
COMMANDS = {
    "train": ("training", "Train a federation on this machine."),
    "predict": ("predicting", "Use a trained model on new data."),
    "host": ("predicting", "Run a trained model's server half for devices."),
    "cuts": ("training", "Compare the places where a model can be cut."),
    "serve": ("training", "Train with clients on other machines."),
    "join": ("training", "Be a client of a server."),
    "notebook": ("notebooks", "Run a notebook with parameters."),
    "sweep": ("notebooks", "Run a grid of settings and seeds."),
    "pack": ("data", "Pack decisions into token-bounded requests."),
    "features": ("data", "Compute Whisper features for audio files."),
    "inspect": ("models", "Summarise, verify or compare model files."),
    "quantise": ("models", "Pack a model's weights into 8, 4 or 2 bits."),
    "download": ("data", "Download hourly weather or Fashion-MNIST."),
    "lessons": ("notebooks", "Write the course into a folder."),
}
DISK_FULL = "The disk is full. Make room and run this again; --resume continues a training run."


def _app(words: list[str]) -> App:
    app = App(
        name="fslkit",
        help="A course and a laboratory for federated split learning.",
        help_format="markdown",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for name, (module, summary) in COMMANDS.items():
        if [name] == words[:1]:
            app.command(_command(module, name, words[1:]), name=name)
        else:
            app.command(f"fslkit.cli.{module}:{name}", name=name, help=summary)
    return app


def _command(module: str, name: str, words: list[str]) -> Any:
    command = getattr(importlib.import_module(f"fslkit.cli.{module}"), name)
    if name not in ("train", "cuts", "serve", "join"):
        return command
    from fslkit.cli.flags import with_own_flags

    return with_own_flags(command, words)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a sentence; FSLKIT_DEBUG=1 shows its traceback."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack "ü" or "°", and a pipe should not hold back a server's lines.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
            _app(words)(words)
    except BrokenPipeError:  # the reader has seen enough, as in `fslkit predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(1) from None
    except KeyboardInterrupt as stop:
        for note in getattr(stop, "__notes__", ()):
            print(note, file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        if os.environ.get("FSLKIT_DEBUG"):
            raise
        print(f"fslkit: {_sentence(error)}", file=sys.stderr)
        raise SystemExit(1) from None


def _sentence(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DISK_FULL
    if isinstance(error, FileExistsError) and error.filename and os.path.isfile(error.filename):
        return f"{error.filename} is a file, and a folder is needed there. Give another name."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Check the path."
    if isinstance(error, ValueError | OSError | ImportError | RuntimeError):
        return str(error)
    # Anything else is a slip in code, most likely a plugin's, so its place is what helps.
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__} in {place.filename}, line {place.lineno}: "
        f"{str(error).rstrip('.')}. Set FSLKIT_DEBUG=1 for the traceback."
    )
