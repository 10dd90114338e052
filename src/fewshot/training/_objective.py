"""What training minimises: a module from a batch's embeddings to its loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor, nn

from fewshot.heads import Head

if TYPE_CHECKING:
    from fewshot.training._config import TrainConfig

OBJECTIVES: dict[str, type["Objective"]] = {}


@dataclass(frozen=True)
class Problem:
    """What an objective is built from.

    Attributes:
        config: The run's settings.
        head: The method that ``train`` was given.
        labels: ``(B,)`` each item's class, numbered from 0.
        shapes: Returns the ``(C, h, w)`` of an embedding, at each size that training will use.
        embeddings: Returns every item's, ``(B, D)``, from the encoder as it is.
    """

    config: "TrainConfig"
    head: Head
    labels: Tensor
    shapes: Callable[[], list[tuple[int, ...]]]
    embeddings: Callable[[], Tensor]


class Objective(nn.Module):
    """A loss with its own parameters, which the loop optimises, saves and syncs.

    A subclass is built from a :class:`Problem`, and its ``name=`` is ``TrainConfig.objective``.
    It must read no value on the host, so that a step can be captured as a CUDA graph.

    Attributes:
        by_epoch: Whether its batches are shuffled items, each once per epoch, and not episodes.
    """

    by_epoch: ClassVar[bool] = False

    def __init__(self, problem: Problem) -> None:
        super().__init__()

    def __init_subclass__(cls, name: str) -> None:
        super().__init_subclass__()
        OBJECTIVES[name] = cls

    def forward(self, embeddings: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and accuracy of the items ``indices``: supports, then queries.

        Their embeddings come as ``(B, C, h, w)`` maps: ``1 x 1`` unless the encoder flattens one.
        """
        raise NotImplementedError
