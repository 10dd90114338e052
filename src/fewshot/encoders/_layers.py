"""Embedding a batch as several layers, and joining the pieces of a long text."""

from typing import Any

import torch
from torch import Tensor, nn

from fewshot._core import at_least_float32, encode, l2_normalize, unwrap
from fewshot._media import CONTINUED
from fewshot.encoders._built_in import BuiltIn
from fewshot.encoders._contract import contract_of


def average_pieces(features: Tensor, mask: Tensor) -> Tensor:
    """Give each ``(P, D)`` row the mean of the pieces of its text, weighted by their tokens."""
    texts = (mask[:, :1] != CONTINUED).long().cumsum(0) - 1
    weights = mask.clamp_max(1).sum(1, keepdim=True).clamp_min(1).to(features.dtype)
    totals = torch.zeros_like(weights).scatter_add(0, texts, weights)
    weighted = features * (weights / totals.gather(0, texts))
    texts = texts.expand_as(features)
    return torch.zeros_like(features).scatter_add(0, texts, weighted).gather(0, texts)


def embed_layers(encoder: nn.Module | None, inputs: Any, n_items: int | None) -> list[Tensor]:
    """Embed a batch as one ``(B, width)`` tensor for each layer that the encoder offers.

    A pretrained encoder offers several depths, and each is scaled to length 1. The embedding of
    any other encoder is split at the ``widths`` of its contract, or else returned whole.
    """
    body = None if encoder is None else unwrap(encoder)
    depths = body._embed_depths(inputs) if isinstance(body, BuiltIn) else None
    if depths is not None:
        return [l2_normalize(at_least_float32(layer)) for layer in depths]
    embeddings = at_least_float32(encode(encoder, inputs, n_items))
    widths = () if encoder is None else contract_of(encoder).widths
    if not widths:
        return [embeddings]
    if sum(widths) != embeddings.shape[1]:
        raise ValueError(
            f"the encoder declares widths={widths}, but gives D = {embeddings.shape[1]}; "
            "declare widths that add up to D"
        )
    return list(embeddings.split(list(widths), 1))


def embed_names(encoder: nn.Module | None, phrases: list[str]) -> Tensor | None:
    """Return ``(N, width)`` rows to compare the last layer with, if a text tower gives them."""
    body = None if encoder is None else unwrap(encoder)
    return body._embed_names(phrases) if isinstance(body, BuiltIn) else None
