"""Making an anomaly detector from good pictures."""

from dataclasses import replace

from torch import nn

from fewshot._core import Device
from fewshot._data import Items, preprocess_of
from fewshot._media import IMAGES, Preprocess, kind_of
from fewshot._validation import PathLike, check_integers, check_share
from fewshot.anomalies._detector import DEFAULT_FALSE_ALARMS, AnomalyDetector
from fewshot.anomalies._good_pictures import open_good_pictures
from fewshot.fitting import adapt_preprocess, load_given_encoder, with_contract

_DEFAULT_ENCODER = "facebook/dinov2-small"
_MIN_IMAGE_SIZE = 32
_MAX_IMAGE_SIZE = 2048


def fit(
    good: object,
    *,
    defects: object = None,
    false_alarms: float = DEFAULT_FALSE_ALARMS,
    encoder: nn.Module | PathLike | None = None,
    device: Device = None,
    progress: bool = False,
    image_size: int | None = None,
) -> AnomalyDetector:
    """Make a detector of defects from pictures of good parts.

    Pictures are read whole, and keep their proportions. A picture that is given twice counts once.

    Args:
        good: A folder, a table, a data set, or a list of files or Pillow images. If a folder holds
            splits, its training split is used. With only one picture, the threshold is rough.
        defects: A few pictures of defects, in any of those forms. They need no masks.
        false_alarms: The share of good pictures that may fail. With fewer than five pictures, the
            lowest share that can be reached is 1 / (n + 1).
        encoder: A module that :class:`fewshot.encoders.FeatureMaps` accepts, or anything that
            :func:`fewshot.encoders.load_encoder` accepts. The default is ``facebook/dinov2-small``.
        device: Where to compute. By default, a module stays on its device, and an encoder that is
            loaded by name uses CUDA if that is available.
        progress: Whether to show a progress bar on stderr.
        image_size: The length to which the shorter side of each picture is scaled, from 32 to 2,048
            pixels. The default is the encoder's own size. A larger picture is cut into overlapping
            tiles of that size. A larger size shows smaller defects, but takes longer.

    Example:
        >>> from fewshot import anomalies
        >>> import torch
        >>> pictures = 1 + torch.rand(21, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        >>> pictures[20, 0, 2, 5] = -1
        >>> detector = anomalies.fit(pictures[:20], encoder=nn.Identity())
        >>> detector.predict(pictures[19:])
        tensor([False,  True])
        >>> divmod(int(detector.heatmaps(pictures[20:]).argmax()), 8)
        (2, 5)
    """
    check_share("false_alarms", false_alarms, DEFAULT_FALSE_ALARMS)
    if image_size is not None:
        _check_image_size(image_size)
    if encoder is None:
        # The pictures are opened first, so that a mistake in them is reported before a download.
        items = open_good_pictures(good, IMAGES)
        module = load_given_encoder(_DEFAULT_ENCODER, device)
    else:
        module = load_given_encoder(encoder, device)
        kind = kind_of(preprocess_of(module))
        if kind not in (None, IMAGES):
            raise ValueError(
                "a detector finds defects in pictures, but this encoder reads another kind of "
                "input; name an encoder of images, or leave the encoder out"
            )
        items = open_good_pictures(good, kind)
    module = _read_whole_pictures(module, items, image_size)
    detector = AnomalyDetector(module, false_alarms=false_alarms)
    return detector.to(device).add(items, defects=defects, progress=progress).eval()


def _check_image_size(image_size: int) -> None:
    check_integers(_MIN_IMAGE_SIZE, image_size=image_size)
    if image_size > _MAX_IMAGE_SIZE:
        raise ValueError(
            f"image_size can be at most {_MAX_IMAGE_SIZE}, got {image_size}; to find very small "
            "defects, cut the pictures into smaller ones"
        )


def _read_whole_pictures(encoder: nn.Module, items: Items, image_size: int | None) -> nn.Module:
    """Return an encoder with the same weights, whose maps cover all of a picture."""
    adapted = adapt_preprocess(encoder, items)
    are_tensors = adapted is encoder  # Only files and Pillow images get a copy of the encoder.
    if are_tensors and image_size is not None:
        raise ValueError(
            "image_size cannot scale pictures that are already tensors; pass files or Pillow "
            "images, or leave image_size out"
        )
    preprocess = preprocess_of(adapted)
    if not isinstance(preprocess, Preprocess):
        return adapted
    size = preprocess.size if image_size is None else int(image_size)
    whole = replace(preprocess, size=size, resize=None, keep_aspect=False, frame_ink=False)
    if not are_tensors:
        whole = replace(whole, tile=min(size, preprocess.size))
    return with_contract(adapted, preprocess=whole)
