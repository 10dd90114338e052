"""``fewshot calibrate``, which sets a classifier's precision target or a detector's threshold."""

from argparse import ArgumentParser, Namespace
from functools import partial

from fewshot.cli._columns import add_columns, note_columns, read_if_table, require_input_kind
from fewshot.cli._flags import (
    add_device,
    open_model,
    parse_share,
    select_flags,
)
from fewshot.cli._terminal import print_report, printable


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument("model", metavar="MODEL", help="A file from fewshot fit. It is changed.")
    parser.add_argument(
        "--data",
        required=True,
        metavar="CHECKED",
        help="A random sample of real inputs with checked labels, as a table or a folder with one "
        "subfolder per class. They must not be among the model's examples. A few hundred are best. "
        "For a detector, good pictures alone are enough.",
    )
    parser.add_argument(
        "--precision",
        type=parse_share,
        metavar="SHARE",
        help="For a classifier, the share of the given answers that should be right, such as 0.95.",
    )
    parser.add_argument(
        "--false-alarms",
        type=partial(parse_share, example=0.05),
        metavar="SHARE",
        help="For a detector, the share of good pictures that may fail. By default it stays.",
    )
    add_columns(parser)


def run(arguments: Namespace) -> None:
    """Set the target on checked items, and say what the model will answer."""
    from fewshot._storage import locked_file

    with locked_file(arguments.model):
        model = open_model(arguments.model, arguments.device)
        calibrate = getattr(model, "calibrate", None)
        options = select_flags(calibrate, model.rule.kind, arguments, "precision", "false_alarms")
        if calibrate is None:
            raise ValueError(f"a {model.rule.kind} sets its own threshold; add examples instead")
        if model.needs_labels and not options:
            raise ValueError("calibrating a classifier needs a target; pass --precision")
        labelled = model.needs_labels or arguments.label_column is not None
        data = read_if_table(arguments.data, arguments, model, labelled=labelled)
        note_columns(data, require_input_kind(model.preprocess), labelled=labelled)
        calibrate(data, progress=True, **options)
        model.save(arguments.model)
    print_report(model.precision_target.describe() if model.needs_labels else model.summarize())
    print(f"Saved {printable(arguments.model)}")
