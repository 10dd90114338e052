"""The flags that several commands share, and reading the values of flags."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewshot._loading import is_onnx, load
from fewshot._validation import select_options

if TYPE_CHECKING:
    import torch

ENCODER_SOURCES = (
    "a folder from fewshot train, a built-in encoder (conv4-omniglot, conv4-cifar-fs or "
    "conv4-mini-imagenet), a Hugging Face model id, or a local model folder"
)


def add_device(parser: ArgumentParser) -> None:
    """Add ``--device``."""
    parser.add_argument(
        "--device",
        default="auto",
        help="Where to compute: cpu, cuda, cuda:N or mps. The default is cuda if it is available, "
        "and otherwise cpu.",
    )


def add_download(parser: ArgumentParser) -> None:
    """Add ``--download``."""
    parser.add_argument(
        "--download", action="store_true", help="Download the data set if it is missing."
    )


def add_max_per_class(parser: ArgumentParser) -> None:
    """Add ``--max-per-class``."""
    parser.add_argument(
        "--max-per-class",
        type=parse_count,
        metavar="N",
        help="Use only the first N images of each class, for a quick trial.",
    )


def parse_device(name: str) -> "torch.device":
    """Return the device that ``--device`` names. Commands call this only if they need torch."""
    import torch

    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):  # The error depends on torch's build.
        raise ValueError(f"torch has no device {name!r} here; try --device cpu") from None
    return torch.device(name)


def parse_count(text: str, minimum: int = 1) -> int:
    """Read a whole number."""
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"expected a whole number of at least {minimum}, got {text!r}")
    return int(text)


def parse_share(text: str, example: float = 0.95) -> float:
    """Read a number between 0 and 1."""
    with suppress(ValueError):
        share = float(text)
        if 0 < share < 1:
            return share
    raise ArgumentTypeError(f"expected a share between 0 and 1, such as {example}, got {text!r}")


def open_model(path: str, device: str) -> Any:
    """Open a stored model, for a command that an ONNX file cannot serve."""
    if is_onnx(path):
        raise ValueError(
            "this command cannot use an ONNX file; pass the model that it was exported from"
        )
    return load(path).to(parse_device(device))


def is_same_path(first: str, second: str) -> bool:
    """Return whether two arguments name one file."""
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def select_flags(
    function: Callable[..., object] | None, kind: str, arguments: Namespace, *names: str
) -> dict[str, Any]:
    """Return those of some flags that were given, as arguments for a function of a kind of model.

    A flag that the function does not take is refused by name.
    """
    values = {name: getattr(arguments, name) for name in names}
    return select_options(function, kind, values, spell_flag)


def spell_flag(name: str) -> str:
    """Return the flag that sets an argument."""
    irregular = {"balanced": "--no-balanced", "classes": "--class"}
    return irregular.get(name, "--" + name.replace("_", "-"))
