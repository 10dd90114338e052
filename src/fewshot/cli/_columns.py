"""Applying the flags that name a table's columns, and telling the user which columns are read."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fewshot
from fewshot._validation import PathLike
from fewshot.cli._terminal import print_message

if TYPE_CHECKING:
    from fewshot._media import Kind


def add_columns(parser: ArgumentParser, *, with_separator: bool = False) -> None:
    """Add the flags that name the columns of a table."""
    group = parser.add_argument_group(
        "the columns of a table",
        "Names match in any letter case. A column that you do not name is found by its header, if "
        "that is a usual one such as text, path or label.",
    )
    group.add_argument(
        "--text-column",
        action="append",
        metavar="NAME",
        help="The column of texts. Repeat the flag to join several columns. A model remembers "
        "these columns for later tables.",
    )
    group.add_argument("--path-column", metavar="NAME", help="The column of file paths.")
    group.add_argument("--label-column", metavar="NAME", help="The column of labels.")
    group.add_argument(
        "--no-header",
        action="store_true",
        help="The table has no header row. Its columns are then named 1, 2 and so on.",
    )
    group.add_argument(
        "--worksheet",
        metavar="NAME",
        help="The sheet of a workbook. It is needed if several sheets could be meant.",
    )
    parser.set_defaults(label_separator=None)
    if with_separator:
        group.add_argument(
            "--label-separator",
            metavar="SEP",
            help="The mark between several labels in one cell. A multi-label model remembers it. "
            "By default, it is the comma, semicolon, vertical bar or # that the cells use.",
        )


def names_columns(arguments: Namespace) -> bool:
    """Whether the user passed any of the flags for a table's columns."""
    named = [
        arguments.text_column,
        arguments.path_column,
        arguments.label_column,
        arguments.worksheet,
    ]
    return arguments.no_header or any(name is not None for name in named)


def _apply_column_flags(path: str, arguments: Namespace) -> PathLike:
    """Return the table at ``path`` with the named columns. Without such flags, return the path."""
    if not names_columns(arguments) and arguments.label_separator is None:
        return path
    return fewshot._sources.read_table(
        path,
        text_column=arguments.text_column,
        path_column=arguments.path_column,
        label_column=arguments.label_column,
        header=not arguments.no_header,
        label_separator=arguments.label_separator,
        worksheet=arguments.worksheet,
    )


def read_if_table(path: str, arguments: Namespace, model: Any, *, labelled: bool) -> PathLike:
    """Read the table at ``path``. If the path is not that of a table, return it unchanged.

    The columns come from the flags, or else from what the model remembers.
    """
    source = _apply_column_flags(path, arguments)
    if model is not None:
        source = fewshot._sources.with_default_text_columns(source, model.text_columns)
    if Path(path).expanduser().is_dir():
        return source
    # The library says which columns it uses only if there is doubt. The commands always say so.
    warnings.filterwarnings("ignore", "In .*, the .* is read from the column")
    table = fewshot._sources.find_table(source, labelled)
    if table is not None and model is not None and labelled and model.multi_label:
        return fewshot._sources.with_several_labels(table, model.examples.label_separator)
    return table or source


def open_image_data(path: str | None, arguments: Namespace) -> PathLike | None:
    """Open the --data on which an encoder is trained or measured, if that is a table."""
    if path is None:
        if names_columns(arguments):
            raise ValueError("the flags for columns describe a table; pass that table as --data")
        return None
    if not fewshot._sources.is_table_file(path) and not names_columns(arguments):
        return path
    table = read_if_table(path, arguments, None, labelled=True)
    kind = fewshot._sources.kind_in(table)
    note_columns(table, kind if kind.are_files else fewshot._media.IMAGES, labelled=True)
    return table


def require_input_kind(preprocess: object) -> Kind:
    """Return the kind of input that a model or an encoder reads, if it reads files or texts."""
    kind = fewshot._media.kind_of(preprocess)
    if kind is None:
        raise ValueError(
            "the model was fitted on tensors, so it cannot read images or texts; "
            "use it from Python instead"
        )
    return kind


def note_columns(source: PathLike, kind: Kind, *, labelled: bool) -> None:
    """Say on stderr which columns are read, if the source is a table."""
    description = fewshot._sources.describe_columns(source, kind, labelled=labelled)
    if description is not None:
        print_message("note", description)
