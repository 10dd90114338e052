"""What a table's columns mean: which hold the item, and which holds its label.

A column is used only if the user names it, or if its name is a known one. What a column contains
is used for advice alone: to suggest flags in an error, and to name the columns that were not used.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fewshot._media import IMAGES, KINDS, TEXTS, Kind
from fewshot._sources._cells import ITEM_SCORE, NAMED_SCORE, is_number, is_sentence
from fewshot._sources._labels import find_joined_labels, is_list, normalize, split_labels
from fewshot._sources._records import Records
from fewshot._validation import warn

# The known names for each role, in groups. A name in an earlier group wins over a later one.
_KNOWN_NAMES = {
    "path": [
        {"path"},
        {"filename", "file", "filepath", "image", "imagepath"},
        {"imagename", "imagefile", "img", "imgpath", "imgname", "photo", "picture", "fname"}
        | {"audio", "audiopath", "audiofile", "sound", "wav"},
    ],
    "text": [
        {"text"},
        {"sentence", "message", "utterance", "query", "question"}
        | {"review", "comment", "content", "body", "tweet"},
    ],
    "label": [
        {"label"},
        {"class", "category", "classname"},
        {"intent", "choice", "labels", "labelname", "labeltext"}
        | {"target", "tag", "topic", "sentiment"},
    ],
}
_ROLE_OF = {
    name: role for role, groups in _KNOWN_NAMES.items() for group in groups for name in group
}
# These count only if an item may have several labels, and after all the known names above.
_PLURAL_LABEL_NAMES = {"tags", "intents", "classes", "categories", "topics"}
_OTHER_TEXT_NAMES = {"title", "subject", "headline", "summary", "description"}
# The values of such columns often repeat, but they are not classes.
_BOOKKEEPING_NAMES = re.compile(
    r"id|index|idx|date|time|timestamp|year|(created|updated)(at)?|split|fold|set|width|height"
    r"|size|length|url|source|license|author|user(id|name)?|annotator|notes?|comments"
    r"|annotationid|leadtime"  # Label Studio writes these.
    r"|runnerup|nearestexample|guess|textcolumns"  # fewshot's predict and suggest write these.
)
_DATE_OR_DECIMAL = re.compile(r"\d+[-/.]\d+[-/.]\d+.*|[+-]?\d*\.\d*[1-9]\d*")
_WORD = re.compile(r"[^\d\s]+")
_ZERO_OR_ONE = {"0", "1", "0.0", "1.0"}
_SAMPLE_SIZE = 200  # The first cells of a column are enough to tell what it contains.
_MAX_LISTED = 20  # columns in one message


@dataclass(frozen=True)
class ColumnOptions:
    """What the user has said about a table's columns."""

    text: tuple[str, ...] = ()
    path: str | None = None
    label: str | None = None
    has_header: bool = True
    multi_label: bool = False
    worksheet: str | None = None

    def get_names(self, role: str) -> tuple[str, ...]:
        """Return the columns that were named for the role "text", "path" or "label"."""
        if role == "text":
            return self.text
        name = self.path if role == "path" else self.label
        return () if name is None else (name,)

    def score_header(self, cells: list[str]) -> int:
        """Rate a row as the header. A named column counts most, and an item more than a label."""
        names = set(map(_simplify, cells))
        roles = {_ROLE_OF.get(name) for name in names}
        score = 0
        for name in (*self.text, self.path, self.label):
            # A number is no evidence, because rows of data hold numbers too.
            if name and not is_number(name) and _simplify(name) in names:
                score += NAMED_SCORE
        if "path" in roles or "text" in roles:
            score += ITEM_SCORE
        if "label" in roles:
            score += 1
        return score

    def format(self) -> str:
        """Return these options as flags, followed by the same as arguments in Python."""
        flags = [] if self.has_header else ["--no-header"]
        arguments = [] if self.has_header else ["header=False"]
        for role in ("text", "path", "label"):
            if names := self.get_names(role):
                flags += [f"--{role}-column {shlex.quote(name)}" for name in names]
                value = names[0] if len(names) == 1 else list(names)
                arguments.append(f"{role}_column={value!r}")
        return f"{' '.join(flags)} (in Python: fewshot.read_table(path, {', '.join(arguments)}))"


class Columns(NamedTuple):
    """The columns that a table is read from.

    Attributes:
        item: The column of paths, or the columns whose texts are joined.
        label: The column of labels, if one is needed and the table has one.
        one_hot: Otherwise, the columns of 0 and 1 that each stand for a class.
    """

    item: tuple[str, ...]
    label: str | None = None
    one_hot: tuple[str, ...] = ()


class _UnclearColumn(Exception):
    """A column cannot be chosen. :func:`choose_columns` adds the advice to this problem."""


# Choosing the columns


def choose_columns(records: Records, options: ColumnOptions, kind: Kind, labelled: bool) -> Columns:
    """Return the columns to read, or raise an error that names the flags which read the table."""
    _refuse_other_kind(records, options, kind)
    try:
        item = _choose_item_columns(records, options, kind)
        if not labelled:
            return Columns(item)
        return _choose_label_columns(records, options, item)
    except _UnclearColumn as problem:
        raise ValueError(_explain(records, options, kind, labelled, str(problem))) from None


def choose_kind(records: Records, options: ColumnOptions) -> Kind:
    """Return the kind of a table's items. Files win over texts, which may be their captions."""
    if options.text:
        return TEXTS
    path_columns = _find_candidates(records, options, "path")
    for column in path_columns:
        if kind := kind_of_files(records.values[column]):
            return kind
    if options.path is None and _find_candidates(records, options, "text"):
        return TEXTS
    if options.path is not None or path_columns:
        return IMAGES
    # No column is known, so the kind only decides which flags the error will suggest.
    kinds = (kind_of_files(values[:_SAMPLE_SIZE]) for values in records.values.values())
    return next(filter(None, kinds), TEXTS)


def kind_of_files(paths: Collection[str]) -> Kind | None:
    """Return the first registered kind of file that any of these paths has, or ``None``."""
    for kind in KINDS.values():
        if kind.are_files and any(kind.is_file(os.path.basename(path)) for path in paths):
            return kind
    return None


def text_column(names: Collection[str]) -> str | None:
    """Return the one of these keys that a table would take its texts from, or ``None``."""
    for group in _KNOWN_NAMES["text"]:
        matches = [name for name in names if _simplify(str(name)) in group]
        if len(matches) == 1:
            return matches[0]
    return None


def is_label_column(name: str) -> bool:
    """Return whether a column has one of the known names for a column of labels."""
    return _ROLE_OF.get(_simplify(name)) == "label"


def match_name(records: Records, name: str) -> list[str]:
    """Return the column with exactly this name, or else those that have it in any letter case."""
    if name in records.header:
        return [name]
    return [column for column in records.header if _simplify(column) == _simplify(name)]


def _simplify(name: str) -> str:
    """Return a column's name in lower case, and without spaces, underscores and hyphens."""
    return "".join(normalize(name).casefold().replace("_", "").replace("-", "").split())


def _find_candidates(records: Records, options: ColumnOptions, role: str) -> list[str]:
    """Return the columns that the user named for a role, or else the best of the known ones."""
    named = {
        each: [column for name in options.get_names(each) for column in match_name(records, name)]
        for each in _KNOWN_NAMES
    }
    if options.get_names(role):
        return named[role]
    if role == "label" and records.label_column is not None:
        return [records.label_column]
    taken = {column for columns in named.values() for column in columns}
    free = {column: _simplify(name) for column, name in records.header.items()}
    groups = _KNOWN_NAMES[role]
    if role == "label" and options.multi_label:
        groups = [*groups, _PLURAL_LABEL_NAMES]
    for group in groups:
        matches = [column for column, name in free.items() if name in group and column not in taken]
        if matches:
            return matches
    return [column for column in _find_doccano_columns(records, role) if column not in taken]


def _find_doccano_columns(records: Records, role: str) -> list[str]:
    """Find doccano's "data" and "cats", which are too vague to count without their neighbours."""
    columns = records.header.keys()
    if role == "label":
        return ["cats"] if columns >= {"cats", "entities"} else []
    if columns >= {"id", "data", "label"}:
        role_of_data = "path" if kind_of_files(records.values["data"]) else "text"
        if role == role_of_data:
            return ["data"]
    return []


def _choose(records: Records, options: ColumnOptions, role: str) -> list[str]:
    """Return the columns for a role. There are none if no name is given or known."""
    names = options.get_names(role)
    if names:
        matches_by_name = [match_name(records, name) for name in names]
    else:
        matches_by_name = [_find_candidates(records, options, role)]
    chosen = []
    for index, matches in enumerate(matches_by_name):
        if names and not matches:
            raise _UnclearColumn(f"has no column called {names[index]!r}")
        if len(matches) > 1:
            raise _UnclearColumn(
                f"has several columns that could hold the {role}, {_join_names(matches)}"
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def _choose_item_columns(records: Records, options: ColumnOptions, kind: Kind) -> tuple[str, ...]:
    if columns := _choose(records, options, kind.column):
        # Without a header, the first row's label may be a known name, such as "question".
        was_named = bool(options.get_names(kind.column))
        could_be_label = not was_named and len(records.header) > 1
        if not (could_be_label and _is_class_of_its_column(records, options, columns[0])):
            return tuple(columns)
    if not options.has_header and len(records.header) == 1:
        return tuple(records.header)
    raise _UnclearColumn(f"has no column that is known to hold the {kind.column}")


def _choose_label_columns(
    records: Records, options: ColumnOptions, item: tuple[str, ...]
) -> Columns:
    if columns := _choose(records, options, "label"):
        if columns[0] in item:
            raise _UnclearColumn(f"cannot have both the item and its label in {columns[0]!r}")
        if options.label is None and records.is_flat_label_studio:
            _refuse_imported_labels(records, item, columns[0])
        if options.label is None and options.multi_label and records.label_column is None:
            _refuse_one_of_several_flags(records, options, item, columns[0])
        return Columns(item, label=columns[0])
    # Without a header, a column of 0 and 1 has no name to give to its class.
    one_hot = _find_one_hot_columns(records, options, item) if options.has_header else []
    if options.multi_label and options.has_header:
        _refuse_stray_cell(records, taken={*item, *one_hot})
    if not one_hot:
        raise _UnclearColumn("has no column that is known to hold the label")
    if rivals := _find_class_columns(records, {*item, *one_hot}):
        raise _UnclearColumn(
            f"could have its labels in {_join_names(rivals)}, or in the columns of 0 and 1, "
            f"{_join_names(one_hot)} (to use those, delete {_join_names(rivals)})"
        )
    return Columns(item, one_hot=tuple(one_hot))


def _refuse_imported_labels(records: Records, item: Collection[str], label: str) -> None:
    """Label Studio's flat exports do not show which columns were imported and which were chosen."""
    if f"_data_{label}" in records.header:  # An imported column gets this name beside a question.
        return
    rivals = []
    for column, values in records.values.items():
        if column in (*item, label) or _is_bookkeeping(column) or holds_sentences(values):
            continue
        if not all(map(is_number, values)) or _holds_classes(records, column):
            rivals.append(column)
    if rivals:
        raise ValueError(
            f"{records.path} comes from Label Studio, and the choices that were made there could "
            f"be in {_join_names([label, *rivals])}; name their column with --label-column "
            "(label_column in fewshot.read_table)"
        )


def _refuse_one_of_several_flags(
    records: Records, options: ColumnOptions, item: Collection[str], label: str
) -> None:
    """Among columns of 0 and 1, one with a name such as "target" may stand for one label."""
    one_hot = _find_one_hot_columns(records, options, item)
    flags = [column for column in one_hot if not _is_bookkeeping(column)]
    if label in flags and len(flags) > 1:
        raise ValueError(
            f"{records.path} could have its labels in {label!r}, or in the columns of 0 and 1, "
            f"{_join_names(flags)}; to use all of those, rename {label!r}, and otherwise name it "
            "with --label-column (label_column in fewshot.read_table)"
        )


def _refuse_stray_cell(records: Records, taken: Collection[str]) -> None:
    """Refuse a column that would stand for a label, but for a few cells such as "N/A"."""
    for column, values in records.values.items():
        strays = [cell for cell in values if cell not in _ZERO_OR_ONE]
        if column in taken or _is_bookkeeping(column) or not 0 < len(strays) <= len(values) / 4:
            continue
        number = next(n for n, cells in records.rows.items() if cells.get(column) == strays[0])
        raise ValueError(
            f"{records.locate(number)} has {strays[0][:60]!r} under {column!r}, where most rows "
            "have 0 or 1; correct the cell or delete the row, or delete the column if it is not a "
            "label"
        )


def _find_one_hot_columns(
    records: Records, options: ColumnOptions, item: Collection[str]
) -> list[str]:
    """Return the columns that hold only 0 and 1, if there are several."""
    binary = [
        column
        for column, values in records.values.items()
        if column not in item and values and _ZERO_OR_ONE.issuperset(values)
    ]
    if options.multi_label:
        # A column that is not filled in everywhere is a label too, and must not be lost in silence.
        return binary if len(binary) > 1 else []
    # The columns of the classes are filled in together, but maybe not yet in every row.
    n_filled = max((len(records.values[column]) for column in binary), default=0)
    columns = [column for column in binary if len(records.values[column]) == n_filled]
    occur_together = any(all(map(row.get, columns)) for row in records.rows.values())
    return columns if len(columns) > 1 and occur_together else []


def _refuse_other_kind(records: Records, options: ColumnOptions, kind: Kind) -> None:
    other_role = "text" if kind.are_files else "path"
    if not options.get_names(other_role):
        if options.get_names(kind.column) or _find_candidates(records, options, kind.column):
            return
        if not _find_candidates(records, options, other_role):
            return
    other = choose_kind(records, options)
    raise ValueError(
        f"{records.path} lists {other.name}s, but the encoder reads {kind.name}s; use a model that "
        f"was made for {other.name}s, or name the column of {kind.name}s with "
        f"--{kind.column}-column ({kind.column}_column in fewshot.read_table)"
    )


# What a column contains


def _is_bookkeeping(column: str) -> bool:
    return _BOOKKEEPING_NAMES.fullmatch(_simplify(column)) is not None


def _could_hold_classes(records: Records, column: str) -> bool:
    """Also count a column of a few words, which is too short for its classes to repeat."""
    values = records.values[column]
    is_short = 2 <= len(set(values)) <= len(values) < 10
    if is_short and all(map(_WORD.fullmatch, values)) and not _is_bookkeeping(column):
        return True
    return _holds_classes(records, column)


def _holds_classes(records: Records, column: str) -> bool:
    """Return whether a column has a few values that repeat, as classes do."""
    values = records.values[column]
    if not 2 <= len(set(values)) <= 0.8 * len(values):
        return False
    if _is_bookkeeping(column):
        return False
    return not all(map(_DATE_OR_DECIMAL.fullmatch, values[:_SAMPLE_SIZE]))


def _is_class_of_its_column(records: Records, options: ColumnOptions, column: str) -> bool:
    if records.header[column] not in records.values[column]:
        return False
    return _holds_classes(records, column) and has_data_as_header(records, options)


def holds_sentences(values: Sequence[str]) -> bool:
    """Return whether most of these cells are running text."""
    sample = values[:_SAMPLE_SIZE]
    sentences = [cell for cell in sample if is_sentence(cell) and cell[0] not in "[({"]
    return len(sentences) > len(sample) / 2


def _find_class_columns(records: Records, taken: Collection[str]) -> list[str]:
    free = [column for column in records.header if column not in taken]
    return [column for column in free if _could_hold_classes(records, column)]


def _find_item_like_columns(records: Records, kind: Kind, taken: Collection[str]) -> list[str]:
    """Return the columns whose name or content suggests items of this kind."""
    columns = []
    for column, values in records.values.items():
        if column in taken or not values or column == "nearest_example":
            continue
        name = _simplify(records.header[column])
        if _ROLE_OF.get(name) == kind.column:
            could_be_item = True
        elif kind.are_files:
            could_be_item = kind_of_files(values[:_SAMPLE_SIZE]) is kind
        else:
            is_prose = holds_sentences(values) and not _is_bookkeeping(column)
            could_be_item = is_prose or name in _OTHER_TEXT_NAMES
        if could_be_item:
            columns.append(column)
    return columns


def has_data_as_header(records: Records, options: ColumnOptions) -> bool:
    """Return whether the row that was taken for the header looks like a row of data."""
    if records.grid is None or not options.has_header:
        return False
    names = [name for name in records.header.values() if name]
    if names == [str(index) for index in range(len(names))]:  # pandas' names for unnamed columns
        return False
    header = records.header.items()
    repeated = {name for column, name in header if name in records.values[column]}
    if options.score_header([name for name in names if name not in repeated]):
        return False
    if repeated or kind_of_files(names) or any(map(is_number, names)):
        return True
    # A header can be a sentence too, such as a question in a survey. But above a column of
    # classes, a row of data would have one of those classes, or else nothing.
    if any(name and _holds_classes(records, column) for column, name in header):
        return False
    return any(map(is_sentence, names))


# Telling the user


def describe_choice(records: Records, columns: Columns, kind: Kind, labelled: bool) -> str:
    """Return one sentence that names the columns which are used, and the others that could be."""
    source = str(records.path)
    if records.grid and records.grid.sheet:
        source = f"the sheet {records.grid.sheet!r} of {source}"
    sentence = f"In {source}, the {kind.column} is read from {_name_columns(columns.item)}"
    if columns.label is not None:
        sentence += f", and the label from {_name_columns([columns.label])}"
    elif columns.one_hot:
        sentence += f", and the label from the 0 and 1 in {_name_columns(columns.one_hot)}"

    for role, candidates in _find_unused_candidates(records, columns, kind, labelled).items():
        if candidates:
            verb = "is" if len(candidates) == 1 else "are"
            sentence += (
                f"; {_name_columns(candidates)} {verb} not used, but could hold the {role} "
                f"(see --{role}-column)"
            )
    return sentence + "."


def warn_of_doubtful_choice(
    records: Records, options: ColumnOptions, columns: Columns, kind: Kind, labelled: bool
) -> None:
    """Say which columns are used, if one was chosen by its header and another could be meant."""
    unused = _find_unused_candidates(records, columns, kind, labelled)
    # There is no doubt about a column called "label", or one that an export's format defines.
    if records.label_column is not None or _simplify(columns.label or "") == "label":
        unused.pop("label", None)
    if any(candidates and not options.get_names(role) for role, candidates in unused.items()):
        warn(describe_choice(records, columns, kind, labelled))


def _find_unused_candidates(
    records: Records, columns: Columns, kind: Kind, labelled: bool
) -> dict[str, list[str]]:
    """For the item's role and for the label, list the unused columns that could fill it."""
    used = {*columns.item, *columns.one_hot}
    if columns.label is not None:
        used.add(columns.label)
    unused = {kind.column: _find_item_like_columns(records, kind, used)}
    if labelled:
        used.update(unused[kind.column])
        if records.discarded or set(records.values.get("answer", [])) == {"accept", "reject"}:
            used.add("answer")  # Prodigy's column, by which rows were left out.
        unused["label"] = [
            column
            for column, name in records.header.items()
            if column not in used and (is_label_column(name) or _holds_classes(records, column))
        ]
    return unused


def _explain(
    records: Records, options: ColumnOptions, kind: Kind, labelled: bool, problem: str
) -> str:
    """Return a message that shows the table's first row, and flags that would read the table."""
    first_row = list(records.header.values())
    if records.grid is None:
        shown = f"has the keys {_list_cells(first_row)}"
    else:
        if not options.has_header:
            first_row = next(iter(records.grid.rows.values()), first_row)
        shown = f"starts with {_list_cells(first_row)}"
    if has_data_as_header(records, options):
        problem = "seems to have no header"
        records = records.without_header()
        options = ColumnOptions(has_header=False, multi_label=options.multi_label)

    message = f"{records.path} {problem}; the table {shown}; "
    item = _suggest_item_columns(records, options, kind)
    if not item:
        return message + _advise_new_column(kind.column)
    needs_label = labelled and not _has_only_one_hot_labels(records, options, item)
    label = _suggest_label_column(records, options, item) if needs_label else None
    if kind.are_files:
        suggestion = ColumnOptions(path=item[0], label=label, has_header=options.has_header)
    else:
        suggestion = ColumnOptions(text=tuple(item), label=label, has_header=options.has_header)
    if needs_label and label is None:
        return message + f"{_advise_new_column('label')}, and pass {suggestion.format()}"

    message += f"name the columns to use, for example with {suggestion.format()}"
    if label is None or options.multi_label:
        return message
    cells = records.values[label]
    if several := [*find_joined_labels(cells), *filter(_lists_several_labels, cells)]:
        message += (
            f"; some rows there have several labels, such as {several[0][:80]!r}, so also pass "
            "--multi-label to fewshot fit (multi_label=True in fewshot.fit)"
        )
    return message


def _lists_several_labels(cell: str) -> bool:
    return is_list(cell) and len(split_labels(cell) or []) > 1


def _has_only_one_hot_labels(
    records: Records, options: ColumnOptions, item: Collection[str]
) -> bool:
    """Return whether several labels per item would be read from columns of 0 and 1."""
    if not options.multi_label or not options.has_header:
        return False
    one_hot = _find_one_hot_columns(records, options, item)
    rivals = _find_class_columns(records, {*item, *one_hot})
    return bool(one_hot) and not rivals and not _find_candidates(records, options, "label")


def _advise_new_column(role: str) -> str:
    return f"add a column that holds each row's {role} (call it {role!r}, or use --{role}-column)"


def _suggest_item_columns(records: Records, options: ColumnOptions, kind: Kind) -> list[str]:
    labels = _find_candidates(records, options, "label")[:1]
    if candidates := _find_candidates(records, options, kind.column):
        all_were_named = len(candidates) == len(options.get_names(kind.column))
        return candidates if all_were_named else candidates[:1]
    columns = _find_item_like_columns(records, kind, labels)
    if kind.are_files:
        columns = columns[:1]
    elif len(columns) > 1:  # The names of classes can be sentences too.
        columns = [column for column in columns if not _holds_classes(records, column)]
    if columns:
        return columns

    def count_characters(column: str) -> int:
        return sum(map(len, set(records.values[column])))

    worded = [
        column
        for column, values in records.values.items()
        if column not in labels
        and not all(is_number(cell) or _DATE_OR_DECIMAL.fullmatch(cell) for cell in values)
    ]
    return sorted(worded, key=count_characters)[-1:]


def _suggest_label_column(
    records: Records, options: ColumnOptions, item: Collection[str]
) -> str | None:
    free = [column for column in records.header if column not in item]
    preferences = [
        [column for column in _find_candidates(records, options, "label") if column in free],
        _find_class_columns(records, {*item, *_find_one_hot_columns(records, options, item)}),
        _find_class_columns(records, item),
        [column for column in free if any(map(_lists_several_labels, records.values[column]))],
        [
            column
            for column in reversed(free)
            if records.values[column] and not _is_bookkeeping(column)
        ],
    ]
    return next((columns[0] for columns in preferences if columns), None)


def _name_columns(columns: Sequence[str]) -> str:
    noun = "column" if len(columns) == 1 else "columns"
    return f"the {noun} {_join_names(columns)}"


def _join_names(columns: Sequence[str]) -> str:
    if len(columns) == 1 or len(columns) > _MAX_LISTED:
        return _list_cells(columns)
    return f"{_list_cells(columns[:-1])} and {_list_cells(columns[-1:])}"


def _list_cells(cells: Iterable[str]) -> str:
    shortened = [cell if len(cell) <= 60 else f"{cell[:57]}..." for cell in cells]
    listed = ", ".join(map(repr, shortened[:_MAX_LISTED]))
    if len(shortened) > _MAX_LISTED:
        listed += f" and {len(shortened) - _MAX_LISTED} more"
    return listed
