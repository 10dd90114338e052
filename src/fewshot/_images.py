"""Image files as the picture a person sees, and pictures as an encoder's input."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from fewshot._checks import check_integers, kind
from fewshot._files import PathLike

MAX_PIXELS = 120_000_000
# Formats that Pillow cannot decode are listed too, so that they are reported, not skipped.
_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
_SUFFIXES |= {".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


_TURNS = dict(
    enumerate(
        [
            "FLIP_LEFT_RIGHT",
            "ROTATE_180",
            "FLIP_TOP_BOTTOM",
            "TRANSPOSE",
            "ROTATE_270",
            "TRANSVERSE",
            "ROTATE_90",
        ],
        2,
    )
)


def is_litter(name: str) -> bool:
    """Whether a file or folder name is one that operating systems and tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def is_image(name: str) -> bool:
    """Whether a file name is that of an image."""
    return not is_litter(name) and os.path.splitext(name)[1].lower() in _SUFFIXES


def subfolders(folder: Path) -> list[Path]:
    """List the folders directly inside ``folder``, sorted."""
    return sorted(p for p in folder.iterdir() if p.is_dir() and not is_litter(p.name))


def find_images(folder: PathLike) -> list[str]:
    """List the image files at any depth under ``folder``, sorted."""

    def fail(error: OSError) -> None:
        raise error

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(folders)
            if not is_litter(name) and os.path.realpath(os.path.join(parent, name)) not in visited
        ]
        found += [os.path.join(parent, name) for name in names if is_image(name)]
    return sorted(found)


def read_image(source: PathLike | IO[bytes]) -> Image.Image:
    """Decode an image file to upright RGB, or raise an error that names it."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "image")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(source) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                return as_seen(image)
    except Image.DecompressionBombError:
        raise ValueError(
            f"{name} has more than {MAX_PIXELS:,} pixels, the limit; scale it down"
        ) from None
    except FileNotFoundError:
        raise FileNotFoundError(f"there is no image at {name}") from None
    except (OSError, SyntaxError, ValueError) as error:
        reason = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(
            f"cannot read the image {name} ({reason}); save it again as JPEG or PNG, or remove it"
        ) from None


def read_all(paths: Iterable[str], failures: list[str]) -> Iterator[tuple[str, Image.Image]]:
    """Yield each readable image with its path, and note the others for :func:`report`."""
    for path in paths:
        try:
            yield path, read_image(path)
        except ValueError as error:
            failures.append(str(error) if not failures else path)


def report(failures: list[str]) -> None:
    """Raise one error that names the images :func:`read_all` could not read, if any."""
    if failures:
        more = f" and {len(failures) - 21} more" if len(failures) > 21 else ""
        others = f". Also unreadable: {', '.join(failures[1:21])}{more}" if failures[1:] else ""
        raise ValueError(failures[0] + others)


def check_readable(paths: Iterable[str]) -> None:
    """Decode every image, so that a user learns of all broken ones at once and before any work."""
    failures: list[str] = []
    for _ in read_all(paths, failures):
        pass
    report(failures)


def as_seen(image: Image.Image) -> Image.Image:
    """Apply the orientation tag, bring deep images to 8 bits and lay transparency on white."""
    image.load()  # which already turns a TIFF
    # ImageOps.exif_transpose would also write the other tags back, and fails on mistyped ones.
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(Image.Transpose[turn])
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these at 255. Floats run to 1, or else to 255; integers to 65,535.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65_535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    picture = image.convert("RGB")
    picture.info.clear()  # so that it is not turned a second time
    return picture


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """Turns an image or image file into a float ``(channels, size, size)`` tensor.

    It is plain data, so it travels with an encoder into model files and ONNX metadata.

    Args:
        size: Side of the result, in pixels.
        resize: Side that the image is scaled to before its centre is cut out. By default ``size``.
        keep_aspect: Scale the shorter side to ``resize``. Otherwise scale both sides to it.
        interpolation: A Pillow filter, such as ``"bilinear"``, ``"bicubic"`` or ``"lanczos"``.
        channels: 3 for RGB, 1 for grey.
        invert: Make dark ink 1 and white paper 0.
        mean: Subtracted from pixels in [0, 1]; one value, or one per channel.
        std: What they are then divided by.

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

    def __post_init__(self) -> None:
        check_integers(1, size=self.size)
        check_integers(self.size, resize=self.resize or self.size)
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, got {self.channels}")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(f"interpolation must be a Pillow filter, got {self.interpolation!r}")
        for name, plain in {
            "size": int,
            "resize": int,
            "channels": int,
            "keep_aspect": bool,
            "invert": bool,
        }.items():
            if getattr(self, name) is not None:  # NumPy's numbers would not be storable
                object.__setattr__(self, name, plain(getattr(self, name)))
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
            if len(getattr(self, name)) not in (1, self.channels):
                raise ValueError(f"{name} must have one value, or one per channel")

    def __call__(self, image: Image.Image | PathLike) -> Tensor:
        """Return the encoder's input for one image."""
        picture = as_seen(image) if isinstance(image, Image.Image) else read_image(image)
        mean, std = (torch.tensor(values)[:, None, None] for values in (self.mean, self.std))
        return (pixels(picture, self) / 255 - mean) / std


def preprocess_of(owner: object) -> Preprocess | None:
    """Return an encoder's or a data set's ``preprocess``, unless that name means something else."""
    if isinstance(owner, Subset | ConcatDataset):
        parts = [owner.dataset] if isinstance(owner, Subset) else owner.datasets
        distinct = set(map(preprocess_of, parts))
        return distinct.pop() if len(distinct) == 1 else None
    found = getattr(owner, "preprocess", None)
    return found if isinstance(found, Preprocess) else None


def pixels(image: Image.Image, how: Preprocess) -> Tensor:
    """Return an RGB picture as uint8 ``(C, size, size)``: every step but ``mean`` and ``std``."""
    side = how.resize or how.size
    box = []
    for length in image.size:
        scaled = int(side * length / min(image.size)) if how.keep_aspect else side
        start = (scaled - how.size) // 2
        box.append((start * length / scaled, (start + how.size) * length / scaled))
    (left, right), (top, bottom) = box
    # Scaling only the part that is kept bounds the memory that a panorama takes.
    image = (image.convert("L") if how.channels == 1 else image).resize(
        (how.size, how.size),
        Image.Resampling[how.interpolation.upper()],
        box=(left, top, right, bottom),
    )
    result = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    return 255 - result if how.invert else result


def is_traced(value: object) -> bool:
    """Whether ``torch.fx`` or ``torch.jit.trace`` is recording, so that sizes are not numbers."""
    return isinstance(value, torch.fx.Proxy) or torch.jit.is_tracing()  # type: ignore[attr-defined]


def check_images(images: Tensor, channels: int | None, min_side: int = 1) -> None:
    """Check the input of an image encoder."""
    if is_traced(images):
        return
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor of shape (B, C, H, W), got {kind(images)}")
    shape = images.shape
    if images.ndim != 4:
        fix = "; add a batch axis with image[None]" if images.ndim == 3 else ""
        raise ValueError(f"images must have shape (B, C, H, W), got {tuple(shape)}{fix}")
    if not images.is_floating_point():
        raise TypeError(
            f"images must be floating point, got {images.dtype}; use images.float() / 255"
        )
    if channels is not None and shape[1] != channels:
        raise ValueError(
            f"images must have shape (B, {channels}, H, W), got {tuple(shape)}; "
            "put the channels second, and match the encoder's in_channels to them"
        )
    if min(shape[2:]) < min_side:
        raise ValueError(f"images must be at least {min_side} px, got {tuple(shape)}; resize them")
