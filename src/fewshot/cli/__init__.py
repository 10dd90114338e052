"""The ``fewshot`` command: results go to stdout, progress and errors to stderr."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from fewshot.cli._parser import build_parser
from fewshot.cli._text import say

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    for stream in (sys.stdout, sys.stderr):  # redirected on Windows, they would be cp1252
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    said = set()

    def note(message: object, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            say("note", message)

    try:
        module, function = arguments.command  # imported only now, as most need torch
        command = getattr(importlib.import_module(f"fewshot.cli.{module}"), function)
        with warnings.catch_warnings():
            warnings.showwarning = note
            command(arguments)
    except KeyboardInterrupt as interrupt:
        say("interrupted", str(interrupt) or "stopped")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, ImportError, FloatingPointError) as error:
        say("error", error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if type(error).__name__ == "OutOfMemoryError":
            say(
                "error", "the GPU is out of memory; use smaller episodes or images, or --device cpu"
            )
        elif isinstance(error, MemoryError) or "allocate memory" in str(error):
            say("error", "out of memory; use fewer or smaller inputs, or smaller episodes")
        else:
            raise
        return 1
    return 0
