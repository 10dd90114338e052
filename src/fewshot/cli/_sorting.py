"""Copying files into the folders of their labels, for ``--sort-into``."""

import filecmp
import itertools
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fewshot._media import Kind, digest_bytes, is_hidden_or_system
from fewshot._sources import UNLABELLED_FOLDER, Row, folder_name_of
from fewshot.cli._terminal import printable

_MAX_STEM_BYTES = 200  # This leaves room for a suffix in the 255 bytes that a name may have.


def refuse_among_inputs(flag: str, folder: str, inputs: Sequence[str]) -> None:
    """Refuse to write files inside a folder that the inputs are read from."""
    root = Path(folder).expanduser().resolve()
    for path in inputs:
        if root.is_relative_to(Path(path).expanduser().resolve()):
            raise ValueError(
                f"{flag} names a folder inside {path}, where the next command would take the new "
                "files for inputs; name a folder outside the inputs"
            )


class Sorter:
    """Copies files into subfolders. It never moves a file, and never replaces one.

    A file whose content lay in a subfolder before is not copied, as the user may have put it there.
    """

    def __init__(
        self, folder: str, sources: Sequence[str], rows: Sequence[Row], kind: Kind
    ) -> None:
        if not kind.are_files and not all(row.text_file for row in rows):
            raise ValueError(
                "--sort-into copies files, but these texts are lines or rows; pass a folder with "
                "one .txt file for each text, or leave out --sort-into"
            )
        refuse_among_inputs("--sort-into", folder, sources)
        self._root = Path(folder).expanduser()
        if self._root.exists() and not self._root.is_dir():
            raise ValueError(f"--sort-into needs a folder, but {folder} is a file")
        self._source_of: dict[Path, Path] = {}  # For each copy, the file that it was made from.
        self._earlier = _digest_sorted_files(self._root, rows)
        self._n_left = 0

    def copy(self, row: Row, labels: Iterable[object]) -> None:
        """Copy an item's file into the folder of each label. Without a label, it is unlabelled."""
        path = row.text_file or row.item
        source = Path(path).resolve()
        if self._earlier and digest_bytes(source.read_bytes()) in self._earlier:
            self._n_left += 1
            return
        name = os.path.basename(path)
        for folder_name in list(map(folder_name_of, labels)) or [UNLABELLED_FOLDER]:
            folder = self._root / folder_name
            folder.mkdir(parents=True, exist_ok=True)
            for target in _propose_paths(folder / name, source):
                if self._source_of.get(target, source) == source and _try_copy(source, target):
                    self._source_of[target] = source
                    break

    def report(self) -> None:
        """Say how many copies each folder got, and how many files were sorted before."""
        counts = Counter(copy.parent for copy in self._source_of)
        for folder, n_files in sorted(counts.items()):
            print(f"Files copied into {printable(folder)}: {n_files}", file=sys.stderr)
        if self._n_left > 0:
            root = printable(self._root)
            print(f"Files already in {root}, left where they are: {self._n_left}", file=sys.stderr)


def _digest_sorted_files(root: Path, rows: Sequence[Row]) -> set[str]:
    """Return the digests of the files in the subfolders that may be copies of the inputs."""
    paths = [row.text_file or row.item for row in rows]
    inputs = {Path(path).resolve() for path in paths if os.path.isfile(path)}
    sizes = {file.stat().st_size for file in inputs}
    digests = set()
    for file in root.glob("*/*"):
        if is_hidden_or_system(file.parent.name) or not file.is_file():
            continue
        if file.stat().st_size in sizes and file.resolve() not in inputs:
            digests.add(digest_bytes(file.read_bytes()))
    return digests


def _propose_paths(target: Path, source: Path) -> Iterator[Path]:
    """Yield the file's own name, and then names that are unlikely to be taken."""
    yield target
    stem = os.fsencode(target.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    mark = digest_bytes(os.fsencode(source))[:8]
    yield target.with_stem(f"{stem}-{mark}")
    for number in itertools.count(2):
        yield target.with_stem(f"{stem}-{mark}-{number}")


def _try_copy(source: Path, target: Path) -> bool:
    """Return whether the target now has the source's content, as it may from an earlier run."""
    try:
        copy = target.open("xb")
    except FileExistsError:
        return target.is_file() and filecmp.cmp(source, target, shallow=False)
    try:
        with copy, source.open("rb") as original:
            shutil.copymode(source, target)
            shutil.copyfileobj(original, copy)
    except BaseException:
        target.unlink()
        raise
    return True
