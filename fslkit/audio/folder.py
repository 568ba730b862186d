"""Features for every audio file under a folder, one file in memory at a time."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from tqdm.auto import tqdm

from fslkit._store.outputs import check_output
from fslkit._support.endings import READABLE_SOUND, SOUND
from fslkit._support.files import replacing
from fslkit.audio.extractor import AudioFeatureExtractor, feature_extractor_of
from fslkit.audio.waveform import chunk_audio, load_audio

FORMAT_VERSION = "1"
SETTINGS = "feature_size sampling_rate n_fft hop_length chunk_length dither padding_value"


@dataclass
class Report:
    written: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)


def extract_folder(path: Path, out: Path, processor: Any) -> Report:
    """Write `out/NAME.safetensors` for each audio file, unless it is there and up to date."""
    extractor, report = AudioFeatureExtractor(processor), Report()
    reference = feature_extractor_of(processor)
    settings = json.dumps({name: getattr(reference, name) for name in SETTINGS.split()})
    root, names = find_audio(path, report)
    out.mkdir(parents=True, exist_ok=True)
    for name in tqdm(names, unit="file", desc="Features"):
        source, target = root / name, out / f"{name}.safetensors"
        try:
            stat = source.stat()
            metadata = {
                "format_version": FORMAT_VERSION,
                "settings": settings,
                "source_bytes": str(stat.st_size),
                "source_modified_ns": str(stat.st_mtime_ns),
            }
            if _metadata(target) == metadata:
                report.skipped += 1
                continue
            check_output(target)
            samples, rate = load_audio(source)
        except (ValueError, OSError) as error:
            report.failures.append(str(error))
            continue
        chunks = chunk_audio(samples, rate, reference.chunk_length)
        edges = np.cumsum([0, *map(len, chunks)]) / rate
        tensors = {
            "input_features": extractor.extract_batch(chunks, rate),
            "seconds": torch.from_numpy(np.column_stack([edges[:-1], edges[1:]])),
        }
        with replacing(target) as temporary:
            temporary.write_bytes(save(tensors, metadata))
        report.written += 1
    return report


def find_audio(path: Path, report: Report) -> tuple[Path, list[str]]:
    """The folder that names are relative to, and the names. Hidden files are left out."""
    if path.is_file():
        return path.parent, [path.name]
    if not path.is_dir():
        raise ValueError(f"There is no file or folder at {path}.")
    names = []
    for folder, inner, files in os.walk(path, onerror=lambda e: report.failures.append(str(e))):
        inner[:] = [name for name in inner if not name.startswith(".")]
        names += [
            os.path.relpath(os.path.join(folder, name), path)
            for name in files
            if os.path.splitext(name)[1].lower() in SOUND and not name.startswith(".")
        ]
    if not names:
        raise ValueError(
            f"There is no audio under {path}: no name ends in any of {READABLE_SOUND}."
        )
    return path, sorted(names)


def _metadata(path: Path) -> dict[str, str] | None:
    try:
        with safe_open(path, "pt") as stored:
            return stored.metadata()
    except (OSError, SafetensorError):
        return None
