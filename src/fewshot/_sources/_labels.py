"""The labels in a table's cells, and the checks that they look like classes."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Literal

from fewshot._media import digest_bytes, is_hidden_or_system
from fewshot._sources._cells import is_number
from fewshot._validation import warn

ONE_LABEL_ADVICE = (
    "a model gives each item one label unless it is fitted with --multi-label (multi_label=True), "
    "so fit it with that option, or keep one label in each such row"
)
SEPARATOR_OPTION = "--label-separator (label_separator in fewshot.read_table)"

# Tools join several labels with the first of these. The others also occur in ordinary names.
_JOINING_MARKS = "#,;|"
_DOUBTFUL_MARKS = "/+& "
# People and programs write these where a value is missing.
UNLABELLED = re.compile(r"no[ _-]label|unlabell?ed", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    rf"nan|null|n/a|<na>|#n/a|#[a-z/0]+[!?]|{UNLABELLED.pattern}", re.IGNORECASE
)
_PLACEHOLDER_MARKS = re.compile(r"\?+|-+")
UNLABELLED_FOLDER = "unlabelled"
_UNSAFE_IN_NAMES = re.compile(r'[\x00-\x1f/\\:*?"<>|]|%(?=[0-9A-F]{2})|^[. ]|[. ]\Z')
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # on Windows
_MAX_NAME_BYTES = 200
_MIN_ROWS_TO_DOUBT = 20  # In a smaller table, one example per class is nothing unusual.

# Python and NumPy write lists that are not JSON, such as ['a', 'b'], ('a',) and [4 27].
_LIST_OPENERS = ("[", "(", "{")
_QUOTED = r"""'[^']*'|"[^"]*\""""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:{_QUOTED})(?:[\s,]+(?:{_QUOTED}))*[\s,]*[\])}}]")
_NUMBER_LIST = re.compile(r"\[[0-9, ]+\]")
_NUMBER_TUPLE = re.compile(r"\([0-9, ]*\)|\{[0-9, ]+\}|set\(\)")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[0-9.]+)\)|np\.(True|False)_")
_FLAG = r"(?:[01](?:\.0?)?|[Tt]rue|[Ff]alse)"
_FLAGS = re.compile(rf"\s*{_FLAG}(?:[\s,;|]+{_FLAG})+\s*")
_BRACKETED = re.compile(r"\[[^][]*\]|\([^()]*\)|\{[^{}]*\}")


def split_labels(cell: str, separator: str | None = None) -> list[str] | None:
    """Return the different labels in a cell, or ``None`` if it holds another kind of annotation.

    >>> split_labels("cat"), split_labels('["cat", "dog"]'), split_labels("4,27", ",")
    (['cat'], ['cat', 'dog'], ['4', '27'])
    """
    labels = _parse_list(cell) if cell.startswith(_LIST_OPENERS) else [cell]
    if labels is None:
        return None
    if separator is not None:
        labels = [part for label in labels for part in label.split(separator)]
    cleaned = [normalize(label).strip() for label in labels]
    return list(dict.fromkeys(label for label in cleaned if label))


def find_placeholders(cells: Iterable[str]) -> set[str]:
    """Return the cells that stand for a missing label. Beside "+" or "!", a mark is a class.

    >>> sorted(find_placeholders(["cat", "N/A", "?"])), find_placeholders(["+", "-"])
    (['?', 'N/A'], set())
    """
    distinct = set(cells)
    words = set(filter(_PLACEHOLDER.fullmatch, distinct))
    marks = {cell for cell in distinct if re.fullmatch(r"\W+", cell) and not is_list(cell)}
    return words | marks if all(map(_PLACEHOLDER_MARKS.fullmatch, marks)) else words


def respell_lists(cells: Iterable[str], multi_label: bool) -> dict[str, list[str]]:
    """Return the labels of those cells that cannot be read by themselves.

    These are equally long lists of 0 and 1, whose labels are the positions of their ones. With
    ``multi_label``, they are also Python's tuples and sets of numbers.

    >>> respell_lists(["[1, 0, 1]"], False), respell_lists(["[0, 1]", "[1]"], False)
    ({'[1, 0, 1]': ['0', '2']}, {})
    >>> respell_lists(["(4, 27)", "set()"], True)
    {'(4, 27)': ['4', '27'], 'set()': []}
    """
    distinct = list(dict.fromkeys(cells))
    tuples = _read_number_tuples(distinct) if multi_label else {}
    return tuples | _read_marked_positions(distinct, multi_label)


def _read_number_tuples(cells: list[str]) -> dict[str, list[str]]:
    """Map each cell such as ``(4, 27)`` to its numbers."""
    numbers = {}
    for cell in filter(_NUMBER_TUPLE.fullmatch, cells):
        is_bracketed_number = re.fullmatch(r"\([0-9]+\)", cell)  # "(4)" is not a tuple.
        if not is_bracketed_number and not has_repeated_flags(cell):
            numbers[cell] = re.findall("[0-9]+", cell)
    return numbers


def _read_marked_positions(cells: list[str], multi_label: bool) -> dict[str, list[str]]:
    """If the cells are equally long lists of 0 and 1, map each to the positions of its ones."""
    filled = [cell for cell in cells if cell not in ("[]", "()", "set()")]
    flags = {cell: _read_flags(cell) for cell in filled}
    lengths = {len(row) for row in flags.values()}
    if len(lengths) != 1 or 0 in lengths:
        return {}
    have_square_brackets = all(cell.startswith("[") for cell in filled)
    if not have_square_brackets and not multi_label:
        return {}  # A single label may be a number with a decimal comma, such as "1,0".
    are_plain_lists = have_square_brackets and filled == cells
    if not are_plain_lists and len(filled) == 1 and not has_repeated_flags(filled[0]):
        return {}  # If "0, 1" is the only such cell, it names the two labels 0 and 1.
    return {
        cell: [str(position) for position, is_set in enumerate(row) if is_set]
        for cell, row in flags.items()
    }


def has_repeated_flags(cell: str) -> bool:
    """Return whether a cell such as ``[1, 0, 0]`` can only mark positions, and not name labels."""
    flags = _read_flags(cell)
    return len(set(flags)) < len(flags)


def _read_flags(cell: str) -> list[bool]:
    """Return the values in a cell that lists only 0 and 1, or else an empty list."""
    content = _unwrap_numpy(cell)
    if content[:1] + content[-1:] in ("[]", "()"):
        content = content[1:-1]
    if not _FLAGS.fullmatch(content):
        return []
    return [flag.startswith(("1", "T", "t")) for flag in re.findall(_FLAG, content)]


def _unwrap_numpy(cell: str) -> str:
    """Turn ``[np.str_('cat')]``, as NumPy 2 writes it, into ``['cat']``."""
    return _NUMPY_SCALAR.sub(r"\1\2", cell)


def is_split_inside_brackets(cell: str, separator: str) -> bool:
    """Return whether a separator would tear brackets apart, as in ``[cat, dog]``."""
    return any(separator in bracketed for bracketed in _BRACKETED.findall(cell))


def is_list(cell: str) -> bool:
    """Return whether a cell is written as a list, so that its labels need no separator."""
    return cell.startswith(_LIST_OPENERS) and _parse_list(cell) != [cell]


def find_separator(source: object, cells: Iterable[str]) -> str | None:
    """Return the one usual mark that stands between labels in these cells, if there is any."""
    first_cells: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        for mark in _JOINING_MARKS:
            if _split_at(cell, mark) and not is_list(cell):
                first_cells.setdefault(mark, cell)
    if len(first_cells) > 1:
        examples = " and ".join(dict.fromkeys(repr(cell[:60]) for cell in first_cells.values()))
        raise ValueError(
            f"the labels in {source} could be separated by {' or '.join(map(repr, first_cells))}, "
            f"as in {examples}; pass the right mark as {SEPARATOR_OPTION}"
        )
    return next(iter(first_cells), None)


def warn_if_names_are_split(source: object, cells: Iterable[str], separator: str) -> None:
    """Warn if no part of a split cell occurs in another cell, as with the name "Food, drink"."""
    parts_by_cell = {cell: split_labels(cell, separator) or [] for cell in cells}
    counts = Counter(part for parts in parts_by_cell.values() for part in parts)
    split_cells = [cell for cell, parts in parts_by_cell.items() if len(parts) > 1]
    if all(counts[part] == 1 for cell in split_cells for part in parts_by_cell[cell]):
        warn(
            f"in {source}, a cell such as {split_cells[0][:60]!r} is read as several labels; if it "
            f"is the name of one label, pass a mark other than {separator!r} as {SEPARATOR_OPTION}"
        )


def normalize(text: str, form: Literal["NFC", "NFD"] = "NFC") -> str:
    """Undo differences that nobody can see: no-break spaces, and how accents are encoded."""
    return unicodedata.normalize(form, text.replace("\xa0", " "))


def _parse_list(cell: str) -> list[str] | None:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        plain = _unwrap_numpy(cell)
        if _QUOTED_LIST.fullmatch(plain):
            return [quoted[1:-1] for quoted in re.findall(_QUOTED, plain)]
        if _NUMBER_LIST.fullmatch(plain):
            return re.findall("[0-9]+", plain)
        return [cell]  # A class may be called "[unknown]".
    if isinstance(value, dict):
        value = value.get("choices")  # Label Studio stores several choices under this key.
    if not isinstance(value, list) or any(isinstance(each, list | dict) for each in value):
        return None
    present = [each for each in value if each is not None]
    return [each if isinstance(each, str) else json.dumps(each) for each in present]


def find_joined_labels(labels: Collection[str]) -> dict[str, str]:
    """Find labels such as ``a#b`` whose parts are all labels too. Return the mark in each."""
    distinct = dict.fromkeys(labels)
    names = {label.strip("[]") for label in distinct}  # A list may lack its quotes: [a, b].
    joined = {}
    for label in distinct:
        for mark in _JOINING_MARKS:
            parts = _split_at(label.strip("[]"), mark)
            if parts and all(part in names for part in parts):
                joined[label] = mark
    return joined


def _split_at(label: str, mark: str) -> list[str]:
    """Return the parts of a label on both sides of a mark, or none for a name such as ``C#``."""
    parts = [part.strip() for part in label.split(mark) if part.strip()]
    return parts if len(parts) > 1 else []


def are_nearly_all_different(labels: Collection[str]) -> bool:
    """Return whether nearly every row has a label of its own."""
    return len(set(labels)) >= 0.8 * len(labels)


def warn_of_doubtful_labels(source: object, labels: Collection[str]) -> None:
    """Warn of labels that can be learned, but may not be the classes that the user means."""
    distinct = Counter(labels)
    refuse_two_spellings(source, distinct)
    if joined := _find_label_that_may_be_joined(distinct):
        warn(
            f"the label {joined!r} in {source} is taken for one class, but may be several labels; "
            f"if it is several, note that {ONE_LABEL_ADVICE}"
        )
    if len(labels) >= _MIN_ROWS_TO_DOUBT and are_nearly_all_different(labels):
        warn(
            f"nearly every row of {source} has its own label ({len(distinct)} labels in "
            f"{len(labels)} rows), and each label becomes a class; if the classes are in another "
            "column, name it with --label-column (label_column in fewshot.read_table)"
        )


def warn_of_doubtful_label_sets(source: object, label_sets: Collection[Collection[str]]) -> None:
    """Like :func:`warn_of_doubtful_labels`, for items that may each have several labels."""
    distinct = Counter(label for labels in label_sets for label in labels)
    refuse_two_spellings(source, distinct)
    # Where some cells were split, a name such as "card lost" beside "card" and "lost" is no sign.
    none_has_several = all(len(labels) < 2 for labels in label_sets)
    if none_has_several and (joined := _find_label_that_may_be_joined(distinct)):
        warn(
            f"the label {joined!r} in {source} is taken for one label; if it is several, pass "
            f"the mark between them as {SEPARATOR_OPTION}"
        )


def _find_label_that_may_be_joined(distinct: Collection[str]) -> str | None:
    n_uses: Counter[str] = Counter()  # How many labels each part occurs in.
    for label in distinct:
        n_uses.update({part for mark in _JOINING_MARKS for part in _split_at(label, mark)})
    for label in distinct:
        for mark in _JOINING_MARKS:
            parts = _split_at(label, mark)
            all_recur = bool(parts) and all(n_uses[part] > 1 for part in parts)
            if all_recur or any(part in distinct for part in parts):
                return label
        for mark in _DOUBTFUL_MARKS:
            parts = _split_at(label, mark)
            if parts and all(part in distinct for part in parts):
                return label
    return None


def refuse_two_spellings(source: object, distinct: Iterable[str]) -> None:
    """Refuse two labels that differ only as "Cat" does from "cat.", or as 1 does from 1.0."""
    first_spellings: dict[Decimal | str, str] = {}
    for label in distinct:
        first = first_spellings.setdefault(label_meaning(label), label)
        if first != label:
            raise ValueError(
                f"{source} has the labels {first!r} and {label!r}; if they are one class, spell "
                "them alike, and otherwise give them names that differ more"
            )


def label_meaning(label: str) -> Decimal | str:
    """Return a value that is equal for labels which differ only in their spelling.

    Single letters keep their case, because "A" and "a" are two classes of handwriting.

    >>> label_meaning("Lost card.") == label_meaning("lost_card")
    True
    >>> label_meaning("1.0") == label_meaning("1")
    True
    """
    if len(label) == 1 and not label.isdigit():
        return label
    # NFKC turns the full-width letters and digits of Asian keyboards into plain ones.
    plain = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
    if is_number(plain):
        return Decimal(plain)
    return " ".join(plain.replace("_", " ").split())


def folder_name_of(label: object) -> str:
    """Return a name for a label's folder that is safe on every system, and is no other label's.

    >>> [folder_name_of(label) for label in ("cat", "../x", "a/b", "unlabelled")]
    ['cat', '%2E.%2Fx', 'a%2Fb', '%75nlabelled']
    """

    def escape(characters: str) -> str:
        return "".join(f"%{byte:02X}" for byte in characters.encode(errors="replace"))

    name = _UNSAFE_IN_NAMES.sub(lambda match: escape(match[0]), str(label))
    if UNLABELLED.fullmatch(name) or _DEVICE_NAME.fullmatch(name) or is_hidden_or_system(name):
        name = escape(name[0]) + name[1:]
    content = name.encode(errors="replace")
    if not 0 < len(content) <= _MAX_NAME_BYTES:
        name = f"{content[:_MAX_NAME_BYTES].decode(errors='ignore')}%{digest_bytes(content)[:8]}"
    return name
