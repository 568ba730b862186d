"""Checking a student's answer, and saying what went wrong in it."""

import dis
import inspect
import linecache
import os
import re
import reprlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, get_args

import numpy as np

from fslkit.lab.style import COLOURS, notice, publish

UNSTATED = inspect.Parameter.empty
_STATUS_COLOURS = {"passed": "green", "unsolved": "grey", "failed": "red"}


class Returned(NamedTuple):
    """What a function of the notebook gave back to a check."""

    code: CodeType
    line: int
    value: Any
    caller: CodeType
    call: int  # the place of the call among the caller's instructions

    def was_used(self) -> bool:
        following = (i for i in dis.get_instructions(self.caller) if i.offset > self.call)
        return next(following).opname != "POP_TOP"


def _place(code: CodeType, line: int) -> str:
    source = linecache.getline(code.co_filename, line).strip()
    return f"  In {code.co_name}, line {line} of its cell: {source}"


def _source(code: CodeType) -> str:
    lines = {line for *_, line in code.co_lines() if line}
    return "".join(linecache.getline(code.co_filename, line) for line in lines)


def _fits(value: Any, kind: Any) -> bool:
    """Loosely: a NumPy or torch scalar is a number, and a list does for a tuple."""
    if kind in (int, float):
        return isinstance(value, int | float | np.number) or getattr(value, "ndim", None) == 0
    if kind in (list, tuple):
        return isinstance(value, list | tuple)
    if options := get_args(kind):
        return any(_fits(value, option) for option in options)
    return not isinstance(kind, type) or isinstance(value, kind)


class _Watch:
    """Notes what the notebook's functions return: those that a check calls, and annotated ones."""

    def __init__(self, cell: FrameType) -> None:
        self.names, self.file = cell.f_globals, cell.f_code.co_filename
        self.last: dict[CodeType, Returned] = {}

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        if event != "return" or frame.f_globals is not self.names or not (caller := frame.f_back):
            return
        code = frame.f_code
        # An exception and a yield leave a function by the same event.
        has_returned = dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN")
        is_plain = code.co_name[0] not in "<_" and not code.co_flags & inspect.CO_GENERATOR
        is_answer = caller.f_code.co_filename == self.file or self._promised(code) is not UNSTATED
        if has_returned and is_plain and is_answer:
            self.last.pop(code, None)  # so that the newest comes last
            self.last[code] = Returned(code, frame.f_lineno, value, caller.f_code, caller.f_lasti)

    def _promised(self, code: CodeType) -> Any:
        """The function's annotation, as in `def mean(values) -> float`."""
        first, *rest = code.co_qualname.split(".")
        function = self.names.get(first)
        for name in rest:
            function = getattr(function, name, None)
        return getattr(function, "__annotations__", {}).get("return", UNSTATED)

    def wrong_return(self) -> str:
        for returned in self.last.values():
            code, line, value, *_ = returned
            kind, place = self._promised(code), _place(code, line)
            is_stated = kind is not UNSTATED
            is_misfit = is_stated and not _fits(value, kind)
            # Where None is one right answer among others, a function may fall off its end for it.
            last_words = _source(code) if is_stated and not is_misfit else place
            needs_value = kind is not None if is_stated else returned.was_used()
            if value is None and needs_value and not re.search(r"\breturn\b", last_words):
                return f"{code.co_name} ended without a `return`, so it gave None.\n{place}"
            if is_misfit:
                wanted = getattr(kind, "__name__", kind)
                return f"{_gave(returned)}, but the type should be {wanted}.\n{place}"
        return ""

    def fault(self, error: Exception) -> str:
        """What is wrong with the answer, unless it is only that one of the asserts failed."""
        if wrong := self.wrong_return():
            return wrong
        frames = [
            (frame.f_code, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals is self.names and frame.f_code.co_filename != self.file
        ]
        # A lesson's helper may assert too. It gives a message, and only answers are annotated.
        is_helper = bool(error.args) and all(self._promised(code) is UNSTATED for code, _ in frames)
        if isinstance(error, AssertionError) and (is_helper or not frames):
            return ""
        raised = f"{type(error).__name__}: {error}".rstrip(": ")
        if frames:
            places = dict.fromkeys(_place(*frame) for frame in frames)
            return "\n".join([f"It raised {raised}", *places])
        if not self.last:
            return raised
        returned = list(self.last.values())[-1]
        place = _place(returned.code, returned.line)
        return f"{_gave(returned)}, and the check then raised {raised}\n{place}"

    def is_unsolved(self, error: Exception) -> bool:
        """torch raises NotImplementedError too, for a module that has no `forward`."""
        *_, (deepest, _) = traceback.walk_tb(error.__traceback__)
        return isinstance(error, NotImplementedError) and deepest.f_globals is self.names


def _gave(returned: Returned) -> str:
    value = returned.value
    return f"{returned.code.co_name} returned {reprlib.repr(value)}, of type {type(value).__name__}"


def _report(status: str, text: str) -> None:
    publish(notice(text, COLOURS[_STATUS_COLOURS[status]]), {"fslkit": {"exercise": status}})


@contextmanager
def check(name: str, *, hint: str, points: float = 1) -> Iterator[None]:
    """Run the asserts in a `with` block, and say whether the answer is right or give the hint.

    If the answer raises an exception, lacks a `return`, or returns another type than its annotation
    names, the report says that in place of the hint, and shows the line.

    `points` is what the exercise is worth. Under nbgrader a failure is raised, so that it counts.

    >>> with check("The size", hint="A float32 takes four bytes."):
    ...     assert 64 * 4 == 256
    ✓ The size is right.
    """
    watch, earlier = _Watch(sys._getframe(2)), sys.getprofile()  # frame 1 is contextlib's
    try:
        try:
            sys.setprofile(earlier or watch)  # a profiler that is running keeps its place
            yield
        finally:
            if earlier is None:
                sys.setprofile(None)
    except Exception as error:
        if os.environ.get("NBGRADER_EXECUTION"):
            raise
        if watch.is_unsolved(error):
            _report("unsolved", f"{name} is not solved yet.\nHint: {hint}")
        else:
            problem = watch.fault(error) or f"{error}\nHint: {hint}"
            _report("failed", f"{name} is not right yet. {problem}")
    else:
        worth = f" {points:g} points." if points not in (0, 1) else ""
        _report("passed", f"✓ {name} is right.{worth}")
