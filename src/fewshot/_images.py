"""Finding image files, and reading each as the picture a person sees."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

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
