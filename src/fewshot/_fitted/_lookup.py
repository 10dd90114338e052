"""Finding the examples that a user names, so that they can be removed."""

import os
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path

from fewshot import _sources
from fewshot._fitted._examples import Examples, Source
from fewshot._media import Kind, digest_text
from fewshot._validation import PathLike


def find_examples(known: Examples, given: Sequence[PathLike], kind: Kind) -> set[int]:
    """Return the positions of the examples that files, folders, tables or texts stand for.

    An example is found by its content, or by its path if the file is gone or has changed.
    """
    by_digest = known.index_by("digest")
    by_name = known.index_by("name")
    positions: set[int] = set()
    for each in given:
        # A folder stands for the examples that came from it, whatever it holds by now.
        folder = os.path.join(os.path.abspath(os.path.expanduser(each)), "")
        if kind.are_files:
            _refuse_shared_folder(known, Path(folder))
        from_folder = [name for name in by_name if kind.are_files and name.startswith(folder)]
        if from_folder:
            positions.update(chain.from_iterable(by_name[name] for name in from_folder))
            continue
        if kind.are_files and os.path.isdir(folder) and len(known.names) < len(by_digest):
            raise ValueError(
                f"the model does not know which examples came from {each}; put its list of "
                "examples beside the model file, or name the files one by one"
            )
        for name in filter(None, _list_names(known, each, kind, by_digest)):
            is_gone = kind.are_files and not os.path.isfile(name)
            source = Source(os.path.abspath(name)) if is_gone else Source.of(name, kind)
            same_content = by_digest.get(source.digest or "", [])
            same_path = by_name.get(source.name or "", [])
            if same_content and same_path and set(same_content).isdisjoint(same_path):
                raise ValueError(
                    f"{name} has the path of one example and the content of another; delete "
                    "the file to mean the first, or rename it to mean the second"
                )
            found = same_content or same_path
            if not found:
                raise ValueError(
                    f"{name} is not one of the model's examples, by content or by path; a path "
                    "is known only if the list of examples lies beside the model file"
                )
            positions.update(found)
    return positions


def _list_names(
    known: Examples, given: PathLike, kind: Kind, digests: Collection[str]
) -> list[str]:
    path = os.path.expanduser(given)
    if not kind.are_files and kind.is_file(os.path.basename(path)) and os.path.isfile(path):
        text = _sources.read_text(path)  # In a folder per class, a whole file is one example.
        if digest_text(text) in digests:
            return [text]
    if _sources.holds_items(given) and os.path.exists(path):
        return _sources.items_in(
            _sources.with_default_text_columns(given, known.text_columns), kind
        )
    return [path if kind.are_files else os.fspath(given)]


def _refuse_shared_folder(known: Examples, folder: Path) -> None:
    """Refuse the folder of a label, if some of its files also lie in another label's folder."""
    for labels in known.labels:
        if not isinstance(labels, tuple) or folder.name not in labels:
            continue
        for other in labels:
            if other != folder.name and (folder.parent / other).is_dir():
                raise ValueError(
                    f"some examples in {folder} also have the label {other!r}; to drop only the "
                    f"label {folder.name!r}, fit again without its folder, and to remove the "
                    "examples, name their files"
                )
