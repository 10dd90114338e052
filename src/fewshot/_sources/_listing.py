"""Listing the items at any path that a user names: a folder, a table or a single file.

The entry points come first. Below them are the parts for folders: a folder per class, a folder of
splits such as ``train`` and ``test``, and the walk that finds the files.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, NoReturn

from fewshot._media import (
    IMAGES,
    KINDS,
    OTHER_FORMATS,
    TEXTS,
    Kind,
    TextFile,
    is_hidden_or_system,
)
from fewshot._sources._cells import is_table_file, read_text, refuse_other_file
from fewshot._sources._columns import (
    ColumnOptions,
    choose_columns,
    choose_kind,
    describe_choice,
    kind_of_files,
)
from fewshot._sources._labels import UNLABELLED, refuse_two_spellings
from fewshot._sources._masks import refuse_masks
from fewshot._sources._records import is_fasttext, parse_fasttext
from fewshot._sources._table import (
    MAX_SHOWN,
    Row,
    Table,
    as_table,
    check_exists,
    choose_separator,
    refuse_empty_items,
    table_rows,
    with_blank_lines,
)
from fewshot._validation import PathLike, check_integers, warn

ROBOFLOW_TABLE = "_classes.csv"  # One of Roboflow's exports puts this table beside the images.
_MAX_DEPTH = 100  # folders inside each other

# These patterns match folder names in lower case, such as "train", "seg_test" and "val-images".
_SPLIT_WORDS = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?|dev|eval",
    "test": "test(ing)?|h[oe]ld[ _-]?out",
}
_USUAL_PREFIX = "((seg|data|images?|imgs?)[ _-])?"
_USUAL_SUFFIX = "([ _-]?(set|data|images?|imgs?))?"
# Data sets often have such folders beside their splits.
_BESIDE_SPLITS = re.compile(
    r"(.*[ _-])?(pred(ict(ion)?)?|inference|unlabell?ed|unsup|extra|sample|example|all|raw"
    r"|original|backup|image|img|mask|annotation|label|ground[ _-]?truth)s?([ _-].*)?"
)


class Listing(NamedTuple):
    """The examples in a folder or a table, and their kind."""

    kind: Kind
    rows: list[Row]


class Splits(NamedTuple):
    """The subfolders of a data set that is divided into splits.

    Attributes:
        train: The folder to learn from, if there is one.
        held_out: The folders for validation, followed by those for testing.
    """

    train: Path | None
    held_out: list[Path]


# Entry points


def list_examples(
    source: PathLike, kind: Kind | None = None, *, own_labels: bool = False
) -> Listing:
    """List the examples in a folder per class or in a table, each with its label.

    Files are sorted by class and then by path, and a table's texts keep their order.

    Args:
        source: The folder or the table.
        kind: The kind of the items. By default it is found from the same pass over the source.
        own_labels: Set this if the caller pairs the rows with labels of its own. A table then
            gives every row in the table's order, without a label, and needs no column of labels.
    """
    table = find_table(source, labelled=True)
    if table is None:
        path = check_exists(source)
        _refuse_single_item(path)
        return _list_class_folders(path, kind)
    kind = kind or choose_kind(table.records, table.options)
    # Someone who passes Roboflow's folder has not seen its table, and expects a folder's order.
    if own_labels and not check_exists(source).is_dir():
        rows = table_rows(table, kind, labelled=False)
        refuse_empty_items(rows, kind)
    else:
        rows = table_rows(table, kind)
        if kind.are_files:
            rows.sort(key=lambda row: (row.label, row.item))
    return Listing(kind, rows)


def labelled_rows(source: PathLike, kind: Kind, *, own_labels: bool = False) -> list[Row]:
    """Return only the rows that :func:`list_examples` finds."""
    return list_examples(source, kind, own_labels=own_labels).rows


def labelled_files(
    source: PathLike, kind: Kind, max_per_class: int | None = None
) -> dict[str, list[str]]:
    """Return the sorted files of each class."""
    if max_per_class is not None:
        check_integers(1, max_per_class=max_per_class)
    files_by_class: dict[str, list[str]] = {}
    for row in labelled_rows(source, kind):
        files_by_class.setdefault(row.label, []).append(row.item)
    return {label: files[:max_per_class] for label, files in files_by_class.items()}


def rows_in(sources: Iterable[PathLike], kind: Kind) -> list[Row]:
    """List the items of several sources in turn, without labels.

    A source is a folder, a table or the file of one item. For texts, any other file holds one text
    on each line, and ``-`` stands for stdin.
    """
    rows = []
    for source in sources:
        path = os.path.expanduser(source)
        if table := find_table(source, labelled=False):
            found = table_rows(table, kind, labelled=False)
        elif os.path.isdir(path):
            found = _list_folder(path, kind)
        elif kind.are_files:
            found = [_list_single_file(path, kind)]
        else:
            found = _list_lines(path)
        if not found:
            raise ValueError(f"there are no {kind.name}s in {path}")
        rows += found
    return rows


def items_in(source: PathLike, kind: Kind) -> list[str]:
    """Return only the items that :func:`rows_in` finds in one source."""
    return [row.item for row in rows_in([source], kind)]


def kind_in(source: PathLike) -> Kind:
    """Return the registered kind of input that a folder or a table of examples holds."""
    if not isinstance(source, Table):
        path = check_exists(source)
        if path.is_dir():
            return _choose_kind(_walk(path)) or IMAGES
        if kind := kind_of_files([path.name]):
            return kind
    table = as_table(source)
    return choose_kind(table.records, table.options)


def kind_in_pool(source: PathLike) -> Kind:
    """Like :func:`kind_in`, for items without labels. Those may be the lines of a text file."""
    path = os.path.expanduser(source)
    if isinstance(source, Table) or os.path.isdir(path) or is_table_file(path):
        return kind_in(source)
    return kind_of_files([path]) or TEXTS


def holds_items(path: object) -> bool:
    """Return whether this names a folder, a table or a file of lines, and not a single item."""
    if isinstance(path, Table):
        return True
    if not isinstance(path, str | os.PathLike):
        return False
    expanded = os.path.expanduser(path)
    return os.path.isdir(expanded) or is_table_file(expanded) or expanded.lower().endswith(".txt")


def expand_paths(paths: Iterable[PathLike], kind: Kind) -> list[str]:
    """In a list of paths, replace each folder and table with the files that it holds."""
    return [row.item for row in rows_in(paths, kind)]


def training_split_of(source: PathLike) -> PathLike:
    """Return the training split of a folder of splits, and any other source as it is."""
    splits = splits_in(Path(source).expanduser())
    return source if splits is None or splits.train is None else splits.train


def describe_columns(source: PathLike, kind: Kind, *, labelled: bool = True) -> str | None:
    """Return a sentence on which columns of a table are used, or ``None`` for another source."""
    table = find_table(source, labelled)
    if table is None:
        return None
    columns = choose_columns(table.records, table.options, kind, labelled)
    description = describe_choice(table.records, columns, kind, labelled)
    if table.options.multi_label and (separator := choose_separator(table, columns)):
        description += f" Labels are separated by {separator!r}."
    return description


def find_table(source: PathLike, labelled: bool) -> Table | None:
    """Open the table that a source stands for, if it stands for one.

    Examples need labels, so a file of examples is a table whatever its name.
    """
    if isinstance(source, Table):
        return source
    if not labelled:
        is_folder = os.path.isdir(os.path.expanduser(source))
        return as_table(source) if is_table_file(source) and not is_folder else None
    path = check_exists(source)
    if not path.is_dir():
        return None if kind_of_files([path.name]) else as_table(path)
    if (path / ROBOFLOW_TABLE).is_file() and not subfolders(path):
        return as_table(path / ROBOFLOW_TABLE)
    return None


# Single files


def _refuse_single_item(path: Path) -> None:
    kind = kind_of_files([path.name])
    if kind is not None and not path.is_dir():
        raise ValueError(f"{path} is one {kind.name}; pass a folder with one subfolder per class")


def _make_row(path: str, kind: Kind, label: str = "") -> Row:
    """Return the row for a file that holds one item."""
    if kind.are_files:
        return Row(path, label, path)
    text = TextFile(read_text(path).strip())
    text.path = path
    return Row(text, label, path, {"file": os.path.abspath(path)})


def _list_single_file(path: str, kind: Kind) -> Row:
    if path == "-" or path.lower().endswith(".txt"):
        name = "stdin" if path == "-" else path
        raise ValueError(
            f"{name} is for texts, but this model reads {kind.name}s; "
            "pass their files, a folder, or a CSV with a path column"
        )
    if not kind.is_file(path):
        refuse_other_file(path)
    if not os.path.lexists(path):
        message = f"there is no {kind.name} or folder at {path[:MAX_SHOWN]}"
        if not Path(path).suffix:
            message += f"; this model reads {kind.name}s, not texts"
        raise FileNotFoundError(message)
    return _make_row(path, kind)


def _list_lines(path: str) -> list[Row]:
    """Return a row for each line of a text file. The item of a blank line is empty."""
    suffix = Path(path).suffix.lower()
    if suffix in IMAGES.suffixes or suffix in OTHER_FORMATS:
        raise ValueError(
            f"{path} is an image, but this model reads texts; pass a .txt, .csv or .jsonl file"
        )
    if path != "-" and not os.path.exists(path):
        raise FileNotFoundError(
            f"there is no file at {path[:MAX_SHOWN]!r}; pass texts in a .txt, .csv or .jsonl "
            "file, in a list from Python, or on stdin with -"
        )
    text = read_text(path)
    lines = dict(enumerate(map(str.strip, text.split("\n")), 1))
    blank = [number for number, line in lines.items() if not line]
    if is_fasttext(text, ColumnOptions().score_header):  # Its labels are not part of the texts.
        records = parse_fasttext(Path(path), text)
        texts = {number: cells["text"] for number, cells in records.rows.items()}
        blank = []  # One of its texts may span several lines.
    else:
        texts = {number: line for number, line in lines.items() if line}

    def locate(number: int) -> str:
        return f"{path}, line {number}"

    rows = {number: Row(item, "", locate(number)) for number, item in texts.items()}
    return list(with_blank_lines(rows, blank, locate).values())


# A folder per class


def _list_class_folders(folder: Path, kind: Kind | None) -> Listing:
    """Walk each class's folder once, check the layout, and return the examples."""
    class_folders, loose_files = _scan(folder)
    if splits := _find_splits(class_folders):
        example = splits.train or splits.held_out[0]
        raise ValueError(f"{folder} holds splits, not classes; pass one, such as {example}")

    class_folders = _leave_out_unlabelled(class_folders)
    walked = {path: list(_walk(path, root=folder)) for path in class_folders}
    all_files = [*loose_files, *chain.from_iterable(walked.values())]
    kind = kind or _choose_kind(all_files) or IMAGES

    # A loose .txt file beside the classes is more likely a README than an example.
    if kind.are_files or not class_folders:
        misplaced = [name for name in loose_files if kind.is_file(name)]
        if misplaced or not class_folders:
            _refuse_other_kind(folder, all_files, kind)
            _refuse_loose_files(folder, misplaced, kind)

    files_by_class = {path: _select_files(path, files, kind) for path, files in walked.items()}
    _refuse_classes_one_level_down(folder, files_by_class, kind)
    if empty := [str(path) for path, files in files_by_class.items() if not files]:
        _refuse_other_kind(folder, all_files, kind)
        raise ValueError(
            f"there are no {kind.name}s in the class folder {', '.join(empty)}; add some, or "
            "remove the folder"
        )
    _refuse_split_among_classes(class_folders)
    if kind is IMAGES:
        refuse_masks(folder, list(files_by_class.values()))

    labels = {path: _to_label(path.name) for path in class_folders}
    refuse_two_spellings(folder, labels.values())
    pairs = [(labels[path], file) for path, files in files_by_class.items() for file in files]
    return Listing(kind, [_make_row(file, kind, label) for label, file in sorted(pairs)])


def _leave_out_unlabelled(folders: list[Path]) -> list[Path]:
    """Drop a folder such as ``unlabelled``, or CVAT's ``no_label``."""
    classes = [path for path in folders if not UNLABELLED.fullmatch(path.name)]
    if folders and not classes:
        raise ValueError(
            f"nothing in {folders[0].parent} is labelled yet; make a folder for each class beside "
            f"{folders[0].name}, and move the files into those"
        )
    for path in sorted(set(folders) - set(classes)):
        if n_files := len(list(_walk(path))):
            warn(f"{path} is not a class, so its files are left out ({n_files} in all)")
    return classes


def _to_label(folder_name: str) -> str:
    # macOS stores the accents in file names decomposed, but keyboards type them composed.
    return unicodedata.normalize("NFC", folder_name)


def _refuse_loose_files(folder: Path, misplaced: list[str], kind: Kind) -> NoReturn:
    problem = f"{misplaced[0]} is in no class" if misplaced else "the folder has no subfolders"
    raise ValueError(
        f"{folder} must hold one subfolder of {kind.name}s per class, but {problem}; move each "
        f"{kind.name} into its class's folder, or pass a CSV with the columns {kind.column} and "
        "label"
    )


def _refuse_classes_one_level_down(
    folder: Path, files_by_class: dict[Path, list[str]], kind: Kind
) -> None:
    """Refuse a folder whose only class seems to be the folder that holds the real classes."""
    filled = [path for path, files in files_by_class.items() if files]
    if len(filled) != 1:
        return
    only_class = filled[0]
    folders_with_files = {os.path.dirname(file) for file in files_by_class[only_class]}
    inner = only_class
    while str(inner) not in folders_with_files and (children := subfolders(inner)):
        if len(children) > 1:
            raise ValueError(
                f"{folder} would give the one class {only_class.name!r}, whose {kind.name}s all "
                f"lie in further folders; pass {inner} if those folders are the classes, or else "
                f"move the {kind.name}s up"
            )
        inner = children[0]


def _refuse_split_among_classes(class_folders: list[Path]) -> None:
    """Refuse a class that is named like a split, and has the same subfolders as another class."""
    for suspect in _match_split_names(class_folders):
        own_names = _list_subfolder_names(suspect)
        others = [path for path in class_folders if path != suspect]
        if len(own_names) > 1 and any(
            len(own_names & _list_subfolder_names(other)) > 1 for other in others
        ):
            raise ValueError(
                f"{suspect} could be a class or a split; if its subfolders are the classes, pass "
                "that folder alone, and otherwise give it another name"
            )


# A folder of splits


def splits_in(folder: Path) -> Splits | None:
    """Return the splits in a folder, or ``None`` if its subfolders are not splits."""
    return _find_splits(subfolders(folder)) if folder.is_dir() else None


def _find_splits(folders: list[Path]) -> Splits | None:
    split_of = _match_split_names(folders)
    # One such name proves nothing: "train" may be a class beside "bus".
    if len(split_of) < 2:
        return None
    if others := [path for path in folders if path not in split_of]:
        # Even "train" and "test" are classes beside others, if they hold no classes themselves.
        if not any(map(_holds_classes, split_of)):
            return None
        _check_folders_beside_splits(list(split_of), others)
    training = [_skip_repeated_name(path) for path, split in split_of.items() if split == "train"]
    held_out = [_skip_repeated_name(path) for path, split in split_of.items() if split != "train"]
    if len(training) > 1:
        names = " and ".join(map(str, training))
        raise ValueError(f"{names} could each be the training split; pass one of them")
    return Splits(training[0] if training else None, held_out)


def _check_folders_beside_splits(splits: list[Path], others: list[Path]) -> None:
    """Refuse a layout that may as well be classes, some of which are named like splits."""
    kind = _choose_kind(chain.from_iterable(map(_walk, splits))) or IMAGES
    possible_classes = [
        path
        for path in others
        if not _BESIDE_SPLITS.fullmatch(path.name.lower()) and _choose_kind(_walk(path)) is kind
    ]
    if not possible_classes:
        return
    folder = splits[0].parent
    split_names = " and ".join(repr(path.name) for path in splits)
    other_names = ", ".join(repr(path.name) for path in possible_classes[:5])
    nested = [path for path in splits if _holds_classes(path)]
    advice = (
        f"if all these folders are classes, move the {kind.name}s of "
        f"{' and '.join(map(str, nested))} out of their subfolders, and remove those subfolders"
    )
    is_one_stray_folder = len(possible_classes) == 1 and not subfolders(possible_classes[0])
    if nested != splits or not is_one_stray_folder:
        raise ValueError(
            f"it is not clear whether {folder} holds splits or classes, because {split_names} lie "
            f"beside {other_names}; to learn from the subfolders of a split, pass that split, such "
            f"as {nested[0]}; {advice}"
        )
    warn(f"{split_names} in {folder} are taken for splits, so {other_names} is left out; {advice}")


def _match_split_names(folders: list[Path]) -> dict[Path, str]:
    """Return the split that each folder is named after, in the order train, val, test.

    A name counts if it is a usual one, such as ``train_set``. It also counts if another name
    differs from it only in the split, as ``asl_train`` does from ``asl_test``.
    """
    matches = {}
    splits_by_affixes: dict[tuple[str, str], set[str]] = {}
    for split, words in _SPLIT_WORDS.items():
        pattern = re.compile(rf"(?P<prefix>.*[ _-])?({words})(?P<suffix>[ _\d-].*|{_USUAL_SUFFIX})")
        for path in folders:
            if match := pattern.fullmatch(path.name.lower()):
                affixes = (match["prefix"] or "", match["suffix"])
                matches[path] = (split, affixes)
                splits_by_affixes.setdefault(affixes, set()).add(split)

    split_of = {}
    for path, (split, (prefix, suffix)) in matches.items():
        is_usual = re.fullmatch(_USUAL_PREFIX, prefix) and re.fullmatch(_USUAL_SUFFIX, suffix)
        if is_usual or len(splits_by_affixes[prefix, suffix]) > 1:
            split_of[path] = split
    return split_of


def _holds_classes(folder: Path) -> bool:
    return bool(subfolders(folder)) or (folder / ROBOFLOW_TABLE).is_file()


def _skip_repeated_name(folder: Path) -> Path:
    """Return the inner folder of ``train/train``, which unpacking an archive often gives."""
    if _list_subfolder_names(folder) == {folder.name}:
        return folder / folder.name
    return folder


# The files in a folder


def find_files(folder: PathLike, kind: Kind, root: Path | None = None) -> list[str]:
    """List the files of one kind at any depth under ``folder``, sorted.

    Links to folders are followed, unless they lead back up, or to another place inside ``root``.
    """
    return _select_files(folder, _walk(folder, root), kind)


def subfolders(folder: Path) -> list[Path]:
    """List the folders directly inside ``folder``, sorted, without links that lead back up."""
    return _scan(folder)[0]


def _list_subfolder_names(folder: Path) -> set[str]:
    return {path.name for path in subfolders(folder)}


def _list_folder(folder: str, kind: Kind) -> list[Row]:
    """List a folder's items, in the order that they have as examples if it holds classes."""
    all_files = list(_walk(folder))
    files = _select_files(folder, all_files, kind)
    if not files:
        _refuse_other_kind(folder, all_files, kind)
    prefix = os.path.join(folder, "")

    def find_label(file: str) -> str:
        return _to_label(file.removeprefix(prefix).partition(os.sep)[0])

    # The sort is stable, so the files of one class stay sorted by path.
    return [_make_row(file, kind) for file in sorted(files, key=find_label)]


def _scan(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the subfolders, and the names of the files, that lie directly inside ``folder``."""
    folders = []
    file_names = []
    resolved = folder.resolve()
    for path in folder.iterdir():
        if is_hidden_or_system(path.name):
            continue
        if not path.is_dir():
            file_names.append(path.name)
        elif not resolved.is_relative_to(path.resolve()):
            folders.append(path)
    return sorted(folders), sorted(file_names)


def _walk(folder: PathLike, root: Path | None = None) -> Iterator[str]:
    """Yield every file under ``folder``, except hidden files and others that tools leave behind."""
    # These folders are walked anyway, so a link into one of them would give its files twice.
    covered = [Path(path).resolve() for path in (folder, root) if path]
    followed: set[Path] = set()

    def should_enter(path: str) -> bool:
        if not os.path.islink(path):
            return True
        target = Path(path).resolve()
        if target in followed or any(target.is_relative_to(start) for start in covered):
            return False
        followed.add(target)
        starts = [*covered, Path(path).parent.resolve()]
        leads_back_up = any(start.is_relative_to(target) for start in starts)
        return not leads_back_up

    def fail(error: OSError) -> NoReturn:
        raise error  # By default, os.walk would skip an unreadable folder in silence.

    for parent, folder_names, file_names in os.walk(folder, onerror=fail, followlinks=True):
        if parent.count(os.sep) - os.fspath(folder).count(os.sep) > _MAX_DEPTH:
            raise ValueError(
                f"{folder} has folders more than {_MAX_DEPTH} levels deep, which is the limit; "
                "move its files up"
            )
        # os.walk enters only the folders that remain in this list.
        folder_names[:] = [
            name
            for name in sorted(folder_names)
            if not is_hidden_or_system(name) and should_enter(os.path.join(parent, name))
        ]
        for name in sorted(file_names):
            if not is_hidden_or_system(name):
                yield os.path.join(parent, name)


def _select_files(folder: PathLike, files: Iterable[str], kind: Kind) -> list[str]:
    """Return the files of one kind, sorted, and report files in formats that cannot be read."""
    selected = []
    unsupported: Counter[str] = Counter()
    for file in files:
        suffix = os.path.splitext(file)[1].lower()
        if suffix in kind.suffixes:
            selected.append(file)
        elif suffix in kind.other_formats:
            unsupported[f"{kind.other_formats[suffix]} ({suffix})"] += 1
    if unsupported:
        counts = " and ".join(f"{count} {name}" for name, count in unsupported.items())
        message = (
            f"{folder} holds {counts} files, which are not read; export them as "
            f"{kind.usual_formats}"
        )
        if not selected:
            raise ValueError(message)
        warn(message)
    return sorted(selected)


def _choose_kind(files: Iterable[str]) -> Kind | None:
    """Return the first registered kind that has a file among these.

    Texts come last, because notes in ``.txt`` files often lie beside examples of another kind.
    """
    kinds = [kind for kind in KINDS.values() if kind.are_files]
    kinds += [kind for kind in KINDS.values() if not kind.are_files]
    suffixes = set()
    for file in files:
        suffix = os.path.splitext(file)[1].lower()
        if suffix in kinds[0].suffixes:
            return kinds[0]  # No later file can change the answer, so the walk can stop here.
        suffixes.add(suffix)
    return next((kind for kind in kinds if suffixes & kind.suffixes), None)


def _refuse_other_kind(folder: PathLike, files: list[str], kind: Kind) -> None:
    found = _choose_kind(files)
    if found is None:
        for file in files:
            refuse_other_file(file)
    elif found != kind:
        raise ValueError(
            f"{folder} holds {found.name}s and no {kind.name}s, but the encoder reads "
            f"{kind.name}s; use a model that was made for {found.name}s"
        )
