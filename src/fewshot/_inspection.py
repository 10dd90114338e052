"""Drawing a detector's heat map over its picture. This needs no torch."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from fewshot._media import as_seen, find_white_level, read_image
from fewshot._validation import PathLike

# The colour scale. Each value is a multiple of the threshold, with its red, green, blue and alpha.
_COLOR_SCALE = {
    0.85: (255, 230, 0, 0),
    1.0: (255, 210, 0, 110),
    1.2: (255, 110, 0, 135),
    1.5: (230, 0, 0, 150),
}
_LEVELS_PER_THRESHOLD = 150  # The 256 levels of a byte then reach past the end of the scale.
_LOWEST_THRESHOLD = 1e-6


def draw_heatmap(
    image: Image.Image | PathLike,
    heatmap: ArrayLike,
    threshold: float,
    *,
    white: float | None = None,
) -> Image.Image:
    """Return a picture, upright and at its own size, with its heat map laid over it.

    The colours depend only on the threshold. A place is clear up to 0.85 times the threshold,
    yellow at the threshold, and red from 1.5 times the threshold.

    Args:
        image: The file or Pillow image that the detector was given.
        heatmap: The ``(H, W)`` map of that picture, on the CPU.
        threshold: The detector's ``threshold``.
        white: For a file of more than 8 bits, the ``white`` of the detector's preprocessing. By
            default, it is the largest value of the smallest bit depth that holds the picture.
    """
    if white is None:
        white = find_white_level([image])
    return lay_over(image, to_levels(heatmap, threshold), white)


def to_levels(heatmap: ArrayLike, threshold: float) -> Image.Image:
    """Return a map as a grey picture, whose levels are places on the colour scale."""
    values = np.asarray(heatmap)
    if values.ndim != 2:
        raise ValueError(
            f"heatmap must have shape (H, W), got {values.shape}; pass the map of one picture"
        )
    levels = values / max(threshold, _LOWEST_THRESHOLD) * _LEVELS_PER_THRESHOLD
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def lay_over(
    image: Image.Image | PathLike,
    levels: Image.Image,
    white: float | None,
    max_side: int | None = None,
) -> Image.Image:
    """Colour a picture by the result of :func:`to_levels`. With ``max_side``, shrink it first."""
    if isinstance(image, Image.Image):
        picture = as_seen(image, white)
    else:
        picture = read_image(image, white, max_side)
    if max_side is not None:
        picture.thumbnail((max_side, max_side))
    colors = levels.resize(picture.size, Image.Resampling.BILINEAR)
    colors.putpalette(_make_palette(), "RGBA")
    colors = colors.convert("RGBA")
    picture.paste(colors, mask=colors)
    return picture


def _make_palette() -> bytes:
    multiples = np.arange(256) / _LEVELS_PER_THRESHOLD
    channels = zip(*_COLOR_SCALE.values(), strict=True)
    ramps = [np.interp(multiples, list(_COLOR_SCALE), channel) for channel in channels]
    return np.stack(ramps, 1).round().astype(np.uint8).tobytes()
