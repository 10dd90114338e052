"""``fewshot fit``, which makes a model or changes one."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fewshot
from fewshot._loading import is_onnx
from fewshot._validation import PathLike, warn
from fewshot.cli._columns import add_columns, note_columns, read_if_table, require_input_kind
from fewshot.cli._flags import (
    ENCODER_SOURCES,
    add_device,
    is_same_path,
    open_model,
    parse_count,
    parse_device,
    parse_share,
    select_flags,
    spell_flag,
)
from fewshot.cli._terminal import print_report, printable

# These flags are passed on to the function that makes or changes a model, if it takes them.
_FLAGS_FOR_MAKING = ("encoder", "head", "tune", "balanced", "image_size", "media")
_FLAGS_FOR_BOTH = ("keep", "false_alarms", "relabel", "classes", "defects")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument(
        "examples",
        nargs="?",
        metavar="EXAMPLES",
        help="A folder with one subfolder per class, or a table with a label column and a path or "
        "text column.",
    )
    parser.add_argument(
        "--class",
        action="extend",
        nargs="+",
        dest="classes",
        metavar="NAME",
        help="A class that needs no example, because its name describes it. This works for "
        "images and for texts.",
    )
    parser.add_argument(
        "--media",
        choices=["images", "texts"],
        help="What the model will read, if there are only names and no examples.",
    )
    parser.add_argument(
        "--encoder",
        help=f"The encoder to use: {ENCODER_SOURCES}. The default is SigLIP 2 for images, "
        "DINOv2-S for a detector, and Whisper for sounds. For texts it is E5-small or MiniLM, "
        "whichever suits the examples.",
    )
    parser.add_argument(
        "--out", required=True, metavar="MODEL", help="The model file to write or to change."
    )
    # A flag that asks for another kind of model than a classifier stores that kind's name here.
    model_kinds = parser.add_mutually_exclusive_group()
    model_kinds.add_argument(
        "--multi-label",
        action="store_const",
        dest="model_kind",
        const="multi-label classifier",
        help="Let an item have several labels, or none. A table may hold lists, labels with a "
        "mark between them, or one column of 0 and 1 for each label.",
    )
    model_kinds.add_argument(
        "--anomalies",
        action="store_const",
        dest="model_kind",
        const="anomaly detector",
        help="Make a detector of defects. EXAMPLES is then a folder or a table of good pictures, "
        "which need no labels.",
    )
    parser.add_argument(
        "--false-alarms",
        type=partial(parse_share, example=0.05),
        metavar="SHARE",
        help="The share of good pictures that a detector of defects may fail. The default is "
        "0.05. A lower share needs more good pictures, and lets more defects pass.",
    )
    parser.add_argument(
        "--image-size",
        type=parse_count,
        metavar="PIXELS",
        help="The length to which a detector of defects scales the shorter side of each picture. "
        "The default is the encoder's own size. A larger size shows smaller defects, but takes "
        "longer.",
    )
    parser.add_argument(
        "--defects",
        metavar="PICTURES",
        help="A folder or a table with a few pictures of defects, for a detector to learn from.",
    )
    parser.add_argument(
        "--add", action="store_true", help="Add the examples to the existing model in --out."
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace the existing model in --out."
    )
    parser.add_argument(
        "--keep",
        type=parse_share,
        metavar="SHARE",
        help="Set the rate of false rejections for predict --reject. Give the share of the inputs "
        "of known classes that should be accepted. With the default of 0.95, about 1 in 20 of "
        "them is wrongly rejected. A higher share rejects fewer of them, but also accepts more "
        "unknown inputs.",
    )
    parser.add_argument(
        "--head",
        metavar="NAME",
        help="The method that classifies inputs: kernel_ridge or prototypes. The default is "
        "kernel_ridge.",
    )
    parser.add_argument(
        "--no-balanced",
        action="store_const",
        dest="balanced",
        const=False,
        help="Predict a class more often if it has more examples. By default, every class counts "
        "equally.",
    )
    parser.add_argument(
        "--relabel",
        action="store_true",
        default=None,
        help="With --add, give the new labels to examples that the model already has.",
    )
    parser.add_argument(
        "--remove",
        action="store_true",
        help="Remove EXAMPLES from the model in --out. They may be one example, a folder or a "
        "table.",
    )
    parser.add_argument(
        "--outsiders",
        metavar="INPUT",
        help="A folder or a table of inputs that belong to none of the classes. The threshold for "
        "predict --reject is then the one that best separates them from the examples.",
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        default=None,
        help="Fine-tune the encoder on the examples first. This takes minutes.",
    )
    add_columns(parser, with_separator=True)


def run(arguments: Namespace) -> None:
    """Make a model or change an existing one, save it, and print its summary."""
    from fewshot._storage import locked_file

    _check_flags(arguments)
    _check_class_names(arguments)
    # The examples may be a folder of splits, such as train/ and test/.
    splits = None
    if arguments.examples is not None and not arguments.remove:
        splits = fewshot._sources.splits_in(Path(arguments.examples).expanduser())
    # The lock makes two commands on one file take turns, so that neither loses the other's work.
    with locked_file(arguments.out):
        if arguments.add or arguments.remove:
            model, examples = _change_model(arguments)
        else:
            model, examples = _make_model(arguments)
        model.save(arguments.out)

    if isinstance(examples, fewshot._sources.Table):
        kind = require_input_kind(model.preprocess)
        labelled = model.needs_labels and not arguments.remove
        print(printable(fewshot._sources.describe_columns(examples, kind, labelled=labelled)))
    if splits is not None:
        print(f"Learned from {printable(splits.train)}")
    print_report(model.summarize())
    print(f"Saved {printable(arguments.out)}")
    if splits is not None:
        for folder in splits.held_out:
            _print_score(model, folder)


def _make_model(arguments: Namespace) -> tuple[Any, PathLike | None]:
    """Return a new model of the kind that the flags ask for, and its examples."""
    if Path(arguments.out).expanduser().exists() and not arguments.overwrite:
        raise FileExistsError(
            f"{arguments.out} exists already; pass --add to add the examples to that model, "
            "or --overwrite to replace it"
        )
    if arguments.examples is not None and is_same_path(arguments.out, arguments.examples):
        raise ValueError("the model would replace its examples; give --out another name")
    kind = arguments.model_kind or "classifier"
    makers: dict[str, Callable[..., Any]] = {
        "classifier": fewshot.fitting.fit_classifier,
        "multi-label classifier": fewshot.fitting.fit_multi_label,
        "anomaly detector": fewshot.anomalies.fit,
    }
    options = select_flags(makers[kind], kind, arguments, *_FLAGS_FOR_MAKING, *_FLAGS_FOR_BOTH)
    if kind != "classifier":
        select_flags(None, kind, arguments, "outsiders")
    labelled = kind != "anomaly detector"
    examples = _open_examples(arguments, None, labelled)
    if kind == "multi-label classifier" and isinstance(examples, fewshot._sources.Table):
        examples = fewshot._sources.with_several_labels(examples)
    model = makers[kind](examples, device=parse_device(arguments.device), progress=True, **options)
    if arguments.outsiders:
        try:
            _calibrate_on_outsiders(model, arguments.outsiders)
        except (OSError, ValueError) as error:
            model.save(arguments.out)  # Fitting may have taken long, so its result is kept.
            raise ValueError(f"{error}. The model is saved, without --outsiders") from None
    return model, examples


def _change_model(arguments: Namespace) -> tuple[Any, PathLike | None]:
    """Return the changed model, and the examples that were added or removed."""
    for name in _FLAGS_FOR_MAKING:
        if getattr(arguments, name) is not None:
            raise ValueError(
                f"{spell_flag(name)} cannot change an existing model; leave out the flag, or fit "
                "all the examples again with --overwrite"
            )
    model = open_model(arguments.out, arguments.device)
    kind = model.rule.kind
    if arguments.model_kind not in (None, kind):
        raise ValueError(
            f"{arguments.out} is a fewshot {kind} file, and the kind of an existing model cannot "
            f"change; to make a new {arguments.model_kind}, give --out another name"
        )
    options = select_flags(model.add, kind, arguments, *_FLAGS_FOR_BOTH)
    select_flags(getattr(model, "calibrate", None), kind, arguments, "outsiders")
    labelled = model.needs_labels and arguments.add
    examples = _open_examples(arguments, model, labelled)
    if arguments.remove:
        model.remove(examples)
    else:
        model.add(examples, progress=True, **options)
    if arguments.outsiders:
        _calibrate_on_outsiders(model, arguments.outsiders)
    return model, examples


def _open_examples(arguments: Namespace, model: Any, labelled: bool) -> PathLike | None:
    if arguments.examples is None:
        return None
    return read_if_table(arguments.examples, arguments, model, labelled=labelled)


def _calibrate_on_outsiders(model: Any, outsiders: PathLike) -> None:
    if fewshot._sources.is_table_file(outsiders):
        kind = require_input_kind(model.preprocess)
        outsiders = fewshot._sources.with_default_text_columns(outsiders, model.text_columns)
        outsiders = fewshot._sources.as_table(outsiders)
        try:
            note_columns(outsiders, kind, labelled=False)
        except ValueError:
            # That error advises flags for columns, but those flags describe the examples.
            raise ValueError(
                f"{outsiders} has no clear column of {kind.name}s; give it a header row, and call "
                f"that column {kind.column!r}"
            ) from None
    model.calibrate(outsiders=outsiders, progress=True)


def _print_score(model: Any, folder: Path) -> None:
    """Test the model on a split that it did not learn from."""
    try:
        scorecard = model.report(folder, progress=True).show(require_input_kind(model.preprocess))
        print(f"{printable(folder)}: {scorecard.headline}")
    except (OSError, ValueError) as error:
        # This is only a note, because the test images of a competition have no labels.
        warn(f"{folder} is not scored: {error}")


def _check_class_names(arguments: Namespace) -> None:
    for name in arguments.classes or []:
        if arguments.examples is None and os.path.exists(os.path.expanduser(name)):
            raise ValueError(
                f"--class would take the file or folder {name} for the name of a class; put "
                "EXAMPLES before --class, or run the command in another folder if it is a name"
            )
        if "," in name.replace(", ", ""):
            raise ValueError(
                f"--class does not split {name!r} at commas; separate the names with spaces, or "
                "write a space after a comma that is part of a name"
            )


def _check_flags(arguments: Namespace) -> None:
    if is_onnx(arguments.out):
        raise ValueError(
            "fit does not write ONNX files; give --out a name that ends in .pt, "
            "and then run fewshot export"
        )
    if arguments.remove and (arguments.classes or arguments.defects or arguments.false_alarms):
        raise ValueError(
            "--remove takes only EXAMPLES; leave out the other flags that change a model"
        )
    adds_defects = arguments.add and arguments.defects
    if arguments.examples is None and not arguments.classes and not adds_defects:
        raise ValueError("there is nothing to learn from; pass EXAMPLES, or names with --class")
    if arguments.relabel and not arguments.add:
        raise ValueError("--relabel changes the labels in an existing model, so it needs --add")
    if arguments.remove and (arguments.add or arguments.keep):
        raise ValueError(
            "--remove cannot be combined with --add or --keep; run them as separate commands"
        )
    if arguments.outsiders and arguments.keep:
        raise ValueError(
            "--outsiders and --keep both set the threshold for rejection; pass only one of them"
        )
    if arguments.outsiders and not Path(arguments.outsiders).expanduser().exists():
        raise FileNotFoundError(
            f"there is no folder or CSV file at {arguments.outsiders}; check --outsiders"
        )
