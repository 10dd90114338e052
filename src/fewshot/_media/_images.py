"""Images as a kind of input: resizing, cropping and normalising them for an encoder."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewshot._media._decoding import OTHER_FORMATS, SUFFIXES, as_seen, find_white_level, read_image
from fewshot._media._kind import Kind, TuningPlan, UnreadableFile, register
from fewshot._validation import PathLike, check_integers

if TYPE_CHECKING:
    from torch import Tensor

_MAX_TILED_PIXELS = 20_000_000
_NEARLY_SQUARE = 1.1


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Turns an image or image file into a float ``(channels, size, size)`` tensor.

    It is plain data, so it is stored with its encoder in model files and in ONNX files.

    Args:
        size: The side of the result, in pixels.
        resize: The side that the image is scaled to before its centre is cut out. The default is
            ``size``.
        keep_aspect: If true, the shorter side is scaled to ``resize``. If false, both sides are.
        interpolation: A Pillow filter, such as ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``.
        channels: 3 for RGB, or 1 for grey.
        invert: If true, dark ink becomes 1 and white paper becomes 0.
        mean: What is subtracted from the pixels, which run from 0 to 1. Give one value, or one
            for each channel.
        std: What the pixels are then divided by.
        white: The pixel value that means white in files of more than 8 bits that do not declare
            their depth, such as 4095 for a 12-bit camera. :func:`fewshot.fit` finds this value.
        frame_ink: Use this for dark drawings on plain, light paper. It first cuts out a square
            around the ink's centre of mass, with a side of 5.5 standard deviations of the ink. The
            position and the size of a drawing then make no difference.
        tile: For a detector of defects, the side of the tiles that it cuts a picture into. The
            result is then the whole picture, unstretched, and its shorter side is ``size``.

    Example:
        >>> from PIL import Image
        >>> Preprocess(size=84)(Image.new("RGB", (640, 480))).shape
        torch.Size([3, 84, 84])
    """

    size: int
    resize: int | None = None
    keep_aspect: bool = True
    interpolation: str = "bicubic"
    channels: int = 3
    invert: bool = False
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    white: float | None = None
    frame_ink: bool = False
    tile: int | None = None

    def __post_init__(self) -> None:
        check_integers(1, size=self.size)
        check_integers(self.size, resize=_scaled_side(self))
        if self.tile is not None:
            check_integers(1, tile=self.tile)
            check_integers(self.tile, size=self.size)
        if self.white is not None and not 0 < self.white < math.inf:
            raise ValueError(f"white must be positive or None, got {self.white}")
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, got {self.channels}")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(
                "interpolation must be a Pillow filter, such as 'bicubic', "
                f"got {self.interpolation!r}"
            )
        self._convert_to_plain_types()
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels):
                raise ValueError(f"{name} must have one value, or one per channel, got {values}")

    def _convert_to_plain_types(self) -> None:
        """Replace NumPy's numbers, which a model file cannot hold, with Python's own."""
        plain_values = {
            "size": int(self.size),
            "resize": None if self.resize is None else int(self.resize),
            "keep_aspect": bool(self.keep_aspect),
            "channels": int(self.channels),
            "invert": bool(self.invert),
            "mean": tuple(float(value) for value in self.mean),
            "std": tuple(float(value) for value in self.std),
            "white": None if self.white is None else float(self.white),
            "frame_ink": bool(self.frame_ink),
            "tile": None if self.tile is None else int(self.tile),
        }
        for name, value in plain_values.items():
            object.__setattr__(self, name, value)  # A frozen dataclass refuses plain assignment.

    def __call__(self, image: Image.Image | PathLike) -> "Tensor":
        """Return the encoder's input for one image."""
        import torch  # The runtime uses this module, and must work without torch.

        return torch.from_numpy(as_array(image, self)).to(torch.get_default_dtype())


def as_array(image: Image.Image | PathLike, preprocess: Preprocess) -> NDArray[np.float32]:
    """Apply every step of ``preprocess`` to an image or an image file, without torch."""
    picture = read_picture(image, preprocess)
    if preprocess.tile and math.prod(_keep_proportions(picture, preprocess)) > _MAX_TILED_PIXELS:
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else "a picture"
        raise UnreadableFile(
            name,
            f"{name} would have more than {_MAX_TILED_PIXELS:,} pixels with a shorter side of "
            f"{preprocess.size}; cut it into parts, or fit with a smaller --image-size",
        )
    values = resize_to_pixels(picture, preprocess).astype(np.float32)
    values /= 255
    values -= np.array(preprocess.mean, np.float32)[:, None, None]
    values /= np.array(preprocess.std, np.float32)[:, None, None]
    return values


def tile_of(preprocess: object) -> int | None:
    """Return the side of the tiles, if this is the ``preprocess`` of a detector that cuts some."""
    return preprocess.tile if isinstance(preprocess, Preprocess) else None


def as_picture(item: object) -> object:
    """Turn a camera's frame, a uint8 array of ``(H, W, 3)``, into an image. Leave anything else."""
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] == (3,):
        return Image.fromarray(item)
    return item


def read_picture(image: Image.Image | PathLike | bytes, preprocess: Preprocess) -> Image.Image:
    """Return an image, an image file or the content of one as an upright RGB picture."""
    if isinstance(image, Image.Image):
        return as_seen(image, preprocess.white)
    if preprocess.frame_ink:
        # The ink may cover a small part of the picture, so the file is decoded at its full size.
        return read_image(image, preprocess.white)
    return read_image(image, preprocess.white, _scaled_side(preprocess))


def resize_to_pixels(picture: Image.Image, preprocess: Preprocess) -> NDArray[np.uint8]:
    """Apply every step except ``mean`` and ``std`` to an RGB picture, giving ``(C, H, W)``."""
    if preprocess.frame_ink:
        from fewshot._media._ink import crop_to_ink

        picture = crop_to_ink(picture)
    if preprocess.channels == 1:
        picture = picture.convert("L")
    shorter_side = min(picture.size)
    left, right = _crop_interval(picture.width, shorter_side, preprocess)
    top, bottom = _crop_interval(picture.height, shorter_side, preprocess)
    resampling = Image.Resampling[preprocess.interpolation.upper()]
    if preprocess.tile is None:
        # Only the part that survives the crop is scaled, so that a panorama takes little memory.
        square = (preprocess.size, preprocess.size)
        picture = picture.resize(square, resampling, box=(left, top, right, bottom))
    else:
        picture = picture.resize(_keep_proportions(picture, preprocess), resampling)
    channels_first = np.atleast_3d(np.array(picture)).transpose(2, 0, 1)
    return 255 - channels_first if preprocess.invert else channels_first


def _keep_proportions(picture: Image.Image, preprocess: Preprocess) -> tuple[int, int]:
    """Return the width and the height of a picture that will be cut into tiles."""
    factor = preprocess.size / min(picture.size)
    width, height = (round(side * factor) for side in picture.size)
    if (
        preprocess.size == preprocess.tile
        and max(width, height) <= _NEARLY_SQUARE * preprocess.size
    ):
        return preprocess.size, preprocess.size  # A second tile would double the time for little.
    return width, height


def _scaled_side(preprocess: Preprocess) -> int:
    """Return the side that an image is scaled to before its centre is cut out."""
    return preprocess.resize or preprocess.size


def _crop_interval(length: int, shorter_side: int, preprocess: Preprocess) -> tuple[float, float]:
    """Return where the centre crop starts and ends along one axis of the unscaled picture."""
    scaled_length = _scaled_side(preprocess)
    if preprocess.keep_aspect:
        scaled_length = int(scaled_length * length / shorter_side)
    start = (scaled_length - preprocess.size) // 2
    end = start + preprocess.size
    return start * length / scaled_length, end * length / scaled_length


def _adapt_to_examples(
    preprocess: Preprocess, images: Iterable[Image.Image | PathLike]
) -> Preprocess:
    """Read whole pictures with no crop, and at the bit depth that the examples have."""
    white = preprocess.white
    if white is None:
        white = find_white_level(images)
    return replace(preprocess, resize=None, keep_aspect=False, white=white, tile=None)


IMAGES = register(
    Kind(
        "image",
        Preprocess,
        frozenset(SUFFIXES),
        other_formats=OTHER_FORMATS,
        usual_formats="JPEG or PNG",
        in_memory=(Image.Image,),
        from_array=as_picture,
        blank=Image.new("RGB", (1, 1)),
        default_encoder="google/siglip2-base-patch16-224",
        # The images are not flipped, because "left" and "right" may be classes.
        tuning=TuningPlan(batch_size=16, n_epochs=5, learning_rate=1e-5, zoom=0.7),
        adapt_preprocess=_adapt_to_examples,
        read=as_array,
    )
)
