"""The records in which a model says what the commands should show. They need no torch."""

from collections.abc import Sequence
from typing import NamedTuple

_MAX_ROWS = 10
_MAX_TEXT_LENGTH = 100


class Table(NamedTuple):
    """A table to print."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Picture(NamedTuple):
    """An image file to draw on a contact sheet. A file that is unknown or gone is drawn grey."""

    path: str | None
    caption: str


class Prediction(NamedTuple):
    """A model's answer for one input, in each form that ``fewshot predict`` can show.

    Attributes:
        line: The cells that follow the input on a line of plain output.
        record: The keys and values that follow the input in JSON.
        cells: The values for the CSV columns that the model's rule names.
        caption: The words under the input's picture on a contact sheet.
        confidence: A key for sorting, which is lowest for the least sure answer.
        labels: The labels into whose folders ``--sort-into`` copies the input.
    """

    line: Sequence[str]
    record: dict[str, object]
    cells: Sequence[object]
    caption: str
    confidence: tuple[float, ...]
    labels: Sequence[object] = ()


class Scorecard(NamedTuple):
    """How well a model did on labelled data, in each form that ``fewshot evaluate`` can show.

    Attributes:
        headline: One line with the main figure.
        details: The lines and tables that follow the headline.
        record: All of the results, for JSON.
        mistakes: The pictures that show each mistake, starting with the worst mistake.
    """

    headline: str
    details: Sequence[str | Table]
    record: dict[str, object]
    mistakes: Sequence[Sequence[Picture]]


def tabulate_first(
    title: str, header: Sequence[str], rows: Sequence[Sequence[object]]
) -> list[str | Table]:
    """Return a title and a table of the first rows. Without rows, there is nothing to print."""
    if not rows:
        return []
    if len(rows) > _MAX_ROWS:
        title += f" ({_MAX_ROWS} of {len(rows)} shown)"
    return ["", f"{title}:", Table(header, rows[:_MAX_ROWS])]


def percent(share: float | None) -> str:
    """Return a share as a whole percentage, or a dash if there is none."""
    return "-" if share is None else f"{share:.0%}"


def name_item(path: str | None, text: str | None) -> str:
    """Return an item's whole path, or else as much of its text as a table can show."""
    if path or not text:
        return path or ""
    return text if len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 3] + "..."


def join_labels(labels: Sequence[object]) -> str:
    """Return labels as one text for people to read."""
    return ", ".join(map(str, labels))
