"""Picture files, whose classes are the names of their folders or are listed in a table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fslkit._support.classes import class_name
from fslkit._support.endings import PICTURES
from fslkit._support.held_out import phase_of
from fslkit._support.messages import encodable
from fslkit.images.formats.found import Found, Part, not_read
from fslkit.images.formats.listings import read_listings
from fslkit.settings import Settings

LITTER = ("thumbs.db", "desktop.ini", "__macosx", "credit.json")
NO_CLASS = re.compile(r"images?|imgs?|pictures|photos|data|all|unknown|unlabell?ed", re.IGNORECASE)

Inside = dict[Path, tuple[str, ...]]  # each picture, and the folders that lead down to it
Phases = dict[str, str | None]  # of the folders at the top


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In the same order on every system, without hidden files and what file managers leave."""
    if (real := folder.resolve()) in above:
        raise ValueError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if not (path.name.startswith(".") or path.name.lower() in LITTER):
            yield from files_under(path, (*above, real)) if path.is_dir() else [path]


def read_folders(root: Path, settings: Settings) -> Found:
    if not root.is_dir():
        raise ValueError(f"{root} is no .npz, table or CIFAR-10. Give the folder of a data set.")
    files, named = list(files_under(root)), settings.image_classes or ()
    pictures = list(filter(is_picture, files))
    tops = _by_folder({path: path.relative_to(root).parts[:-1] for path in pictures})
    phases = {top: _phase(top, inside, named) for top, inside in tops.items()}
    has_splits = any(phases[top] == "train" and any(tops[top].values()) for top in tops)
    parts = _split_first(tops, phases, named) if has_splits else _class_first(tops, phases)
    found, tables = read_listings(root, files, pictures, _classes(parts), settings)
    if not any(part.phase == "train" for part in found.parts):  # a table may list only the test
        if not has_splits:
            _check_class_folders(root, tops, phases, named)
        if not any(part.is_labelled for part in parts):
            raise ValueError(
                f"{root} has no pictures in class folders, such as cat/1.jpg or train/cat/1.jpg, "
                "and no table, such as labels.csv, that lists its pictures. Add either."
            )
        listed = {path for part in found.parts for path in part.sources}
        found = Found([_without(part, listed) for part in parts] + found.parts)
    parts = _with_a_test(found.parts)
    read = {*tables, *_classes(parts, least=1)}
    rest = [path.relative_to(root) for path in files if path not in read]
    notes = not_read([path for path in rest if not is_picture(path)], "no pictures")
    notes += not_read([path for path in rest if is_picture(path)], "in no training or test class")
    seen = {path for part in parts for path in part.sources}
    parts += [
        _unlabelled(top, tops[top], phases[top]) for top in tops if seen.isdisjoint(tops[top])
    ]
    return Found(parts, found.names, notes)


def _by_folder(pictures: Inside) -> dict[str, Inside]:
    """One level down. Pictures that lie in no further folder are dropped."""
    folders: defaultdict[str, Inside] = defaultdict(dict)
    for path, steps in pictures.items():
        if steps:
            folders[steps[0]][path] = steps[1:]
    return dict(folders)


def _phase(name: str, inside: Inside, classes: Sequence[str] = ()) -> str | None:
    """A name with another word in it, as test_tube, is a class unless it holds only folders."""
    if class_name(name) in classes:
        return None
    return phase_of(name if all(inside.values()) else re.sub(r"[\W_]", "", name).lower())


def _split_first(tops: dict[str, Inside], phases: Phases, classes: Sequence[str]) -> list[Part]:
    """As in train/cat/1.jpg."""
    splits = {top: _unwrapped(tops[top], classes) for top in tops if phases[top]}
    return [
        _labelled(f"{top}/", {path: s[0] for path, s in inside.items() if s}, phases[top])
        for top, inside in splits.items()
        if any(inside.values())
    ]


def _class_first(tops: dict[str, Inside], phases: Phases) -> list[Part]:
    """As in cat/1.jpg, or in cat/train/1.jpg beside cat/test/2.jpg."""
    if all(phases[top] or NO_CLASS.fullmatch(top) for top in tops):
        return []
    parts: defaultdict[tuple[str, str], dict[Path, str]] = defaultdict(dict)
    for top, inside in tops.items():
        inner = {name: _phase(name, own) for name, own in _by_folder(inside).items()}
        for path, steps in inside.items():
            phase = (inner[steps[0]] if steps else None) or "train"
            parts["*/" if phase == "train" else f"*/{steps[0]}/", phase][path] = top
    return [_labelled(name, labels, phase) for (name, phase), labels in parts.items()]


def _unwrapped(inside: Inside, classes: Sequence[str]) -> Inside:
    """Archives unpack to seg_train/seg_train/, and test/images/ names no class."""
    while len(folders := _by_folder(inside)) == 1:
        ((name, own),) = folders.items()
        if class_name(name) in classes or not (NO_CLASS.fullmatch(name) or _phase(name, own)):
            break
        inside = own
    return inside


def _check_class_folders(
    root: Path, tops: dict[str, Inside], phases: Phases, classes: Sequence[str]
) -> None:
    """Refuse folders that may well be something other than classes."""
    for top in tops:
        if phases[top] in ("validation", "test") and "train" not in phases.values():
            raise ValueError(
                f"{root} has {top}/, but no pictures in train/. Move the rest there; or, if "
                f"{top} is a class, list the classes in image_classes."
            )
        if phases[top] in ("validation", "test") and not all(phases.values()):
            raise ValueError(f"{root} has {top}/ beside classes. List those in image_classes.")
    inner = [sorted(_by_folder(inside)) for inside in tops.values() if all(inside.values())]
    are_alike = len(inner) == len(tops) > 1 and all(names == inner[0] for names in inner)
    if are_alike and len(inner[0]) > 1 and not classes and not any(map(phase_of, inner[0])):
        first, second, *_ = tops
        raise ValueError(
            f"Each folder in {root} holds the same folders, so the classes could be {first} and "
            f"{second}, or {inner[0][0]} and {inner[0][1]}. For the former, list them all in "
            "image_classes. For the latter, begin each upper folder's name with train_ or test_."
        )


def _with_a_test(parts: list[Part]) -> list[Part]:
    """Validation pictures stand in for a test set that is absent, or has no labels."""
    if any(part.phase == "test" and part.is_labelled for part in parts):
        return list(parts)
    return [part._replace(phase="test") if part.phase == "validation" else part for part in parts]


def _classes(parts: list[Part], least: int = 2) -> dict[Path, str]:
    """Each labelled picture's class, if there are at least so many classes."""
    labelled = [zip(p.sources, p.labels, strict=True) for p in parts if p.is_labelled]
    classes = {path: label for pairs in labelled for path, label in pairs}
    return classes if len(set(classes.values())) >= least else {}


def _labelled(name: str, classes: dict[Path, str], phase: str | None) -> Part:
    labels = np.array(list(map(encodable, classes.values())))
    return Part(name, np.array(list(classes), object), labels, phase)


def _without(part: Part, files: set[Path]) -> Part:
    kept = [path not in files for path in part.sources]
    return part._replace(sources=part.sources[kept], labels=part.labels[kept])


def _unlabelled(folder: str, inside: Inside, phase: str | None) -> Part:
    return Part(f"{folder}/", np.array(list(inside), object), None, phase)
