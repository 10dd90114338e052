"""Reading an image file as the picture that a person sees in a viewer."""

import functools
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, cast

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fewshot._media._kind import UnreadableFile
from fewshot._validation import PathLike, warn

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

MAX_PIXELS = 120_000_000
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2"),
    *(".png", ".gif", ".bmp", ".webp", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm"),
}
_RAW_SUFFIXES = ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .raw .rw2 .srw"
# The names of image formats that are not read, by suffix.
OTHER_FORMATS = {
    **dict.fromkeys(_RAW_SUFFIXES.split(), "camera raw"),
    ".jxl": "JPEG XL",
    ".dcm": "DICOM",
    ".dicom": "DICOM",
}

_LARGE_IMAGE = 2_000_000  # pixels
# For each value of the EXIF orientation tag, what makes the image upright.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    source: PathLike | IO[bytes] | bytes, white: float | None = None, needed: int | None = None
) -> Image.Image:
    """Decode an image file to an upright sRGB picture, or raise an error that names the file.

    Args:
        source: The file, or its content.
        white: The value that is white in an image of more than 8 bits, unless the file states it.
        needed: The side, in pixels, that the picture will be scaled to. A large JPEG is then
            decoded at a reduced size of at least 1.5 times this side, which is much faster.
    """
    with _open_image(source) as image:
        if needed and image.width * image.height > _LARGE_IMAGE:
            side = needed * 3 // 2
            image.draft(None, (side, side))
        return as_seen(image, white)


def as_seen(image: Image.Image, white: float | None = None) -> Image.Image:
    """Return a new RGB picture that looks as the image does in a viewer.

    The image is scaled to 8 bits, converted to sRGB, laid on white and turned upright.
    """
    from fewshot._media._bit_depth import DeepImage, is_deep

    name = _name_of(image)
    picture = DeepImage(image).to_8_bits(white, name) if is_deep(image) else image
    image.load()  # before the orientation is read, because loading a TIFF already applies it
    profile = image.info.get("icc_profile")
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        alpha = picture.getchannel("A")
        picture = _remove_transparency(_convert_to_srgb(picture, profile), alpha, name)
    else:
        picture = _convert_to_srgb(picture, profile)
    # ImageOps.exif_transpose would also write the other tags back, and fails on mistyped ones.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in _TRANSPOSITIONS:
        picture = picture.transpose(_TRANSPOSITIONS[orientation])
    picture.info.clear()  # so that no tag or profile is applied a second time
    return picture


def find_white_level(images: Iterable[Image.Image | PathLike]) -> int | None:
    """Find one white level for all images that have more than 8 bits and do not state their own.

    The result is ``None`` if there are no such images. Files of 8 bits are not decoded.
    """
    from fewshot._media._bit_depth import DeepImage, has_deep_mode, is_deep, white_level_for

    peaks = []
    for image in images:
        deep = None
        if isinstance(image, Image.Image):
            # 16-bit colour can be read only once from an open file, and that is left to as_seen.
            deep = DeepImage(image) if has_deep_mode(image) else None
        else:
            # An unreadable file is reported when it is read for the encoder.
            with suppress(UnreadableFile), _open_image(image) as opened:
                deep = DeepImage(opened) if is_deep(opened) else None
        if deep is not None and deep.declared_white is None:
            peaks.append(deep.peak)
    return white_level_for(max(peaks)) if peaks else None


def have_one_size(first: PathLike, second: PathLike) -> bool:
    """Return whether two files are readable images of the same width and height."""
    try:
        with _open_image(first) as one, _open_image(second) as other:
            return one.size == other.size
    except (UnreadableFile, FileNotFoundError):
        return False


def missing_image_error(path: PathLike) -> Exception:
    """Return the error for a path that leads to no image."""
    if os.path.islink(path):
        return UnreadableFile(
            path, f"{path} is a link to a file that does not exist; repair or remove the link"
        )
    if _suffix_of(path) in SUFFIXES:
        return FileNotFoundError(f"there is no image at {path}")
    return FileNotFoundError(
        f"there is no image at {str(path)[:200]!r}; this encoder reads image files, not texts"
    )


def _name_of(image: Image.Image) -> object:
    if isinstance(image, ImageFile.ImageFile) and image.filename:
        return image.filename
    return "an image"


def _suffix_of(path: PathLike) -> str:
    return os.path.splitext(path)[1].lower()


@contextmanager
def _open_image(source: PathLike | IO[bytes] | bytes) -> Iterator[Image.Image]:
    """Open an image. Errors from opening it, or from decoding it in the block, name the file."""
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    else:
        name = str(getattr(source, "name", "in the given bytes"))
    _register_heif()
    try:
        with _ignore_size_warning(), Image.open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableFile(
            name,
            f"{name} has more than {MAX_PIXELS:,} pixels, which is the limit; scale the image down",
        ) from None
    except FileNotFoundError:
        raise missing_image_error(name) from None
    except (Warning, MemoryError, UnreadableFile):  # these do not mean that the file is damaged
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise UnreadableFile(name, _explain_failure(name, error)) from None


def _explain_failure(name: str, error: Exception) -> str:
    suffix = _suffix_of(name)
    if suffix in (".heic", ".heif") and not _register_heif():
        return f"reading the HEIC image {name} needs pillow-heif; install fewshot's 'heic' extra"
    if suffix in OTHER_FORMATS:
        reason = f"{OTHER_FORMATS[suffix]} is not read"
    elif isinstance(error, UnidentifiedImageError):
        reason = "unknown format"
    else:
        reason = str(error)
    return f"cannot read the image {name} ({reason}); save it again as JPEG or PNG, or remove it"


@functools.cache
def _register_heif() -> bool:
    """Let Pillow open HEIC files if the plug-in is installed, and return whether it is."""
    try:
        import pillow_heif
    except ModuleNotFoundError:
        return False
    pillow_heif.register_heif_opener()
    return True


@contextmanager
def _ignore_size_warning() -> Iterator[None]:
    """Silence Pillow's warning about large images, since ``MAX_PIXELS`` is the limit here.

    ``warnings.catch_warnings`` swaps the whole list of filters, which is not safe while other
    threads read images. Adding and removing one entry is safe.
    """
    filters = cast(list[object], warnings.filters)
    entry = ("ignore", None, Image.DecompressionBombWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(entry)


def _convert_to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a new RGB picture, with the ICC colour profile applied if there is one."""
    if not profile:
        return picture.convert("RGB")
    color_space = profile[16:20]  # a field of the profile's header
    mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(color_space, "RGB")
    if mode not in ("RGB", picture.mode):  # the profile does not fit the picture
        return picture.convert("RGB")
    transform = _build_transform(profile, mode)
    if transform is None:
        return picture.convert("RGB")
    if picture.mode != mode:
        picture = picture.convert(mode)
    return transform.apply(picture)


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """Return ``None`` for sRGB itself, and for a damaged profile, which viewers ignore too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def _remove_transparency(picture: Image.Image, alpha: Image.Image, name: object) -> Image.Image:
    """Lay a picture on white, unless that would leave it blank, as it would a white drawing."""
    picture.putalpha(alpha)
    on_white = _lay_on(picture, "white")
    if not _is_blank(on_white) or _is_blank(picture):
        return on_white.convert("RGB")

    on_black = _lay_on(picture, "black")
    if _is_blank(alpha) or _is_blank(on_black):
        result = picture
        remedy = "its transparency is ignored"
    else:
        result = on_black
        remedy = "it is laid on black"
    warn(
        f"{name} is blank on white, so {remedy}; to choose the background yourself, save the "
        "image without transparency"
    )
    return result.convert("RGB")


def _lay_on(picture: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", picture.size, background), picture)


def _is_blank(picture: Image.Image) -> bool:
    """Return whether all pixels have the same value."""
    return picture.getcolors(maxcolors=1) is not None
