"""The start of every command: reading its flags, running it, and reporting what went wrong.

Each command is one file, with the functions ``add_arguments`` and ``run``. Importing such a file
must import neither NumPy nor torch, so that ``--help`` is quick and an ONNX file can be served
without torch. So it writes ``fewshot.fitting.fit``, which imports that package on first use.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import fewshot
from fewshot.cli._terminal import print_message, printable

_SUMMARIES = {
    "train": "Train an encoder by a recipe, and then test it.",
    "evaluate": "Test a fitted model on labelled data, or measure an encoder on few-shot episodes.",
    "fit": "Make a model from a few images, texts or sounds, or change an existing one.",
    "predict": "Classify images, texts or sounds, or find defects.",
    "suggest": "Print a table of the items that are most worth labelling.",
    "info": "Print the kind, the encoder, the classes and the thresholds of a model.",
    "calibrate": "Set a classifier's precision or a detector's threshold from checked inputs.",
    "export": "Write a model as an ONNX file, which can be used without torch.",
    "recipes": "List the built-in recipes, or print one of them.",
}

# The library raises these for a user's mistakes, so they are shown without a traceback.
_USER_ERRORS = (OSError, ValueError, TypeError, ImportError, FloatingPointError)

_STATUS_ERROR = 1
_STATUS_WRONG_FLAG = 2
# These two are what a shell reports for a program that SIGINT or SIGPIPE has stopped.
_STATUS_INTERRUPTED = 130
_STATUS_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    _write_utf_8()
    words = sys.argv[1:] if argv is None else argv
    arguments = build_parser(words[:1]).parse_args(words)
    try:
        with _warnings_as_notes():
            arguments.run(arguments)
    except KeyboardInterrupt as interrupt:
        print_message("interrupted", str(interrupt) or "stopped")
        return _STATUS_INTERRUPTED
    except BrokenPipeError:
        # The program that reads the output, such as `head`, has stopped reading. Python flushes
        # stdout when it exits, which would fail again unless the rest is thrown away.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _STATUS_BROKEN_PIPE
    except _USER_ERRORS as error:
        print_message("error", error)
        return _STATUS_ERROR
    except (MemoryError, RuntimeError) as error:
        explanation = _explain_lack_of_memory(error)
        if explanation is None:
            raise
        print_message("error", explanation)
        return _STATUS_ERROR
    return 0


def _write_utf_8() -> None:
    """Set the encoding of the output, which Windows would make cp1252 when it is redirected."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Print each distinct warning once, as a one-line note without its place in the source."""
    printed = set()

    def print_note(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in printed:
            printed.add(str(message))
            print_message("note", message)

    with warnings.catch_warnings():
        warnings.showwarning = print_note
        yield


def _explain_lack_of_memory(error: MemoryError | RuntimeError) -> str | None:
    """Return the message for an error that means that memory ran out, or else ``None``."""
    # This is torch.OutOfMemoryError. It is recognised by its name, as torch may not be installed.
    if type(error).__name__ == "OutOfMemoryError":
        return "the GPU is out of memory; use smaller episodes or images, or pass --device cpu"
    # On the CPU, torch raises a plain RuntimeError with these words.
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "the computer is out of memory; use fewer or smaller inputs, or smaller episodes"
    return None


class _Parser(argparse.ArgumentParser):
    """A parser that reports a wrong flag in one line, like any other mistake."""

    def error(self, message: str) -> NoReturn:
        line = f"fewshot: error: {printable(message)} (see {self.prog} --help)\n"
        self.exit(_STATUS_WRONG_FLAG, line)


def build_parser(names: Collection[str] = _SUMMARIES) -> argparse.ArgumentParser:
    """Return the parser of the ``fewshot`` command. Only the named commands get their flags."""
    parser = _Parser(
        prog="fewshot",
        description="Classify images, texts or sounds from a few examples, and train and test "
        "encoders for few-shot learning.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=fewshot.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _SUMMARIES.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in names:
            module = importlib.import_module(f"fewshot.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
