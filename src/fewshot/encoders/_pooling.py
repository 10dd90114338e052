"""From a text's token states to one row, as sentence-transformers defines it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fewshot._core import unit


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp_min(1e-9)


def _positions(mask: Tensor) -> Tensor:
    return torch.ones_like(mask).cumsum(1)


def _at_best(states: Tensor, scores: Tensor) -> Tensor:
    return states.gather(1, scores.argmax(1, keepdim=True).expand(-1, -1, states.shape[2]))[:, 0]


# Each takes (B, L, D) states and a (B, L, 1) mask of 0 and 1.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: _at_best(x, mask / _positions(mask)),
    "max": lambda x, mask: x.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda x, mask: _weighted(x, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda x, mask: _weighted(x, mask * _positions(mask)),
    "lasttoken": lambda x, mask: _at_best(x, mask * _positions(mask)),
}
_ACTIVATIONS = {c.__name__: c for c in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


class Normalize(nn.Module):
    """Scales rows to length 1."""

    def forward(self, rows: Tensor) -> Tensor:
        """Keep the shape."""
        return unit(rows)


def layer_from(config: dict[str, Any]) -> nn.Module:
    """Build a layer that follows the pooling, without its weights."""
    if config["type"] == "Normalize":
        return Normalize()
    activation = (config.get("activation_function") or "Identity").rpartition(".")[2]
    if config["type"] != "Dense" or activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ValueError(
            f"the model has a {config['type']} layer of a kind that fewshot does not run; choose "
            "one with only pooling, plain dense layers and normalisation"
        )
    sizes = config["in_features"], config["out_features"], config.get("bias", True)
    linear = nn.Linear(*sizes, device="meta")
    return nn.Sequential(OrderedDict(linear=linear, activation=_ACTIVATIONS[activation]()))
