"""The commands and their flags."""

import argparse
from typing import Any, NoReturn

import torch

import fewshot
from fewshot.cli import _experiments
from fewshot.recipes._parts import DATASETS, HEADS

_ENCODER = "a run's folder, a Hugging Face model id or a local model folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fewshot: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the ``fewshot`` command."""
    parser = _Parser(
        prog="fewshot",
        description="Few-shot learning with Prototypical Networks.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=fewshot.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Any, device: bool = True) -> Any:
        sub = commands.add_parser(
            name, help=function.__doc__, description=function.__doc__, allow_abbrev=False
        )
        sub.set_defaults(command=function)
        if device:
            sub.add_argument(
                "--device",
                type=_device,
                default="auto",
                help="cpu, cuda or cuda:N (default: cuda if there is one)",
            )
        return sub.add_argument

    add = command("train", _experiments.train)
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

    add = command("recipes", _experiments.recipes, device=False)
    add("name", nargs="?", metavar="RECIPE", help="print this recipe as JSON, to copy and change")
    return parser


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):
        raise argparse.ArgumentTypeError(f"torch has no device {name!r} here; try cpu") from None
    return torch.device(name)
