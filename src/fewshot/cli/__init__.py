"""The ``fewshot`` command: results go to stdout, progress and errors to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence

import torch

from fewshot.cli._parser import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("note", message)
            arguments.command(arguments)
    except KeyboardInterrupt as interrupt:
        _say("interrupted", str(interrupt) or "stopped")
        return 130
    except torch.OutOfMemoryError:
        _say("error", "the GPU is out of memory; use smaller episodes or images, or --device cpu")
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, ImportError, FloatingPointError) as error:
        _say("error", error)
        return 1
    return 0


def _say(kind: str, message: object) -> None:
    print(f"fewshot: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
