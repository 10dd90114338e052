"""The encoder for a table of measurements in mixed units."""

import torch
from torch import Tensor
from typing_extensions import Self

from fewshot._core import at_least_float32, check_shapes
from fewshot.encoders._built_in import BuiltIn

_ROUNDING_STEPS = 4  # A column that varies by fewer steps of its type is constant.


class ScaledColumns(BuiltIn, kind="scaled-columns"):
    """Maps ``(B, D)`` measurements to their distances from the mean, in standard deviations."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self._arguments = {"width": width}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        """Take the mean and the deviation of each column from some examples."""
        encoder = cls(rows.shape[1])
        rows = at_least_float32(rows)
        encoder.mean = rows.mean(0)
        # A column that does not vary yet is scaled by its size, so that it never decides alone.
        std = rows.std(0, correction=0)
        is_constant = std <= _ROUNDING_STEPS * torch.finfo(rows.dtype).eps * encoder.mean.abs()
        sizes = encoder.mean.abs().clamp_min(1)
        encoder.std = torch.where(is_constant, sizes, std)
        return encoder

    def forward(self, rows: Tensor) -> Tensor:
        """Standardise each column."""
        if not torch.compiler.is_compiling():
            check_shapes(examples=(self.mean, "D"), inputs=(rows, "B D"))
        return (rows - self.mean) / self.std
