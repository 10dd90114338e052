"""An answer, and its cells in a table that can be corrected and read again."""

import re
from dataclasses import dataclass

from fewshot._arguments import Label
from fewshot._reading._kinds import UnreadableFile

# Where a spreadsheet would see a formula: at a cell's start, or after a semicolon, by which some
# split a line. Quote marks that are there already count, so that adding one can be undone.
_START = r"(?='*[=+\-@\t\r])(?![+-]?\d+(?:\.\d+)?\Z)"
_INSIDE = r"(?='*(?:=|[+\-@][\w(]))"
_UNGUARDED = re.compile(rf"\A{_START}|(?<=;){_INSIDE}")
_GUARDED = re.compile(rf"\A'{_START}|(?<=;)'{_INSIDE}|\A'(?=[+-]\d+(?:\.\d+)?\Z)")


@dataclass(frozen=True)
class Answer:
    """What a classifier says of one input.

    Attributes:
        path: Its file, if it was given as one.
        label: The nearest class; ``None`` if the input was rejected or could not be read.
        probability: That class's, or ``None`` with the label.
        runner_up: The best class after ``label``, if there is one.
        distance: The squared distance to the nearest class.
        nearest_example: The file or text of that class's nearest example, if that is known.
        error: The ``ValueError`` that says why the file could not be read, or ``None``.
        text: The input, if it was a text.
    """

    path: str | None
    label: Label | None = None
    probability: float | None = None
    runner_up: Label | None = None
    distance: float | None = None
    nearest_example: str | None = None
    error: UnreadableFile | None = None
    text: str | None = None


def to_cell(text: str) -> str:
    """Keep text from acting as a formula."""
    return _UNGUARDED.sub("'", text)


def from_cell(cell: str) -> str:
    """Undo :func:`to_cell`."""
    return _GUARDED.sub("", cell)
