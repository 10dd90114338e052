"""``fewshot suggest``, which prints a sheet of the items that are most worth labelling."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import fewshot
from fewshot._display import Picture
from fewshot._validation import PathLike
from fewshot.cli._columns import (
    add_columns,
    names_columns,
    note_columns,
    read_if_table,
    require_input_kind,
)
from fewshot.cli._flags import (
    ENCODER_SOURCES,
    add_device,
    open_model,
    parse_count,
    parse_device,
)
from fewshot.cli._predict import CsvPrinter
from fewshot.cli._terminal import print_message

if TYPE_CHECKING:
    from fewshot._media import Kind
    from fewshot._sources import Row


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument(
        "pool",
        metavar="POOL",
        help="The items to choose from: a folder, a table, or a .txt file with one text on each "
        "line.",
    )
    parser.add_argument(
        "-n",
        type=parse_count,
        default=100,
        metavar="N",
        help="The number of items to suggest. The default is 100.",
    )
    parser.add_argument(
        "--model",
        help="A file from fewshot fit. Its examples are then avoided, the items that it is unsure "
        "of are favoured, and its answers are shown in the column guess.",
    )
    parser.add_argument(
        "--encoder",
        help=f"The encoder that compares the items if there is no model yet: {ENCODER_SOURCES}. "
        "The default is SigLIP 2 for images, Whisper for sounds, and MiniLM for texts.",
    )
    parser.add_argument(
        "--sheet",
        metavar="PNG",
        help="Save a picture of the first 100 suggested images, with their numbers in the table.",
    )
    parser.add_argument(
        "--sort-into",
        metavar="DIR",
        help="Copy the suggested files into DIR/unlabelled. Drag them from there into one "
        "subfolder of DIR for each class, and then pass DIR to fewshot fit.",
    )
    parser.add_argument(
        "--no-cache",
        action="store_true",
        help="Neither read nor write the cache of embeddings.",
    )
    add_columns(parser)


def run(arguments: Namespace) -> None:
    """Print the suggestions as a CSV whose ``label`` column is for the user to fill in."""
    from fewshot._data import Items
    from fewshot.cli._sheets import check_sheet, save_answers
    from fewshot.cli._sorting import Sorter

    if arguments.model is not None and arguments.encoder is not None:
        raise ValueError("a model brings its own encoder; pass only one of --model and --encoder")
    model = None if arguments.model is None else open_model(arguments.model, arguments.device)
    pool: PathLike = arguments.pool
    if fewshot._sources.is_table_file(pool) or names_columns(arguments):
        pool = read_if_table(arguments.pool, arguments, model, labelled=False)
    device = parse_device(arguments.device)
    encoder = None
    if arguments.encoder is not None:
        encoder = fewshot.fitting.load_given_encoder(arguments.encoder, device)
    kind = _find_kind(encoder if model is None else model, pool)
    note_columns(pool, kind, labelled=False)
    rows = fewshot._sources.rows_in([pool], kind)
    items = [row.item for row in rows]
    if arguments.sheet:
        files_of_model = [] if model is None else [arguments.model, *model.examples.names]
        check_sheet(arguments.sheet, kind, [*items, *files_of_model], [arguments.pool])

    sorter = None
    if arguments.sort_into is not None:
        sorter = Sorter(arguments.sort_into, [arguments.pool], rows, kind)
    positions, guesses = fewshot.fitting.choose_items(
        Items(items, kind),
        arguments.n,
        model,
        encoder,
        device,
        progress=True,
        use_cache=not arguments.no_cache,
    )
    chosen = [rows[position] for position in positions]
    # The first cell of a prediction is its label.
    labels = None if model is None else [model.rule.show(each).cells[0] for each in guesses]
    if sorter is not None:
        for row in chosen:
            sorter.copy(row, [])
        sorter.report()
    _print_sheet(chosen, kind, labels, pool, rows)
    print_message("note", _advise(arguments, model))
    if arguments.sheet:
        pictures = [(Picture(row.item, f"number {n}"), None) for n, row in enumerate(chosen, 1)]
        save_answers(pictures, arguments.sheet)


def _find_kind(reader: object, pool: PathLike) -> Kind:
    """Return what a model or an encoder reads. Without either, look at the pool."""
    if reader is None:
        return fewshot._sources.kind_in_pool(pool)
    return require_input_kind(getattr(reader, "preprocess", None))


def _print_sheet(
    chosen: Sequence[Row],
    kind: Kind,
    guesses: list[object] | None,
    pool: PathLike,
    pool_rows: Sequence[Row],
) -> None:
    """Print each item with an empty label, the model's guess, and its other cells in the pool."""
    columns: dict[str, Sequence[object]] = {"label": [None] * len(chosen)}
    if guesses is not None:
        columns["guess"] = guesses
    file_columns = set()
    if kind.are_files:
        columns["number"] = range(1, len(chosen) + 1)  # The pictures of --sheet have these numbers.
    else:  # A column that names files is renamed, so that fit does not take it for the items.
        for row in chosen:
            for name, cell in row.cells.items():
                if fewshot._sources.kind_of_files([cell]):
                    file_columns.add(name)

    printer = CsvPrinter([pool], pool_rows, kind, list(columns), set_aside=file_columns)
    printer.print_header()
    for row, *answer in zip(chosen, *columns.values(), strict=True):
        printer.print_row(row, answer)


def _advise(arguments: Namespace, model: Any) -> str:
    if arguments.sort_into is not None:
        flags = "" if model is None else f" with --add --out {arguments.model}"
        unlabelled = os.path.join(arguments.sort_into, fewshot._sources.UNLABELLED_FOLDER)
        return (
            f"make a folder for each class in {arguments.sort_into}, drag the files there from "
            f"{unlabelled}, and then pass {arguments.sort_into} to fewshot fit{flags}"
        )
    if model is None:
        return "fill in the label column, and then pass the sheet to fewshot fit"
    advice = (
        "fill in the label column, and then pass the sheet to fewshot fit with --add --out "
        f"{arguments.model}; the guess column is never learned"
    )
    if model.multi_label:
        separator = model.examples.label_separator or ","
        advice += f". Separate labels with {separator!r}, and write [] where no label applies"
    return advice
