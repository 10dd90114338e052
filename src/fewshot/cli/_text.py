"""Results as text."""

import sys
import unicodedata
from collections.abc import Sequence

# Invisible, but part of how Persian, Indic scripts, emoji and flags are written.
_JOINERS = {"\u200c", "\u200d", *map(chr, range(0xE0020, 0xE0080))}
_CELL_WIDTH = 100


def printable(value: object) -> str:
    """Escape what would break a line or steer the terminal, in a user's label, text or path."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if _is_harmless(c) else repr(c)[1:-1] for c in text)


def _is_harmless(character: str) -> bool:
    newer_than_python = unicodedata.category(character) == "Cn"
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or character in _JOINERS or is_space or newer_than_python


def shortened(text: str) -> str:
    """Cut a user's text to what a table can show."""
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 3]}..."


def say(kind: str, message: object) -> None:
    """Print one line on stderr."""
    line = " ".join(str(message).split("\n"))
    line = line.replace("\\u200c", "\u200c").replace("\\u200d", "\u200d")  # as repr() left them
    print(f"fewshot: {kind}: {printable(line)}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())
