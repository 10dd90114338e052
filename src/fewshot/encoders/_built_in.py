"""The base class of the encoders that fewshot can rebuild from a stored file."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from fewshot._core import StateDict

# Plain values from which an encoder can be built. Each class has its own keys.
Arguments = dict[str, Any]


class BuiltIn(nn.Module):
    """An encoder that can be rebuilt from plain arguments and its weights.

    Declare it as ``class Mine(BuiltIn, kind="mine")``, and list it in ``_loading.py``. Its
    constructor must keep its own arguments in ``self._arguments``.

    A class that also gives ``min_side=``, the smallest side of image that it takes, can be trained
    from scratch by recipes. Its first argument must then be the number of channels.
    """

    _kind: ClassVar[str]
    _min_side: ClassVar[int | None]
    _built_in_class: ClassVar[type["BuiltIn"]]  # For a user's subclass, this is its base.
    _arguments: Arguments
    _origin: str | None = None  # The name that it was loaded by. It may have been trained since.

    def __init_subclass__(cls, kind: str | None = None, min_side: int | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            cls._kind = kind
            cls._min_side = min_side
            cls._built_in_class = cls

    def _embed_grid(self, images: Tensor) -> Tensor:
        """Return the ``(B, D, h, w)`` feature maps that ``forward`` pools or flattens."""
        raise ValueError(
            f"a {type(self).__name__} has no feature maps; use the encoder without FeatureMaps"
        )

    def _embed_grids(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of all the depths that the encoder offers, the last one last."""
        return [self._embed_grid(images)]

    def _embed_depths(self, inputs: Any) -> list[Tensor] | None:
        """Return ``(B, width)`` features from several depths, if the encoder offers them."""
        return None

    def _embed_names(self, phrases: list[str]) -> Tensor | None:
        """Return ``(N, width)`` rows to compare the last depth with, if a text tower gives them."""
        return None

    def _describe(self, weights: StateDict) -> tuple[Arguments | None, StateDict]:
        """Return the arguments and the weights that :meth:`_rebuild` takes.

        The arguments are ``None`` if the user has changed a layer, because they would then
        rebuild a different network.
        """
        as_built = self._build_without_weights(self._arguments)
        if _describe_layers(self) != _describe_layers(as_built):
            return None, weights
        return self._arguments, weights

    @classmethod
    def _rebuild(cls, arguments: Arguments, weights: StateDict) -> Self:
        """Build the encoder that :meth:`_describe` described."""
        encoder = cls._build_without_weights(arguments)
        encoder.load_state_dict(weights, assign=True)
        return encoder

    def _copy_settings(self, other: Self) -> None:
        """Take on whatever affects the other encoder's output and is not in its ``state_dict``."""

    @classmethod
    def _build_without_weights(cls, arguments: Arguments) -> Self:
        # The meta device takes no memory, and draws no numbers from the global generator.
        with torch.device("meta"):
            return cls(**arguments)


def overrides_forward(encoder: BuiltIn) -> bool:
    """Return whether an encoder is of a user's subclass that has its own ``forward``."""
    return type(encoder).forward is not encoder._built_in_class.forward


def select_weights(weights: StateDict, prefix: str) -> StateDict:
    """Return the weights whose names start with ``prefix``, under their names without it."""
    return {
        name.removeprefix(prefix): value
        for name, value in weights.items()
        if name.startswith(prefix)
    }


def _describe_layers(encoder: nn.Module) -> list[object]:
    """List each layer's name, type, settings and parameter shapes."""
    descriptions: list[object] = []
    for name, layer in encoder.named_modules():
        layer_type = type(layer)
        if layer_type is nn.SyncBatchNorm:  # it stands in for BatchNorm2d in distributed training
            layer_type = nn.BatchNorm2d
        # torch's layers list the names of their settings, such as "stride", in __constants__.
        settings = [getattr(layer, key, None) for key in getattr(layer, "__constants__", ())]
        shapes = [(key, value.shape) for key, value in layer.named_parameters(recurse=False)]
        descriptions.append((name, layer_type, settings, shapes))
    return descriptions
