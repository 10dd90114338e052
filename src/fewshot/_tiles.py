"""Cutting a large picture into overlapping tiles, and joining their heat maps. This needs no torch.

A detector and its export both score tiles. A picture's score is the highest score of its tiles.
"""

import itertools
import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array = TypeVar("Array", bound=Any)  # a NumPy array or a tensor
TILES_AT_ONCE = 8
_LEAST_OVERLAP = 1 / 8  # This is a share of a tile's side.


def find_starts(length: int, tile: int) -> list[int]:
    """Return where the tiles start along one axis. They are spread evenly.

    >>> find_starts(32, 32), find_starts(80, 32)
    ([0], [0, 24, 48])
    """
    n_steps = math.ceil((length - tile) / (tile * (1 - _LEAST_OVERLAP)))
    return [round(step * (length - tile) / max(n_steps, 1)) for step in range(n_steps + 1)]


def cut_tiles(pictures: Array, tile: int) -> list[Array]:
    """Cut ``(*, H, W)`` pictures into ``(*, tile, tile)`` parts, row by row."""
    starts = [find_starts(length, tile) for length in pictures.shape[-2:]]
    return [
        pictures[..., top : top + tile, left : left + tile]
        for top, left in itertools.product(*starts)
    ]


def join_heatmaps(maps: NDArray[np.float32], shape: tuple[int, int]) -> NDArray[np.float32]:
    """Join the ``(n, tile, tile)`` maps of one picture. In an overlap, the higher value wins."""
    joined = np.zeros(shape, np.float32)
    for part, heatmap in zip(cut_tiles(joined, maps.shape[-1]), maps, strict=True):
        np.maximum(part, heatmap, out=part)
    return joined


def stack_heatmaps(maps: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Stack the maps of some pictures, each stretched to the shape of the first."""
    height, width = maps[0].shape
    resized = [
        Image.fromarray(each).resize((width, height), Image.Resampling.BILINEAR) for each in maps
    ]
    return np.stack([np.asarray(each) for each in resized])


def batch_tiles(picture: NDArray[np.float32], tile: int) -> list[dict[str, NDArray[np.float32]]]:
    """Return the inputs of an exported graph for each run that a ``(C, H, W)`` picture needs."""
    tiles = cut_tiles(picture, tile)
    starts = range(0, len(tiles), TILES_AT_ONCE)
    return [{"inputs": np.stack(tiles[start : start + TILES_AT_ONCE])} for start in starts]
