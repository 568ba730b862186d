"""Reading text as people save it, and writing files so that a crash never leaves half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    target = Path(path)
    if target.is_dir():  # the rename would fail too, but late, and under the temporary name
        raise IsADirectoryError(f"{target} is a folder. Give a file's name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def read_text(
    path: str | os.PathLike[str], max_mb: int, if_too_large: str, errors: str = "strict"
) -> str:
    """Text as an editor saves it: UTF-16 if it has that mark, and otherwise UTF-8."""
    with open(path, "rb") as file:
        raw = file.read(max_mb * 10**6 + 1)
    if len(raw) > max_mb * 10**6:
        raise ValueError(f"{path} is larger than {max_mb} MB. {if_too_large}")
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return raw.decode(encoding, errors)
    except UnicodeDecodeError as error:  # a guess at the code page would garble some languages
        line = raw.count(b"\n", 0, error.start) + 1
        kind = "CSV UTF-8" if Path(path).suffix == ".csv" else "UTF-8"  # as Excel calls it
        raise ValueError(f"{path}, line {line}, is not UTF-8. Save it as {kind}.") from None


def as_spreadsheet_text(value: object) -> object:
    """Quote text that a spreadsheet would otherwise run as a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if risky else value
