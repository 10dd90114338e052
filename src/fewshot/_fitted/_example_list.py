"""The private list beside a model file, which names the model's examples.

A model file holds no text and no path, so that it can be shared. The list has one row for each
example. A row counts only if its digest fits both its own name and one of the model's examples. So
a list that is old, edited or from another model may name fewer examples, but never a wrong one.
"""

import json
import os
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fewshot._fitted._examples import Examples
from fewshot._media import Kind, digest_bytes
from fewshot._sources import format_csv_row, from_cell, read_cells, to_cell
from fewshot._storage import write_atomically
from fewshot._validation import PathLike, warn

E = TypeVar("E", bound=Examples)


def write_example_list(model: PathLike, examples: Examples, kind: Kind | None) -> None:
    """Write the list for a model file, if any example has a name. Only its owner may read it."""
    rows = [["path" if kind is None else kind.column, "label", "digest"]]
    for source, label in zip(examples.sources, examples.labels, strict=True):
        if source is not None and source.name is not None:
            # The name is written as the reader of tables will give it back.
            name = source.name.replace("\r\n", "\n").replace("\r", "\n").strip()
            name = name.encode(errors="replace").decode()
            cell = json.dumps(label, ensure_ascii=False) if isinstance(label, tuple) else str(label)
            tie = _tie(source.content or "", name)
            rows.append([to_cell(name), to_cell(cell), f"{tie}-{_short_hash(cell)}"])
    if len(rows) == 1:
        return
    path = _find_list(model)
    if path.exists() and "digest" not in _read_first_line(path):
        raise FileExistsError(
            f"the list of the model's examples would replace {path}, which is no such list; "
            "rename that file, or give the model another name"
        )
    if path.exists() and _has_unused_edits(path, rows):
        backup = path.with_suffix(f".{digest_bytes(path.read_bytes())[:8]}.csv")
        write_atomically(backup, path.read_bytes(), private=True)
        warn(f"{path} had edits that the model has not learned, so they are kept in {backup}")
    content = "".join(f"{format_csv_row(row)}\n" for row in rows)
    write_atomically(path, content.encode(), private=True)


def read_example_list(model: PathLike, examples: E) -> E:
    """Return the examples with the names that the list beside a model file has for them."""
    path = _find_list(model)
    if not path.exists() or not any(examples.sources):
        return examples
    try:
        rows = _read_rows(path)
    except (OSError, ValueError) as error:
        warn(f"{path} cannot be read ({error}), so the model cannot name its examples")
        return examples

    names: dict[str | None, deque[str]] = {}  # Copies of one file may have several names.
    for name, _, marks in rows:
        digest, _, _ = marks.partition("-")
        if marks.startswith(_tie(digest, name)):
            names.setdefault(digest, deque()).append(name)
    sources = []
    for source in examples.sources:
        if source is not None and source.name is None and names.get(source.content):
            source = source._replace(name=names[source.content].popleft())
        sources.append(source)
    return replace(examples, sources=sources)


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
    return target.with_name(target.name.removesuffix(".pt") + ".examples.csv")


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline()


def _tie(digest: str, name: str) -> str:
    """Return the digest of an example's content, followed by one that also covers its name."""
    return f"{digest}-{_short_hash(digest + name)}"
