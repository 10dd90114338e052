"""An embedding as the layers that it is made of."""

from typing import Any, cast

from torch import Tensor, nn

from fewshot._core import encode, only_column, unit, unwrap, widen
from fewshot.encoders._contract import contract_of
from fewshot.encoders._pretrained import PretrainedEncoder
from fewshot.encoders._text_encoder import TextEncoder


def has_depths(encoder: nn.Module | None) -> bool:
    """Whether an encoder offers features from before its embedding, too."""
    inner = None if encoder is None else unwrap(encoder)
    kinds = PretrainedEncoder, TextEncoder
    return any(isinstance(inner, cls) and type(inner).forward is cls.forward for cls in kinds)


def layers_of(encoder: nn.Module | None, inputs: Any, n_items: int | None) -> list[Tensor]:
    """Embed a batch as one ``(B, width)`` tensor per layer that the encoder offers."""
    if encoder is not None and has_depths(encoder):
        depths = cast(PretrainedEncoder | TextEncoder, unwrap(encoder)).layers(only_column(inputs))
        return [unit(widen(layer)) for layer in depths]
    rows = widen(encode(encoder, inputs, n_items))
    if not (widths := () if encoder is None else contract_of(encoder).widths):
        return [rows]
    if sum(widths) != rows.shape[1]:
        raise ValueError(f"the encoder declares widths={widths}, but gives D = {rows.shape[1]}")
    return list(rows.split(list(widths), 1))
