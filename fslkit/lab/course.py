"""Handing the course out: student copies, and the models that it needs."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fslkit._support.files import replacing
from fslkit._support.hub import model_folder, text_model_folder, whisper_folder
from fslkit._support.messages import require
from fslkit.lab.lesson import PARTS
from fslkit.lab.notebooks import SHIPPED, read_notebook, title_of

# The course. Whatever else lies in a checkout's notebooks/ is its owner's, and is not handed out.
NOTEBOOKS = [*(name for names in PARTS.values() for name in names), "experiment"]
SWEEPS = ["methods", "niid_bench", "published", "splitlora"]
MARKER = "BEGIN SOLUTION"  # every file that gives an answer away holds these words
_SOLUTION = re.compile(r"^([ \t]*).*BEGIN SOLUTION(?s:.*?)END SOLUTION.*$", re.MULTILINE)
_STUBS = {"code": r"\1# YOUR CODE HERE\n\1raise NotImplementedError()"}


def without_solutions(notebook: Any, *, keep_figures: bool = False) -> Any:
    """A copy with nbgrader's stubs in place of the solutions, and no output that tells on them."""
    student = copy.deepcopy(notebook)
    student.cells = [c for c in student.cells if "claims" not in c.metadata.get("tags", [])]
    for cell in student.cells:
        cell.source = _SOLUTION.sub(_STUBS.get(cell.cell_type, r"\1YOUR ANSWER HERE"), cell.source)
        if re.search("(BEGIN|END) SOLUTION", cell.source):
            raise ValueError(f"BEGIN SOLUTION and END SOLUTION do not pair up in:\n{cell.source}")
        cell.metadata.pop("fslkit", None)
        marks = cell.metadata.get("nbgrader", {})
        tells = marks.get("solution") or marks.get("grade")
        if cell.cell_type == "code" and (tells or not keep_figures):
            cell.outputs, cell.execution_count = [], None
    return student


def _present(names: list[str]) -> list[str]:
    """A teacher may have taken a part of the course out of the checkout."""
    return [name for name in names if (SHIPPED / name).exists()]


def notebooks() -> dict[str, Any]:
    """The originals in the course's order, by their files' names."""
    names = _present([f"{name}.ipynb" for name in NOTEBOOKS])
    return {name: read_notebook(SHIPPED / name) for name in names}


def sweep_files() -> dict[str, bytes]:
    names = _present([f"sweeps/{name}.toml" for name in SWEEPS])
    return {name: (SHIPPED / name).read_text(encoding="utf-8").encode() for name in names}


def course_files(*, solutions: bool) -> dict[str, bytes]:
    """Each file of the course as notebooks, by its name."""
    nbformat, files = require("nbformat", "lab"), {}
    for name, notebook in notebooks().items():
        text = nbformat.writes(notebook if solutions else without_solutions(notebook))
        files[name] = f"{text}\n".encode()
    return files | sweep_files()


def write_course(folder: Path, files: Mapping[str, bytes], *, overwrite: bool) -> list[str]:
    """Write the files, and return the names left alone because someone has changed them."""
    kept = []
    for name, content in files.items():
        target = folder / name
        if not overwrite and target.exists() and target.read_bytes() != content:
            kept.append(name)
        else:
            with replacing(target) as temporary:
                temporary.write_bytes(content)
    return kept


def renumbered(folder: Path) -> dict[str, str]:
    """The lessons in a folder that have another number than today's, with their names today."""
    today = {title_of(name): name for name in NOTEBOOKS}
    numbered = (path for path in folder.glob("[0-9]*-*") if path.suffix in (".ipynb", ".html"))
    return {
        path.name: name + path.suffix
        for path in sorted(numbered)
        if (name := today.get(title_of(path.stem), path.stem)) != path.stem
    }


def holding_solutions(folder: Path) -> list[str]:
    """The course's files in a folder that give answers away: notebooks, their backups and pages."""
    titles = {title_of(name) for name in NOTEBOOKS}
    lessons = [
        path.relative_to(folder).as_posix()
        for pattern in ("*.ipynb", ".ipynb_checkpoints/*.ipynb", "*.html")
        for path in sorted(folder.glob(pattern))
        if title_of(path.stem.removesuffix("-checkpoint")) in titles
    ]
    names = [*lessons, "docs/marking-guide.html", "searchindex.js"]
    present = (name for name in names if (folder / name).is_file())
    return [name for name in present if MARKER.encode() in (folder / name).read_bytes()]


def fetch_models() -> Path:
    """Download what the lessons need from the Hugging Face Hub, and return the cache's folder."""
    from huggingface_hub import constants

    whisper_folder("openai/whisper-tiny")
    model_folder("openai-community/gpt2", ["tokenizer.json"])
    text_model_folder("sentence-transformers/all-MiniLM-L6-v2")
    return Path(constants.HF_HUB_CACHE)
