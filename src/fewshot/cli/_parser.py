"""The commands and their flags. Names are checked by the library, so that this needs no torch."""

import argparse
from contextlib import suppress
from typing import Any, NoReturn

import fewshot
from fewshot.cli._text import printable

_ENCODER = "a run's folder, a Hugging Face model id or a local model folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fewshot: error: {printable(message)} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the ``fewshot`` command."""
    parser = _Parser(
        prog="fewshot",
        description="Few-shot learning with Prototypical Networks.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=fewshot.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, device: bool = True) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=(module, name))
        if device:
            sub.add_argument(
                "--device",
                default="auto",
                help="cpu, cuda, cuda:N or mps (default: cuda if there is one)",
            )
        return sub.add_argument

    add = command("train", "_experiments", "Train a recipe, then test it.")
    add(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help="a name or a JSON file (default: glyphs, or folder if --data is given)",
    )
    add("--data", metavar="DIR", help="the data set's folder, or your images (default: data)")
    add("--download", action="store_true", help="fetch the data set if it is missing")
    add("--out", metavar="RUN", help="the run's folder (default: a new one under runs/)")
    add("--n-episodes", type=int, metavar="N", help="train for this many episodes")
    add("--seed", type=int, help="seed of the weights, episodes and folder split")
    add("--encoder", help=f"conv4, resnet12, or one to fine-tune: {_ENCODER}")
    add("--resume", action="store_true", help="continue the run in --out, or the recipe's latest")
    add(
        "--max-per-class",
        type=_count,
        metavar="N",
        help="use only the first N images of each class, for a trial run",
    )

    add = command("evaluate", "_experiments", "Test a fitted model, or measure an encoder.")
    add("encoder", metavar="MODEL_OR_ENCODER", help=f"a file from fewshot fit, {_ENCODER}")
    add(
        "--data",
        metavar="DIR",
        help="a folder per class, a table, or the data set's folder (default: the run's)",
    )
    add(
        "--dataset",
        metavar="NAME",
        help="how to read --data: folder, lake-runs, or a built-in data set such as omniglot "
        "(default: as the run did, or else folder)",
    )
    add("--split", help="which split (default: test)")
    add("--download", action="store_true", help="fetch the data set if it is missing")
    add(
        "--max-per-class",
        type=_count,
        metavar="N",
        help="use only the first N images of each class",
    )
    add(
        "--n-way",
        type=_count,
        metavar="N",
        help="classes per episode (default: 5, or all if fewer)",
    )
    add("--n-support", type=_count, default=1, metavar="K", help="examples per class (default: 1)")
    add(
        "--n-query",
        type=_count,
        metavar="N",
        help="queries per class (default: 15, or what the smallest class allows)",
    )
    add("--n-episodes", type=_episodes, default=2000, metavar="N", help="episodes (default: 2000)")
    add(
        "--head",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="such as ridge, kernel_ridge or tim; repeat to compare (default: prototypes)",
    )
    add("--dirichlet", type=float, metavar="ALPHA", help="unbalance the queries; 2 is usual")
    add("--seed", type=int, default=0, help="seed of the episodes (default: 0)")
    add("--json", action="store_true", help="print JSON")
    add("--sheet", metavar="PNG", help="draw a model's mistakes, each beside its nearest example")

    add = command("fit", "_models", "Make a classifier from a few images or texts, or change one.")
    add(
        "examples",
        metavar="EXAMPLES",
        help="a folder per class, or a table of path or text, and label",
    )
    add("--encoder", help=f"{_ENCODER} (default: DINOv2-S for images, MiniLM for texts)")
    add("--out", required=True, metavar="MODEL", help="the file to write")
    add("--add", action="store_true", help="add the examples to the model in --out")
    add("--overwrite", action="store_true", help="replace the model in --out")
    add(
        "--keep",
        type=_share,
        metavar="SHARE",
        help="share of known inputs that --reject should keep (default: 0.95)",
    )
    add(
        "--head",
        metavar="NAME",
        help="kernel_ridge or prototypes (default: the first, up to 10,000 examples)",
    )
    add("--relabel", action="store_true", help="with --add, give known examples their new labels")
    add("--remove", action="store_true", help="take an image, a folder or a table out of the model")
    add("--outsiders", metavar="INPUT", help="inputs of no class, to set the threshold by")
    add(
        "--tune", action="store_true", help="adapt the encoder to the examples, which takes minutes"
    )

    add = command("predict", "_predicting", "Classify images or texts.")
    add("model", metavar="MODEL", help="a file from fewshot fit or fewshot export")
    add(
        "images",
        nargs="+",
        metavar="INPUT",
        help="images, folders or tables; for texts a table, a .txt of lines, or - for stdin",
    )
    add(
        "--reject",
        action="store_true",
        help="answer 'none of these' for inputs far from all classes",
    )
    add("--sheet", metavar="PNG", help="save a contact sheet of the first 100 images")
    add("--json", action="store_true", help="print JSON")
    add("--csv", action="store_true", help="print a table, which fit can read once it is corrected")
    add("--least-sure-first", action="store_true", help="sort, to choose what to label next")
    add("--keep", type=_share, metavar="SHARE", help="reject, keeping this share of known inputs")

    add = command("export", "_models", "Write a classifier as ONNX.", device=False)
    add("model", metavar="MODEL", help="a file from fewshot fit")
    add("out", metavar="OUT.onnx", help="the file to write")

    add = command("recipes", "_experiments", "List the recipes, or print one.", device=False)
    add("name", nargs="?", metavar="RECIPE", help="print this recipe as JSON, to copy and change")
    return parser


def _count(text: str, minimum: int = 1) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected a whole number from {minimum}, got {text!r}")
    return int(text)


def _episodes(text: str) -> int:
    return _count(text, minimum=2)  # an interval needs two


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"expected a share between 0 and 1, such as 0.95, got {text!r}"
    )
