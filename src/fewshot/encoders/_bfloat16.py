"""Running a large transformer's matrix products in bfloat16, on processors that are fast at it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewshot._core import is_traced


def has_fast_bfloat16() -> bool:
    """Return whether this processor has instructions for products in bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def fast_products(inputs: Tensor, enabled: bool) -> AbstractContextManager[object]:
    """Return a context in which linear layers multiply in bfloat16, if that saves time.

    Training and exporting are left in full precision.
    """
    if not enabled or not inputs.is_cpu or torch.is_grad_enabled() or is_traced(inputs):
        return nullcontext()
    if torch.compiler.is_compiling() or not has_fast_bfloat16():
        return nullcontext()
    return _LinearInBfloat16()


class _LinearInBfloat16(TorchFunctionMode):
    """Unlike autocast, this leaves attention alone, which is no faster in bfloat16 on a CPU."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not F.linear or kwargs or args[0].dtype != torch.float32:
            return func(*args, **(kwargs or {}))
        return func(*(each if each is None else each.bfloat16() for each in args)).float()
