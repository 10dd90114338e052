"""Scaling deep images, which have more than 8 bits per sample, down to 8 bits.

Pillow's own conversion clips such images, or leaves them nearly black. The task is to find the
*white level*: the sample value that becomes 255. A file may declare it. Otherwise the caller gives
it, or it is taken from the type and the values of the samples.
"""

import sys

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fewshot._media._kind import UnreadableFile
from fewshot._validation import warn

Samples = NDArray[np.float32]  # (H, W) or (H, W, 3)

_MAX_8_BITS = 255
_MAX_12_BITS = 4095
_MAX_16_BITS = 65_535
# So many extreme samples may be faults of the sensor. More of them may be stars or cells.
_HOT_PIXELS = 4
# Floats that stay below this value are taken to run from 0 to 1.
_MAX_UNIT_FLOAT = 1.5


def is_deep(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits. Call this before the image is loaded."""
    if has_deep_mode(image):
        return True
    # Pillow has no mode for 16-bit colour. Only the layout of the file's bytes shows it.
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        return _raw_mode(image).startswith(("RGB;16", "RGBA;16"))
    return False


def has_deep_mode(image: Image.Image) -> bool:
    """Return whether Pillow holds an image as floats, or as integers of 16 or 32 bits."""
    return image.mode == "F" or image.mode.startswith("I")


def white_level_for(peak: float) -> int:
    """Return the largest value of the smallest bit depth (8, 10, 12, ...) that holds ``peak``.

    The peak may exceed the depth by 2%, as it does after sharpening or resampling.
    """
    return next(2**bits - 1 for bits in range(8, 131, 2) if peak <= 1.02 * 2**bits)


class DeepImage:
    """The samples of an image for which :func:`is_deep` is true.

    Attributes:
        peak: The largest magnitude of a sample, apart from a few hot pixels.
        declared_white: The white level that the file itself states, or ``None``.
    """

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._is_color = image.mode in ("RGB", "RGBA")
        bits = _read_significant_bits(image)  # first, because loading the samples closes the file
        self._samples = _read_color_samples(image) if self._is_color else _read_grey_samples(image)
        ignored_share = min(0.001, _HOT_PIXELS / self._samples.size)
        lowest, highest = np.quantile(self._samples, [ignored_share, 1 - ignored_share]).tolist()
        self._lowest: float = lowest
        self.peak: float = max(-lowest, highest)
        self.declared_white = self._find_declared_white(bits)

    def to_8_bits(self, white: float | None, name: object) -> Image.Image:
        """Scale the samples to 8 bits.

        Args:
            white: The white level to use if the file declares none.
            name: What a warning calls the image.
        """
        is_guess = white is None and self.declared_white is None
        white = self._choose_white(white)
        is_too_bright = self.peak > 2 * white or np.mean(self._samples > white) > 0.5
        is_too_dark = white == _MAX_16_BITS and 0 < self.peak < white / 16
        problem = (
            f"{name} has values up to {self.peak:g}, but {white:g} is read as white, so the image "
            "loses its contrast; fit on images of the same bit depth, or set Preprocess(white=...)"
        )
        if is_too_bright or (is_too_dark and is_guess):
            raise UnreadableFile(name, problem)
        if is_too_dark:
            warn(problem)
        if self._is_color and white == _MAX_16_BITS:
            return self._image  # Pillow has kept the high bytes, which is this very scaling
        scaled = self._samples * (_MAX_8_BITS / white)
        if self._lowest < -white / 16:  # the data is signed, so zero becomes middle grey
            scaled = (scaled + _MAX_8_BITS) / 2
        picture = Image.fromarray(scaled.round().clip(0, _MAX_8_BITS).astype(np.uint8))
        self._copy_transparency_to(picture)
        return picture

    def _choose_white(self, given: float | None) -> float:
        if self.declared_white is not None:
            return self.declared_white
        is_float = self._image.mode == "F"
        if given is not None and (is_float or given > 1):  # a level of 1 is meant for floats
            return given
        fitting = white_level_for(self.peak)
        if is_float:
            return fitting
        # 32-bit integers often hold 8-bit or 16-bit data. Dim 16-bit data must stay dim.
        if self._image.mode == "I" and not _MAX_8_BITS < fitting < _MAX_16_BITS:
            return fitting
        return _MAX_16_BITS

    def _copy_transparency_to(self, picture: Image.Image) -> None:
        transparent_color = self._image.info.get("transparency")
        if self._image.mode == "RGBA":
            picture.putalpha(self._image.getchannel("A"))
        elif transparent_color is not None:
            is_opaque = (np.atleast_3d(self._samples) != transparent_color).any(axis=2)
            picture.putalpha(Image.fromarray(is_opaque))

    def _find_declared_white(self, bits: int) -> float | None:
        image = self._image
        if image.mode == "F":
            return 1 if self.peak <= _MAX_UNIT_FLOAT else None
        if image.format == "PPM":  # Pillow has scaled the file's own maximum to 16 bits
            return _MAX_16_BITS
        if bits < 16:
            return _white_of_png(self._samples, bits)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return _white_of_tiff(self._samples, image.tag_v2)
        return None


def _white_of_png(samples: Samples, bits: int) -> int:
    """PNG wants the significant bits at the top, but many cameras leave them at the bottom."""
    exceeds_low_bits = samples.max() >= 2**bits
    if exceeds_low_bits or not (samples % 2 ** (16 - bits)).any():
        return _MAX_16_BITS
    return 2**bits - 1


def _white_of_tiff(samples: Samples, tags: TiffImagePlugin.ImageFileDirectory_v2) -> int | None:
    if tags.get(Tag.BitsPerSample) == (12,):
        return _MAX_12_BITS
    # Some programs write the brightest pixel into this tag, and others the limit of the type.
    # Neither is a white level, so the tag counts only if it is the maximum of a usual bit depth.
    limit = max(tags.get(Tag.MaxSampleValue, (0,)))
    if float(samples.max()) <= limit < _MAX_16_BITS and limit == white_level_for(limit):
        return limit
    return None


def _read_grey_samples(image: Image.Image) -> Samples:
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)


def _read_color_samples(image: Image.Image) -> Samples:
    """Read 16-bit colour, of which Pillow keeps only the high byte of each sample.

    So the file is decoded a second time with the opposite byte order, which gives the low bytes.
    """
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None  # by is_deep
    channels, byte_order = _raw_mode(image).split(";16")
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    swapped_mode = f"{channels};16L" if is_big_endian else f"{channels};16B"

    swapped = Image.open(image.fp)
    for position, tile in enumerate(swapped.tile):
        arguments = (swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
        swapped.tile[position] = tile._replace(args=arguments)
    low_bytes = np.asarray(swapped, np.float32)
    high_bytes = np.asarray(image, np.float32)
    return (256 * high_bytes + low_bytes)[..., :3]


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return Pillow's name for the layout of the file's bytes, such as ``"RGB;16B"``."""
    arguments = image.tile[0].args  # of the decoder: the raw mode, or a tuple that starts with it
    if isinstance(arguments, tuple) and arguments:
        return str(arguments[0])
    return str(arguments)


def _read_significant_bits(image: Image.Image) -> int:
    """Read a PNG's sBIT chunk, which Pillow skips. Without one, all 16 bits are significant."""
    if not isinstance(image, PngImagePlugin.PngImageFile) or image.fp is None or not image.tile:
        return 16
    image.fp.seek(0)
    header = image.fp.read(image.tile[0].offset)
    _, chunk_name, chunk = header.partition(b"sBIT")
    if not chunk_name or chunk[0] == 0:
        return 16
    return chunk[0]
