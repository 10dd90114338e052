"""Results as text."""

from collections.abc import Sequence


def printable(value: object) -> str:
    """Escape what would break a line or steer the terminal, in a user's label or path."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())
