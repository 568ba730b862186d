"""Write docs/settings.md from the Settings class: python scripts/settings_page.py"""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from fslkit._support.files import write_text
from fslkit.settings import PRESETS, TASK_DEFAULTS, Settings
from fslkit.settings.resolve import LEAN_IF_FROZEN, PRIVATE, SERVED, TASK_PRESETS
from fslkit.table.settings import VERTICAL

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"

# Each section starts at this setting.
SECTIONS = {
    "preset": "The run",
    "clients": "Data and model",
    "method": "Training",
    "dp_epsilon": "Privacy",
    "codec": "Compression",
    "link": "Links and scheduling",
    "quorum": "Faults",
    "engine": "Machines and logs",
    "columns": "The rain task",
    "speech_model": "The speech task",
    "image_model": "The image task",
    "text_model": "The text task",
    "id_column": "The table task",
}
OPENING = """\
# Settings

<!-- Written by scripts/settings_page.py. Change fslkit/settings/, and run that. -->

A setting has the same name as a Python keyword, a flag, a TOML key and a notebook's parameter. A
*preset* is a bundle of settings that replaces the defaults. A settings file, of up to 1 MB,
overrides the preset, and a keyword or flag overrides the file. Your own code can
[declare more settings](your-own.md#settings-of-your-own).

<!-- file: mine.toml -->
```toml
preset = "lean"
epochs = 10
```

```sh
fslkit train --config mine.toml --epochs 1
```
"""


def shown(value):
    return "unset" if value is None else f"`{json.dumps(value)}`"


def page():
    lines = [OPENING.rstrip()]
    for name, field in Settings.model_fields.items():
        if name in SECTIONS:
            lines += [
                f"\n## {SECTIONS[name]}\n",
                "| setting | default | meaning |",
                "|---|---|---|",
            ]
        meaning = field.description
        kind = field.annotation if name != "partition" else get_args(field.annotation)[0]
        if get_origin(kind) is Literal:
            meaning += f" One of {', '.join(get_args(kind))}."
        lines.append(f"| `{name}` | {shown(field.default)} | {meaning} |")
    lines += ["\n## Presets\n", "| with | these become the defaults |", "|---|---|"]
    bundles = {f'`preset = "{name}"`': bundle for name, bundle in PRESETS.items()}
    bundles |= {f'`task = "{name}"`': bundle for name, bundle in TASK_DEFAULTS.items()}
    for (task, preset), bundle in TASK_PRESETS.items():
        bundles[f'`task = "{task}"` and `preset = "{preset}"`, in place of that preset'] = bundle
    bundles['`task = "table"` and `partition = "columns"`'] = VERTICAL
    frozen = '`method = "frozen"` and `preset = "lean"`'
    bundles[f"{frozen}, in place of that preset"] = LEAN_IF_FROZEN["text"]
    bundles[f"{frozen}, for speech"] = LEAN_IF_FROZEN["speech"]
    bundles["`dp_epsilon`"] = PRIVATE
    bundles["`fslkit serve`"] = SERVED
    for choice, bundle in bundles.items():
        values = ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in bundle.items())
        lines.append(f"| {choice} | {values} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    write_text(PAGE, page())
