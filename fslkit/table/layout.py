"""What a table's columns are, and how each becomes numbers for the model.

All of it is fitted on training rows, is small, and holds no row. So clients can send their own
columns to a server, which merges them, and the model file can carry them to `predict`.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fslkit._support.classes import MAX_CLASSES, class_name
from fslkit._support.messages import nearest
from fslkit._support.tables import Table
from fslkit._support.tables.table import GAPS, as_text, both_marks, distinct, plain_name

FEW = 20  # so few different values may well be classes or categories
MAX_CATEGORIES = 1000
ROWS_EACH = 5  # many words with fewer rows than this for each are names, and no categories
IDS, CONSTANT, COPY = "ids or free text", "the same in every training row", "a copy of the label"
_ID_NAME = re.compile(r"(?i:|id|idx|index|unnamed: \d+|__index.*|.*[\W_]id)|.*[a-z]I[dD]")
_WITH_UNIT = re.compile(r"-?[$€£¥]\s*-?[\d.,]+|-?[\d.,]+\s*[%$€£¥]")


class Column(BaseModel):
    """Categories; or else `count` numbers, with their mean and variance."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    name: str = Field(max_length=1000)
    categories: list[str] | None = Field(default=None, max_length=MAX_CLASSES)
    count: int = Field(default=0, ge=0, lt=2**53)
    mean: float = 0.0
    variance: float = Field(default=0.0, ge=0)
    has_gaps: bool = False
    is_unique: bool = False  # it holds ids or free text, of which nothing is kept
    is_copy: bool = False  # of the label

    @property
    def width(self) -> int:
        """A number has a flag for a gap. Categories have one for a gap, and one for any other."""
        return 2 + len(self.categories or ())

    @property
    def spread(self) -> float:
        return self.variance**0.5 or 1.0

    @property
    def why_unused(self) -> str:
        if self.is_unique or len(self.categories or ()) > MAX_CATEGORIES:
            return IDS
        if self.is_copy:
            return COPY
        kinds = bool(self.count) if self.categories is None else len(self.categories)
        is_varied = self.variance > 1e-24 * self.mean**2 or kinds + self.has_gaps > 1
        return "" if is_varied else CONSTANT


class Layout(BaseModel):
    """A horizontal run has one party, called "". A party's columns are None where they are its
    secret, as the label is to a party."""

    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1] = 1
    parties: dict[str, list[Column] | None]
    label: Column | None
    id_column: str | None = None
    holder: str | None = None  # the party that has the labels, if it has columns too


def words_of(table: Table, name: str, kept: Collection[str] = ()) -> tuple[list[str], np.ndarray]:
    """A column's different texts, with "" for a gap, and each row's place among them.

    `kept` are words such as NA that are no gap here.
    """
    texts, places = distinct(as_text(table.array(name)))
    return ["" if text in GAPS and text not in kept else _as_word(text) for text in texts], places


def _as_word(text: str) -> str:
    """Each kind of file has its own way to write 1 and True."""
    if text.casefold() in ("true", "false"):
        return text.capitalize()
    return class_name(re.sub(r"^(-?\d+)[.,]0+$", r"\1", text))


def numbers_of(table: Table, name: str) -> np.ndarray:
    try:
        values = table.numbers(name)
    except ValueError as error:
        raise ValueError(f"{error} For a gap, leave the cell empty or write ?.") from None
    for row in np.flatnonzero(np.abs(values) > 1e100):
        raise ValueError(f"{table.place(row)}: {name} is {values[row]}. Correct it, or empty it.")
    return values


def as_numbers(name: str, values: np.ndarray) -> Column:
    known = values[~np.isnan(values)]
    column = Column(name=name, count=len(known), has_gaps=len(known) < len(values))
    if len(known):
        scaler = StandardScaler().fit(known[:, None])
        column.mean, column.variance = float(scaler.mean_[0]), float(scaler.var_[0])
    return column


def declared(name: str, kind: Any) -> Column | None:
    """The column that an entry of `table_columns` describes in full, if it does."""
    if isinstance(kind, tuple):
        return Column(
            name=name, count=1, mean=sum(kind) / 2, variance=(kind[1] - kind[0]) ** 2 / 16
        )
    if isinstance(kind, list):
        return Column(name=name, categories=list(dict.fromkeys(filter(None, map(_as_word, kind)))))
    return None


def fitted(table: Table, name: str, rows: np.ndarray, kind: Any = None) -> Column:
    """What these rows say of a column. `kind` is "number" or "category", if the user has said."""
    words, places = words_of(table, name)
    if kind == "number" or (kind is None and _holds_numbers(table, name, words, places)):
        values = numbers_of(table, name)
        if kind is None and _counts_rows(values):
            return Column(name=name, count=len(rows), is_unique=True)
        return as_numbers(name, values[rows])
    if words.count("") > 1:  # NA beside empty cells may well be North America
        words = words_of(table, name, set(GAPS) - {"", "?"})[0]
    seen = {words[place] for place in np.unique(places[rows])}
    categories, filled = sorted(seen - {""}), int(np.array(words, bool)[places[rows]].sum())
    if kind is None and 2 * sum(map(bool, map(_WITH_UNIT.fullmatch, categories))) > len(categories):
        raise ValueError(
            f"{table.path}: {name} has amounts with a unit, such as {categories[-1][:40]!r}. Write "
            'plain numbers, or call the column a "category" in table_columns.'
        )
    are_rare = filled < ROWS_EACH * len(categories) or bool(_ID_NAME.fullmatch(name))
    is_unique = (len(categories) > FEW and are_rare) or len(categories) == filled > ROWS_EACH
    if len(categories) > MAX_CATEGORIES and kind:
        raise ValueError(
            f"{table.path}: {name} has over {MAX_CATEGORIES:,} categories. Group them."
        )
    if len(categories) > MAX_CATEGORIES or (is_unique and not kind):
        return Column(name=name, count=filled, is_unique=True)
    return Column(name=name, categories=categories or None, count=filled, has_gaps="" in seen)


def _holds_numbers(table: Table, name: str, words: list[str], places: np.ndarray) -> bool:
    """Among many numbers, a word is a slip, which reading them will name."""
    if _ID_NAME.fullmatch(name) or any(re.fullmatch(r"0\d+", word) for word in words):
        return False  # ids, or codes such as postcodes
    common = np.bincount(places).argsort(kind="stable")[::-1][: 10 * FEW]
    is_number = [not np.isnan(both_marks(words[at])).all() for at in common if words[at]]
    return all(is_number) or 2 * sum(is_number) > len(is_number) > FEW


def _counts_rows(values: np.ndarray) -> bool:
    """So many whole numbers in so short a range would repeat, if they were measurements."""
    is_whole = (values == values.round()).all() and len(np.unique(values)) == len(values)
    return bool(is_whole and len(values) ** 2 > FEW * (np.ptp(values) + 1))


def merged(parts: Sequence[tuple[str, Column]]) -> Column:
    """One column, from what each of several sources says of it."""
    own = [(source, column) for source, column in parts if not column.is_unique]
    total, name = sum(column.count for _, column in own), parts[0][1].name
    if sum(column.count for _, column in parts) > 2 * total:
        return Column(name=name, count=total + 1, is_unique=True)
    flags: dict[str, Any] = {"has_gaps": any(column.has_gaps for _, column in own)}
    flags["is_copy"] = 2 * sum(column.count for _, column in own if column.is_copy) > total
    words = [(source, column.categories) for source, column in own if column.categories]
    numbers = [(source, c) for source, c in own if c.count and c.categories is None]
    if words and numbers:
        word = next((w for w in words[0][1] if np.isnan(both_marks(w)).all()), words[0][1][0])
        raise ValueError(
            f"{name} is numbers in {numbers[0][0]}, but {words[0][0]} has {word[:40]!r} there. "
            'Correct that, or call the column a "category" in table_columns.'
        )
    if words:
        categories = sorted({word for _, categories in words for word in categories})
        return Column(name=name, categories=categories, count=total, **flags)
    mean = sum(c.count / total * c.mean for _, c in numbers)
    variance = sum(c.count / total * (c.variance + (c.mean - mean) ** 2) for _, c in numbers)
    return Column(name=name, count=total, mean=mean, variance=variance, **flags)


def all_merged(by_source: Sequence[tuple[str, Sequence[Column]]]) -> list[Column]:
    """Sources may spell a name differently, and have their columns in any order."""
    named = [(source, {plain_name(c.name): c for c in own}) for source, own in by_source]
    (first, ours), *others = named
    for source, own in others:
        for key in sorted(ours.keys() ^ own.keys()):
            has, lacks = (first, source) if key in ours else (source, first)
            raise ValueError(
                f"{has} has the column {(ours | own)[key].name!r}, and {lacks} has not. Give both "
                'the same; or, if they describe the same people, set partition="columns".'
            )
    return [merged([(source, own[key]) for source, own in named]) for key in ours]


def find(table: Table, name: str, advice: str = "") -> str:
    if (found := table.find(name)) is None:
        meant = nearest(name, table.columns, 0.6)
        listed = f"Did you mean {meant!r}?" if meant else f"It has {table.columns[:30]}."
        raise ValueError(f"{table.path} has no column {name!r}. {listed} {advice}".strip())
    return found


def encoded(table: Table, column: Column) -> np.ndarray:
    """`column.width` floats for each row. A missing number counts as the mean."""
    name = find(table, column.name)
    if column.categories is None:
        values = (numbers_of(table, name) - column.mean) / column.spread
        for row in np.flatnonzero(np.abs(values) > 1e6):
            raise ValueError(f"{table.place(row)}: {name} is far beyond all others. Correct it.")
        return np.stack([np.nan_to_num(values), np.isnan(values)], axis=1).astype(np.float32)
    words, places = words_of(table, name, column.categories)
    encoder = OneHotEncoder(categories=[[*column.categories, ""]], handle_unknown="ignore")
    known = encoder.fit_transform(np.array(words, object)[:, None]).astype(np.float32)
    slots = known[places].toarray()
    return np.concatenate([slots, 1 - slots.sum(axis=1, keepdims=True)], axis=1)


def rare_slots(columns: Sequence[Column]) -> list[int]:
    """The places of the flags, which training may never see set."""
    ends = np.cumsum([column.width for column in columns]).tolist()
    return [
        place
        for column, end in zip(columns, ends, strict=True)
        for place in range(end - 1 - (column.categories is not None), end)
    ]
