"""``fewshot fit``, ``calibrate`` and ``export``, the commands that write a model to a file."""

import warnings
from argparse import Namespace
from pathlib import Path

from fewshot._files import (
    Splits,
    Table,
    as_table,
    describe_columns,
    is_table_file,
    splits_in,
    with_default_text_columns,
    with_several_labels,
)
from fewshot._models import Model, Options, find_adapter, is_onnx, list_adapters, open_model
from fewshot._storage import locked_file
from fewshot._validation import PathLike
from fewshot.cli._columns import note_columns, read_if_table
from fewshot.cli._parser import parse_device
from fewshot.cli._terminal import print_report, printable
from fewshot.export import to_onnx


def fit(arguments: Namespace) -> None:
    """Make a model or change an existing one, save it, and print its summary."""
    changes_a_model = arguments.add or arguments.remove
    _check_flags(arguments)
    if changes_a_model:
        _check_flags_for_a_change(arguments)
    # The examples may be a folder of splits, such as train/ and test/.
    splits = None if arguments.remove else splits_in(Path(arguments.examples).expanduser())

    # The lock makes two commands on one file take turns, so that neither loses the other's work.
    with locked_file(arguments.out):
        if changes_a_model:
            model, examples = _change_model(arguments)
        else:
            _check_new_file(arguments)
            model, examples = _make_model(arguments)
        model.fitted.save(arguments.out)
    _print_summary(model, examples, splits, arguments)


def _print_summary(
    model: Model, examples: PathLike, splits: Splits | None, arguments: Namespace
) -> None:
    if isinstance(examples, Table):
        kind = model.require_input_kind()
        labelled = model.needs_labels and not arguments.remove
        print(printable(describe_columns(examples, kind, labelled=labelled)))
    if splits is not None:
        print(f"Learned from {printable(splits.train)}")
    print_report(model.summarise())
    print(f"Saved {printable(arguments.out)}")
    if splits is not None:
        for folder in splits.held_out:
            _print_score(model, folder)


def _check_new_file(arguments: Namespace) -> None:
    if Path(arguments.out).expanduser().exists() and not arguments.overwrite:
        raise FileExistsError(
            f"{arguments.out} exists already; pass --add to add the examples to that model, "
            "or --overwrite to replace it"
        )
    if _is_same_path(arguments.out, arguments.examples):
        raise ValueError("the model would replace its examples; give --out another name")


def _make_model(arguments: Namespace) -> tuple[Model, PathLike]:
    """Return a new model of the kind that the flags ask for, and its examples."""
    # Unless a flag asks for another kind, this is ClassifierModel in _models/_classifier.py.
    adapter = find_adapter(arguments.model_kind)
    options = _read_options(arguments, adapter)
    examples = read_if_table(arguments.examples, arguments, None, labelled=adapter.needs_labels)
    if adapter.reads_several_labels and isinstance(examples, Table):
        examples = with_several_labels(examples)
    model = adapter.fit(examples, arguments.encoder, parse_device(arguments.device), options)
    if arguments.outsiders:
        try:
            _calibrate_on_outsiders(model, arguments.outsiders)
        except (OSError, ValueError) as error:
            model.fitted.save(arguments.out)  # Fitting may have taken long, so its result is kept.
            raise ValueError(f"{error}. The model is saved, without --outsiders") from None
    return model, examples


def _change_model(arguments: Namespace) -> tuple[Model, PathLike]:
    """Return the changed model, and the examples that were added or removed."""
    model = open_model(arguments.out, parse_device(arguments.device))
    if arguments.model_kind not in (None, model.file_kind):
        raise ValueError(
            f"{arguments.out} is a fewshot {model.file_kind} file, and the kind of an existing "
            f"model cannot change; to make a new {arguments.model_kind}, give --out another name"
        )
    options = _read_options(arguments, type(model))
    labelled = model.needs_labels and arguments.add
    examples = read_if_table(arguments.examples, arguments, model, labelled=labelled)
    if arguments.remove:
        model.remove(examples)
    else:
        model.add(examples, options)
    if arguments.outsiders:
        _calibrate_on_outsiders(model, arguments.outsiders)
    return model, examples


def _read_options(arguments: Namespace, adapter: type[Model]) -> Options:
    """Return the given flags that this kind of model takes, and refuse those of other kinds."""
    names = {name for each in list_adapters().values() for name in each.options}
    options = {}
    for name in sorted(names):
        value = getattr(arguments, name)
        if value is None or value is False:  # The flag was not given.
            continue
        if name not in adapter.options:
            raise adapter.explain_wrong_flag("--" + name.replace("_", "-"))
        options[name] = value
    options.pop("outsiders", None)  # The command applies this flag itself, after fitting.
    return options


def _calibrate_on_outsiders(model: Model, outsiders: PathLike) -> None:
    if is_table_file(outsiders):
        kind = model.require_input_kind()
        outsiders = as_table(with_default_text_columns(outsiders, model.text_columns))
        try:
            note_columns(outsiders, kind, labelled=False)
        except ValueError:
            # That error advises flags for columns, but those flags describe the examples.
            raise ValueError(
                f"{outsiders} has no clear column of {kind.name}s; give it a header row, and call "
                f"that column {kind.column!r}"
            ) from None
    model.calibrate_to_reject(outsiders)


def _print_score(model: Model, folder: Path) -> None:
    """Test the model on a split that it did not learn from."""
    try:
        print(f"{printable(folder)}: {model.evaluate(folder).headline}")
    except (OSError, ValueError) as error:
        # This is only a note, because the test images of a competition have no labels.
        warnings.warn(f"{folder} is not scored: {error}", stacklevel=1)


def _check_flags(arguments: Namespace) -> None:
    if is_onnx(arguments.out):
        raise ValueError(
            "fit does not write ONNX files; give --out a name that ends in .pt, "
            "and then run fewshot export"
        )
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


def _check_flags_for_a_change(arguments: Namespace) -> None:
    for name, value in (("encoder", arguments.encoder), ("head", arguments.head)):
        if value:
            raise ValueError(f"the {name} of an existing model cannot change; leave out --{name}")
    if arguments.image_size is not None:
        raise ValueError(
            "--image-size cannot change an existing model; leave out the flag, or fit all the "
            "pictures again with --overwrite"
        )
    if arguments.no_balanced:
        raise ValueError(
            "--no-balanced cannot change an existing model, which keeps its own setting; leave out "
            "the flag, or fit all the examples again with --overwrite"
        )
    if arguments.tune:
        raise ValueError(
            "--tune needs all the examples, so it cannot change an existing model; "
            "fit all the examples again with --overwrite"
        )


def calibrate(arguments: Namespace) -> None:
    """Set a stored model's precision target on checked items, and say what it will answer."""
    if is_onnx(arguments.model):
        raise ValueError(
            "an ONNX file cannot be changed; calibrate the model that it was exported from, and "
            "export that model again"
        )
    with locked_file(arguments.model):
        model = open_model(arguments.model, parse_device(arguments.device))
        data = read_if_table(arguments.data, arguments, model, labelled=True)
        note_columns(data, model.require_input_kind(), labelled=True)
        lines = model.calibrate_to_precision(data, arguments.precision)
        model.fitted.save(arguments.model)
    print_report(lines)
    print(f"Saved {printable(arguments.model)}")


def export(arguments: Namespace) -> None:
    """Write a stored model as an ONNX file."""
    if _is_same_path(arguments.out, arguments.model):
        raise ValueError("the ONNX file would replace the model; give the ONNX file another name")
    model = open_model(arguments.model)
    report = to_onnx(model.fitted, arguments.out, int8=arguments.int8)
    if report is not None:
        print(report)
    print(f"Saved {printable(arguments.out)}")


def _is_same_path(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
