"""The signature that all heads share, and the checks and precision that come with it."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

from fewshot._core import check_scale, check_shapes, full_precision, widen

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


class Head(Protocol):
    """A few-shot method: ``(*, S, D), (*, S, N), (*, Q, D) -> (*, Q, N)``.

    ``*`` is any number of episode axes. ``weights`` holds the support labels as a float
    matrix, normally one-hot; a zero row is padding, and soft labels are allowed. The built-in
    heads give a class with no support the logit ``-inf``. Bind options with
    :func:`functools.partial`. A head may be a module, or have modules and parameters bound to
    it: :func:`fewshot.train` then trains them.
    """

    def __call__(self, support: Tensor, weights: Tensor, query: Tensor, /) -> Tensor:
        """Return each query's logits."""
        ...


HEADS: dict[str, Head] = {}
_TRANSDUCTIVE: set[Head] = set()
_RANKINGS: dict[Head, Head] = {}


def head(*, transductive: bool, ranking: Head | None = None) -> Callable[[_Function], _Function]:
    """Add a function to the table of heads, under its own name.

    A transductive head also learns from an episode's unlabelled queries. It runs a fixed number
    of steps, so that episodes in a batch do not affect each other and nothing waits for the device.
    A ``ranking`` is a cheaper function that orders each query's classes as the head does.
    """

    def register(function: _Function) -> _Function:
        HEADS[function.__name__] = checked = _checked(function)
        _RANKINGS[checked] = ranking or function
        if transductive:
            _TRANSDUCTIVE.add(checked)
        return checked

    return register


def is_transductive(head: Head) -> bool:
    """Whether a built-in head was declared to learn from the queries."""
    return head in _TRANSDUCTIVE


def for_whole_episodes(head: Head, rows: Tensor) -> Head:
    """Return a built-in head's ranking, if ``rows`` need no care for padding and types."""
    is_plain = rows.is_cpu and rows.element_size() >= 4 and not torch.is_autocast_enabled("cpu")
    return _RANKINGS[head] if is_plain and any(head is h for h in HEADS.values()) else head


def _checked(function: _Function) -> _Function:
    """Give ``function`` checked inputs in at least float32, with padding rows set to zero."""

    @functools.wraps(function)
    def checked(support: Tensor, weights: Tensor, query: Tensor, **options: Any) -> Tensor:
        check_shapes(support=(support, "* S D"), weights=(weights, "* S N"), query=(query, "* Q D"))
        check_scale(options.get("scale", 1.0))
        if 0 in weights.shape[-2:]:
            raise ValueError(f"weights has shape {tuple(weights.shape)}; a head needs support rows")
        support = widen(support.to(torch.promote_types(support.dtype, query.dtype)))
        weights, query = weights.to(support.dtype), query.to(support.dtype)
        with full_precision(support.device):
            support = torch.where(weights.sum(-1, keepdim=True) == 0, 0.0, support)
            return drop_absent(function(support, weights, query, **options), weights)

    return cast(_Function, checked)


def drop_absent(logits: Tensor, weights: Tensor) -> Tensor:
    """Set the logits of classes without support to ``-inf``."""
    return logits.masked_fill(weights.sum(-2, keepdim=True) == 0, -torch.inf)


def class_means(rows: Tensor, weights: Tensor) -> Tensor:
    """``(*, S, D)`` and ``(*, S, N)`` to ``(*, N, D)``; zero for a class with no weight."""
    return class_shares(weights).mT @ rows


def class_shares(weights: Tensor) -> Tensor:
    """Scale each class's column of ``(*, S, N)`` weights to a sum of 1, unless it is empty."""
    totals = weights.sum(-2, keepdim=True)
    return weights / totals.masked_fill(totals == 0, 1.0)


def real_rows(weights: Tensor) -> Tensor:
    """Return ``(*, S, 1)`` with 1 for an example and 0 for padding."""
    return (weights.sum(-1, keepdim=True) != 0).to(weights.dtype)


def support_mean(support: Tensor, weights: Tensor) -> Tensor:
    """Return the ``(*, 1, D)`` mean of the support, padding left out."""
    return class_means(support, weights.sum(-1, keepdim=True))
