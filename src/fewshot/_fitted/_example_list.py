"""The private list beside a model file, which names the model's examples.

A model file holds no text and no path, so that it can be shared. The list has one row for each
example. A row counts only if its digest fits both its own name and one of the model's examples,
with its label. So a list that is old, edited or from another model may name fewer examples, but
never a wrong one.
"""

import json
import os
import re
from collections import deque
from dataclasses import replace
from pathlib import Path

from fewshot._fitted._examples import Examples
from fewshot._fitted._state import E
from fewshot._media import Kind, digest_bytes
from fewshot._sources import format_csv_row, from_cell, read_cells, to_cell
from fewshot._storage import write_atomically
from fewshot._validation import PathLike, warn

# If a byte of a file's name is not UTF-8, the list has an escape such as \udce9 in its place.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


def write_example_list(model: PathLike, examples: Examples, kind: Kind | None) -> None:
    """Write the list for a model file. Only its owner may read it.

    If no example has a name, no new list is made, and an old one is emptied.
    """
    examples = read_example_list(model, examples)  # The old list may know more of the names.
    rows = [["path" if kind is None else kind.column, "label", "digest"]]
    for source, label in zip(examples.sources, examples.labels, strict=True):
        if source is not None and source.name is not None:
            # The name is written as the reader of tables will give it back.
            name = source.name.replace("\r\n", "\n").replace("\r", "\n").strip()
            name = name.encode(errors="backslashreplace").decode()
            cell = _write_label(label)
            tie = _tie(source.content or "", name)
            rows.append([to_cell(name), to_cell(cell), f"{tie}-{_short_hash(cell)}"])
    path = _find_list(model)
    has_old_list = path.exists() and "digest" in _read_first_line(path)
    if len(rows) == 1 and not has_old_list:
        return
    if path.exists() and not has_old_list:
        raise FileExistsError(
            f"the list of the model's examples would replace {path}, which is no such list; "
            "rename that file, or give the model another name"
        )
    if has_old_list and _has_unused_edits(path, rows):
        backup = path.with_suffix(f".{digest_bytes(path.read_bytes())[:8]}.csv")
        write_atomically(backup, path.read_bytes(), private=True)
        warn(f"{path} had edits that the model has not learned, so they are kept in {backup}")
    content = "".join(f"{format_csv_row(row)}\n" for row in rows)
    write_atomically(path, content.encode(), private=True)


def read_example_list(model: PathLike, examples: E) -> E:
    """Return the examples with the names that the list beside a model file has for them."""
    path = _find_list(model)
    lacks_names = any(source and source.name is None for source in examples.sources)
    if not lacks_names or not path.exists():
        return examples
    try:
        rows = _read_rows(path)
    except (OSError, ValueError) as error:
        warn(f"{path} cannot be read ({error}), so the model cannot name its examples")
        return examples

    names: dict[tuple[str | None, str], deque[str]] = {}  # Copies of a file may have several names.
    for name, _, marks in rows:
        digest, _, _ = marks.partition("-")
        tie, _, label_hash = marks.rpartition("-")
        if tie == _tie(digest, name):
            names.setdefault((digest, label_hash), deque()).append(_restore_bytes(name))
    sources = []
    for source, label in zip(examples.sources, examples.labels, strict=True):
        if source is not None and source.name is None:
            fitting_names = names.get((source.content, _short_hash(_write_label(label))))
            if fitting_names:
                source = source._replace(name=fitting_names.popleft())
        sources.append(source)
    return replace(examples, sources=sources)


def _write_label(label: object) -> str:
    return json.dumps(label, ensure_ascii=False) if isinstance(label, tuple) else str(label)


def _restore_bytes(name: str) -> str:
    """Undo the escapes in a path. A text stays as it is."""
    if not os.path.isabs(name):
        return name
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), name)


def _read_rows(path: Path) -> list[list[str]]:
    """Return the name, the label and the digests of each row."""
    grid = read_cells(path, lambda cells: cells.count("digest"))
    names = ["text" if "text" in grid.header else "path", "label", "digest"]
    columns = [grid.header.index(name) for name in names]
    return [[from_cell(cells[column]) for column in columns] for cells in grid.rows.values()]


def _has_unused_edits(path: Path, new_rows: list[list[str]]) -> bool:
    """Return whether someone has changed a row of the list to something that the model lacks."""
    try:
        rows = _read_rows(path)
    except ValueError:
        return True
    learned = {(from_cell(name), from_cell(label)) for name, label, _ in new_rows}
    for name, label, marks in rows:
        digest, _, _ = marks.partition("-")
        if marks != f"{_tie(digest, name)}-{_short_hash(label)}" and (name, label) not in learned:
            return True
    return False


def _short_hash(text: str) -> str:
    return digest_bytes(text.strip().encode(errors="replace"))[:8]


def _find_list(model: PathLike) -> Path:
    target = Path(os.path.realpath(os.path.expanduser(model)))
    if target.suffix == ".pt":
        return target.with_suffix(".examples.csv")
    return target.with_name(f"{target.name}-examples.csv")  # No two models may share a list.


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline()


def _tie(digest: str, name: str) -> str:
    """Return the digest of an example's content, followed by one that also covers its name."""
    return f"{digest}-{_short_hash(digest + name)}"
