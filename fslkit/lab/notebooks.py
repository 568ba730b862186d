"""Finding the shipped notebooks, and running one through papermill."""

import ast
import contextlib
import json
import os
import re
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from fslkit._support.files import write_text
from fslkit._support.messages import require, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the notebooks inside the package; a checkout has them beside it.
SHIPPED = next(
    (
        folder
        for folder in (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks")
        if folder.is_dir()
    ),
    _PACKAGE / "notebooks",
)
RUNNER = (
    *("IPython", "IPython.core.inputtransformer2", "nbformat", "nbclient", "papermill"),
    *("zmq", "jupyter_client.manager", "jupyter_client.provisioning", "ipykernel.kernelspec"),
)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# Where a caller has set a list, kernels wait in it for its next notebook, with torch imported.
IDLE_KERNELS: ContextVar[list[Any] | None] = ContextVar("idle_kernels", default=None)


def import_the_runner() -> None:
    """Call this before starting threads. Two that import a package at once may each see half."""
    for module in RUNNER:
        require(module, "lab")


def title_of(name: str) -> str:
    """A lesson's name without its number, which changes when the course is put in a new order."""
    return re.sub(r"^\d+-", "", name)


def shipped(name: str) -> Path | None:
    paths = sorted(SHIPPED.glob("*.ipynb"), key=lambda path: path.stem != name)
    return next((path for path in paths if title_of(path.stem) == title_of(name)), None)


def find_notebook(name: str) -> Path:
    """A file, or a shipped notebook: by its number alone, or by its name with any number."""
    if Path(name).is_file():
        return Path(name)
    stem = name.removesuffix(".ipynb")
    if stem.isdigit() and (numbered := sorted(SHIPPED.glob(f"{stem:0>2}-*.ipynb"))):
        return numbered[0]
    if path := shipped(stem):
        return path
    raise ValueError(unknown("notebook", name, (path.stem for path in SHIPPED.glob("*.ipynb"))))


def read_notebook(path: Path) -> Any:
    nbformat = require("nbformat", "lab")
    try:
        return nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise ValueError(f"{path} is not a Jupyter notebook.") from None


def defaults(notebook: Any) -> dict[str, Any]:
    """The names that the cell tagged `parameters` sets, with their values where literal."""
    found: dict[str, Any] = {}
    for cell in notebook.cells:
        if "parameters" not in cell.metadata.get("tags", []):
            continue
        python = require("IPython.core.inputtransformer2", "lab").TransformerManager()
        try:
            statements = ast.parse(python.transform_cell(cell.source)).body
        except SyntaxError as error:
            raise ValueError(f"Line {error.lineno} of the parameters cell is not Python.") from None
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ):
                    try:
                        found[name] = ast.literal_eval(value)
                    except ValueError:
                        found[name] = None
    return found


def parse_value(name: str, text: str, default: Any) -> Any:
    """Read a command-line value as its default's type. To papermill, "false" would be true."""
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"{name} must be true or false, not {text!r}.")
        return _BOOLEANS[text.lower()]
    value: Any = text
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
            break
        except (ValueError, SyntaxError):
            continue
    value = list(value) if isinstance(value, tuple) else value  # papermill would quote a tuple
    kinds: Any = {int: int | float, float: int | float, tuple: list}.get(
        type(default), type(default)
    )
    if default is not None and not isinstance(value, kinds):
        raise ValueError(f"{name} must be a value like {default!r}, not {text!r}.")
    return value


def _use_socket_files(kernel: Any) -> None:
    """Ports are chosen long before the kernel binds them, and another program may get there first.

    Files in a folder of the kernel's own have no such race. Where they fail, it keeps to ports.
    """
    if os.name != "posix":
        return
    folder = tempfile.mkdtemp(prefix="fslkit-")
    kernel.remove_sockets = weakref.finalize(kernel, shutil.rmtree, folder, ignore_errors=True)
    stem = os.path.join(folder, "kernel")
    # The path may be too long for a socket, or the disk may hold none.
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as trial:
        trial.bind(f"{stem}-0")  # the kernel's own count from 1
        kernel.transport, kernel.ip, kernel.cache_ports = "ipc", stem, False


def kernel_class(environment: Mapping[str, str], started: Callable[[int], None] | None) -> type:
    import zmq
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    class ThisPython(AsyncKernelManager):
        """A kernel of the Python that has fslkit, whatever other kernels the user has installed."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            if zmq.has("ipc"):
                _use_socket_files(self)
            if self.has_trait("transport_encryption") and zmq.has("curve"):
                self.transport_encryption = "auto"
            # Shutting down interrupts the kernel first, which it would log as an error.
            quiet = "--IPKernelApp.log_level=CRITICAL"
            options["extra_arguments"] = [*options.get("extra_arguments", []), quiet]
            await super().start_kernel(**options, env={**os.environ, **environment})
            if started:
                started(self.provisioner.pid)  # type: ignore[union-attr]

    return ThisPython


def stop_kernel(kernel: Any, *, now: bool = False) -> None:
    from jupyter_core.utils import run_sync

    # After a kernel dies while it starts, nbclient has already closed the way to it.
    if kernel.has_kernel and not kernel.context.closed:
        run_sync(kernel.shutdown_kernel)(now=now)
    if hasattr(kernel, "remove_sockets"):  # now, since an interrupt may skip what is left for exit
        kernel.remove_sockets()


@contextlib.contextmanager
def _kernel(environment: Mapping[str, str], started: Callable[[int], None] | None) -> Iterator[Any]:
    """An idle kernel or a new one. A kernel whose notebook failed is never used again."""
    idle = IDLE_KERNELS.get()
    try:
        kernel = (idle or []).pop()
    except IndexError:
        kernel = kernel_class(environment, started)(kernel_name="python3")
    else:
        if started:
            started(kernel.provisioner.pid)
    try:
        yield kernel
    except BaseException:
        stop_kernel(kernel)
        raise
    if idle is None:
        stop_kernel(kernel)
    else:
        idle.append(kernel)


def _execute(notebook: Any, kernel: Any, cwd: Path, timeout: int | None, progress: bool) -> None:
    from papermill.clientwrap import PapermillNotebookClient
    from papermill.engines import NotebookExecutionManager
    from papermill.execute import raise_for_execution_errors

    record = NotebookExecutionManager(notebook, progress_bar=progress)
    # papermill's own `cwd` would move this whole process, so the kernel is given the folder.
    place = {"metadata": {"path": str(cwd)}}
    client = PapermillNotebookClient(record, kernel, timeout=timeout, resources=place)
    record.notebook_start()
    try:
        client.execute()
    finally:
        record.cleanup_pbar()
        record.notebook_complete()
        if client.kc:
            client.kc.stop_channels()
    raise_for_execution_errors(notebook, None)


def run_notebook(
    notebook: Any,
    parameters: Mapping[str, Any],
    output: Path,
    *,
    cwd: Path | None = None,
    timeout: int | None = None,
    environment: Mapping[str, str] | None = None,
    started: Callable[[int], None] | None = None,
    progress: bool = False,
) -> Any:
    """Run a notebook, and save it as `output` even if it fails. `timeout` is seconds per cell.

    `started` is called with the kernel's process id.
    """
    papermill, nbformat = require("papermill", "lab"), require("nbformat", "lab")
    from nbclient.exceptions import CellTimeoutError, DeadKernelError
    from papermill.iorw import load_notebook_node
    from papermill.parameterize import parameterize_notebook

    known = defaults(notebook)
    # The experiment hands every name on to `train`, which knows those that plugins declare.
    passes_on = bool(parameters.get("plugins") or parameters.get("config")) and "plugins" in known
    for name in () if passes_on else parameters.keys() - known.keys():
        raise ValueError(unknown("parameter", name, known, listing=0 < len(known) < 20))
    for name in filter(lambda name: not name.isidentifier(), parameters):
        raise ValueError(f"{name!r} cannot name a parameter.")
    notebook = load_notebook_node(notebook)
    if parameters:
        notebook = parameterize_notebook(
            notebook, dict(parameters), kernel_name="python3", language="python"
        )
    try:
        with _kernel(environment or {}, started) as kernel:
            _execute(notebook, kernel, cwd or Path.cwd(), timeout, progress)
    except papermill.PapermillExecutionError as error:
        reason = f"{error.ename}: {error.evalue}".rstrip(".: ")
        raise RuntimeError(f"{reason}. See cell [{error.exec_count}] of {output}.") from None
    except CellTimeoutError:
        raise RuntimeError(f"A cell of {output} ran past the timeout of {timeout} s.") from None
    except DeadKernelError:
        raise RuntimeError(f"The kernel of {output} was killed. Did memory run out?") from None
    finally:
        write_text(output, nbformat.writes(notebook))
    return notebook
