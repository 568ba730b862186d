"""Rain is the default task, so pictures, sound or texts reach its reader when `task` is unset."""

import itertools
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from fslkit._support.endings import PICTURES, SOUND
from fslkit._support.tables.sources import NoTable
from fslkit.settings.resolve import SAMPLE_TASKS

MOST_LOOKED_AT = 500  # files of a folder
_PACKED_PICTURES = re.compile(r"\.npz$|idx\d-ubyte|cifar|_batch.*\.bin$")
_HOLDS = {"images": "pictures", "speech": "sound"}


def _task_by_name(path: Path) -> str | None:
    name = path.name.lower()
    if name.endswith(PICTURES) or _PACKED_PICTURES.search(name):
        return "images"
    return "speech" if name.endswith(SOUND) else None


def with_task_advice(error: Exception, data: Any) -> Exception:
    """The reader's error, led by the task that would suit `data` if it seems to be no weather."""
    if isinstance(data, str) and data in SAMPLE_TASKS:  # as when a client joins a server of rain
        own = SAMPLE_TASKS[data]
        return ValueError(f"The sample {data} needs --task {own}, but the run's task is rain.")
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        inside = itertools.islice(path.rglob("[!.]*"), MOST_LOOKED_AT) if path.is_dir() else [path]
        tasks = Counter(_task_by_name(file) for file in inside if file.is_file())
        if task := next((task for task in _HOLDS if 2 * tasks[task] > tasks.total()), None):
            return ValueError(
                f'{data} holds {_HOLDS[task]}, but the task is rain. Set task="{task}" '
                f"(--task {task})."
            )
    if isinstance(error, NoTable):
        return ValueError(
            'The task is rain, and this does not read as weather. For texts, set task="text" '
            f'(--task text), and for another table task="table". If it is weather: {error}'
        )
    return error
