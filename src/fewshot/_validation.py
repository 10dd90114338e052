"""Warnings, and checks of plain arguments and optional dependencies. They need no torch.

The checks take keyword arguments, as in ``check_integers(1, n_way=n_way)``, so that an error can
name the argument.
"""

import importlib
import inspect
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import ModuleType
from typing import Any

Label = int | str
PathLike = str | os.PathLike[str]
Size = int | tuple[int, int]  # An episode's way or shot: a number, or an inclusive range.

MAX_SIDE = 4096  # pixels
MAX_MAGNITUDE = 1e15  # The squares of larger features would overflow float32 when they are summed.


class FewShotWarning(UserWarning):
    """The category of all the warnings that fewshot gives."""


def warn(message: str) -> None:
    """Give a warning that points at the caller's own line, outside of fewshot."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("fewshot."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, FewShotWarning, stacklevel=level)


def check_integers(minimum: int, **values: object) -> None:
    """Check that each value is an integer of at least ``minimum``."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if int(value) < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def read_size(name: str, value: object, minimum: int) -> Size:
    """Check a number or an inclusive range, and return it as an ``int`` or as a tuple of two.

    A range with equal ends becomes a number, so that both forms give the same episodes.
    """
    if isinstance(value, range):
        raise TypeError(
            f"{name} must be an integer or a pair, got {value!r}; "
            "write a range as (lowest, highest), which includes both ends"
        )
    ends = value if isinstance(value, tuple | list) else (value, value)
    if len(ends) != 2:
        raise ValueError(f"{name} must be an integer or a pair (lowest, highest), got {value!r}")
    for end in ends:
        check_integers(minimum, **{name: end})
    lowest, highest = map(int, ends)
    if lowest > highest:
        raise ValueError(f"the range of {name} must have its lowest value first, got {value!r}")
    if lowest == highest:
        return lowest
    return lowest, highest


def bounds_of(size: Size) -> tuple[int, int]:
    """Return the lowest and the highest value that a size can have."""
    return size if isinstance(size, tuple) else (size, size)


def largest_of(size: Size) -> int:
    """Return the highest value that a size can have."""
    return max(bounds_of(size))


def check_dirichlet(dirichlet: float | None) -> None:
    """Check the concentration with which an episode's queries are shared among its classes."""
    if dirichlet is not None and not 0 < dirichlet < math.inf:
        raise ValueError(f"dirichlet must be a positive concentration or None, got {dirichlet}")


def check_side(**values: object) -> None:
    """Check that each value can be the side, in pixels, of the images that an encoder reads."""
    check_integers(1, **values)
    for name, value in values.items():
        if isinstance(value, Integral) and int(value) > MAX_SIDE:
            raise ValueError(f"{name} must be at most {MAX_SIDE:,} pixels, got {value}")


def check_numbers(**values: object) -> None:
    """Check that each value is a finite number."""
    for name, value in values.items():
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value}")


def check_share(name: str, value: float, example: float) -> None:
    """Check that a value lies between 0 and 1. The error shows ``example`` as a usual value."""
    check_numbers(**{name: value})
    if not 0 < value < 1:
        raise ValueError(f"{name} must be a share between 0 and 1, such as {example}, got {value}")


def select_options(
    function: Callable[..., object] | None,
    kind: str,
    options: Mapping[str, Any],
    spell: Callable[[str], str] = str,
) -> dict[str, Any]:
    """Return the options that are not ``None``, and refuse those that a function does not take.

    Args:
        function: What the options are for, or ``None`` if this kind of model has no such function.
        kind: The kind of model, for the error.
        options: The arguments by name.
        spell: Turns the name of an argument into what the user wrote.
    """
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if function is None or name not in inspect.signature(function).parameters:
            raise ValueError(f"{spell(name)} does not apply to {kind}s; leave out {spell(name)}")
    return given


def describe_type(value: object) -> str:
    """Describe a value's type for an error message, as in "a value of type int"."""
    return "None" if value is None else f"a value of type {type(value).__name__}"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; install fewshot's '{extra}' extra by running "
            f'pip install ".[{extra}]" in the folder that holds fewshot\'s source',
            name=error.name,
        ) from None
