"""The anomaly detector: an encoder, a bank of good patches, and a threshold."""

import hashlib
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import Self

from fewshot import _storage
from fewshot._core import check_finite, check_images, device_of, in_mode, input_column
from fewshot._files import are_paths, rows_in
from fewshot._inspection import Inspection
from fewshot._items import Batch, Items, Loader, open_items, preprocess_of
from fewshot._kinds import IMAGES, Kind, UnreadableFile, kind_of
from fewshot._validation import PathLike, check_numbers
from fewshot.anomalies._bank import Bank, join_depths, score_pictures
from fewshot.anomalies._good_pictures import open_good_pictures
from fewshot.anomalies._report import Report, find_good_label, make_report
from fewshot.encoders import FeatureMaps, embed_grids, pack, unpack

DETECTOR_KIND = "anomaly detector"
DEFAULT_FALSE_ALARMS = 0.05

# The earliest of a pretrained model's four depths is left out, because it makes the scores worse.
_N_DEPTHS = 3
# New patches join the bank when they hold this many values, which bounds the memory of fitting.
_MAX_WAITING_VALUES = 50_000_000
_MAX_WAITING_PATCHES = 32_768
# A good picture is a suspect if its score is this many standard deviations above the median.
_SUSPECT_DEVIATIONS = 2.5
_MEDIAN_DEVIATIONS_PER_STANDARD = 1.4826  # This holds for a normal distribution.
_MIN_PICTURES_FOR_SUSPECTS = 4


class _GoodPicture(NamedTuple):
    """The file of a good picture, if it had one, and a hash of what the encoder saw."""

    path: str | None
    digest: str


def check_false_alarms(false_alarms: float) -> None:
    """Check the share of good pictures that may fail."""
    check_numbers(false_alarms=false_alarms)
    if not 0 < false_alarms < 1:
        raise ValueError(
            f"false_alarms must be a share between 0 and 1, such as 0.05, got {false_alarms}"
        )


def lowest_false_alarms(n_pictures: int) -> float:
    """Return the chance that a new good picture scores higher than all of the known ones."""
    return 1 / (n_pictures + 1)


class AnomalyDetector(nn.Module):
    """Fails a picture if some place in it looks unlike every place in the good pictures.

    Make a detector with :func:`fewshot.anomalies.fit`. In the methods, ``inputs`` is a folder, a
    table, a list of files or Pillow images, a data set, or a ``(B, C, H, W)`` tensor. They all work
    in batches, in eval mode and without gradients, except for :meth:`forward`.

    Args:
        encoder: Anything that :class:`fewshot.encoders.FeatureMaps` accepts. Its ``preprocess`` is
            used as it is, while ``fit`` first makes it read whole pictures.
        false_alarms: The share of good pictures that may fail.

    Attributes:
        encoder: The encoder, as a :class:`fewshot.encoders.FeatureMaps`.
        false_alarms: The share of good pictures that may fail. Changing it moves the threshold.
    """

    _patches: Tensor
    _owners: Tensor
    _scores: Tensor
    _discounts: Tensor

    def __init__(self, encoder: nn.Module, *, false_alarms: float = DEFAULT_FALSE_ALARMS) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise TypeError(
                f"encoder must be an nn.Module, got {encoder!r}; "
                "for a model id or a folder, use fewshot.anomalies.fit"
            )
        check_false_alarms(false_alarms)
        self.encoder = FeatureMaps(encoder)
        self.false_alarms = float(false_alarms)
        self._install(Bank.empty(), [], None)

    # Learning.

    def add(self, good: object, *, progress: bool = False) -> Self:
        """Learn more good pictures, and set the threshold again. If that fails, nothing changes.

        A picture that the detector already has counts only once.
        """
        items = open_good_pictures(good, self._kind)
        bank = self._bank.to(self._device())
        pictures = list(self._pictures)
        input_shape = self._input_shape
        waiting: list[Tensor] = []
        with in_mode(self, training=False):
            for images in self._read_new_pictures(items, pictures, progress):
                input_shape = input_shape or list(images.shape[1:])
                _check_shape(images, input_shape)
                grid, widths = self._embed(images)
                check_finite(grid)
                waiting.append(grid.flatten(1, 2))
                if len(pictures) >= 2 and _is_enough_to_join(waiting):
                    bank = bank.with_pictures(torch.cat(waiting), widths)
                    waiting.clear()
            if len(pictures) < 2:
                raise ValueError(
                    "setting the threshold needs at least 2 different good pictures, got "
                    f"{len(pictures)}; pass more, and about 20 if you can"
                )
            if waiting:
                bank = bank.with_pictures(torch.cat(waiting), widths)
        self._install(bank, pictures, input_shape)
        self._warn_of_few_pictures()
        return self

    def _read_new_pictures(
        self, items: Items, pictures: list[_GoodPicture], progress: bool
    ) -> Iterator[Tensor]:
        """Yield batches of the pictures that are not in ``pictures``, and append them there."""
        known = {picture.digest for picture in pictures}
        n_old = len(pictures)
        n_read = 0
        loader = self._make_loader(items, progress)
        for batch in loader.batches(self._device()):
            images = _images_in(batch)
            names = loader.names_in(batch, len(images))
            n_read += len(images)
            new_rows = []
            for row, (image, name) in enumerate(zip(images, names, strict=True)):
                digest = _hash(image)
                if digest not in known:
                    known.add(digest)
                    new_rows.append(row)
                    path = None if name is None else os.path.abspath(name)
                    pictures.append(_GoodPicture(path, digest))
            if new_rows:
                yield images[new_rows]
        n_repeats = n_read - (len(pictures) - n_old)
        if n_repeats > 0:
            warnings.warn(
                f"pictures that repeat a good picture count only once; there are {n_repeats}",
                stacklevel=3,
            )

    def _warn_of_few_pictures(self) -> None:
        n_pictures = len(self._pictures)
        n_needed = math.ceil(round(1 / self.false_alarms - 1, 6))
        if n_pictures < n_needed:
            warnings.warn(
                f"{n_pictures} good pictures can only place a threshold that gives about "
                f"{100 * lowest_false_alarms(n_pictures):.2g}% of false alarms; {n_needed} are "
                f"needed for {100 * self.false_alarms:g}%",
                stacklevel=3,
            )

    @property
    def threshold(self) -> float:
        """The score above which a picture fails.

        Each good picture is scored by the patches of the others. The threshold is the value that
        the share ``false_alarms`` of these scores exceed, or the highest score if they are too few.
        """
        check_false_alarms(self.false_alarms)
        scores = self._fitted_bank().scores.tolist()
        # The "weibull" method puts the k-th smallest of n scores at the share k / (n + 1).
        return float(np.quantile(scores, 1 - self.false_alarms, method="weibull"))

    def suspects(self) -> list[tuple[str | int, float]]:
        """List the good pictures that look defective, the worst first, each with its score.

        A picture is named by its path, or else by its position among the good pictures. It is a
        suspect if it scores far higher than most good pictures do. A defect among the good pictures
        raises the threshold, and lets similar defects pass.
        """
        scores = np.array(self._fitted_bank().scores.tolist())
        if len(scores) < _MIN_PICTURES_FOR_SUSPECTS:
            return []
        # Medians are used, because the suspects themselves would inflate a mean and its spread.
        median = np.median(scores)
        deviation = _MEDIAN_DEVIATIONS_PER_STANDARD * np.median(np.abs(scores - median))
        limit = median + _SUSPECT_DEVIATIONS * deviation
        return [
            (self._pictures[position].path or position, float(scores[position]))
            for position in np.argsort(-scores, kind="stable").tolist()
            if scores[position] > limit
        ]

    # Predicting.

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``(B,)`` scores and ``(B, H, W)`` heat maps of ``(B, C, H, W)`` images."""
        grid, _ = self._embed(images)
        return self._measure(grid, images)

    def predict(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B,)`` booleans, which are true for the pictures with a defect."""
        return self.anomaly_scores(inputs, progress=progress) > self.threshold

    def anomaly_scores(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B,)`` scores from 0 to 2. A higher score means a more unusual picture."""
        loader = self._make_loader(inputs, progress)
        scores = loader.gather(scores for _, scores, _ in self._measure_batches(loader))
        return self._scores[:0] if scores is None else scores

    def heatmaps(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return ``(B, H, W)`` maps of how unusual each place is, in the unit of the scores.

        A map has the size of the encoder's input, and covers the whole upright picture. Stretch it
        to the picture's shape, as :func:`draw_heatmap` does.
        """
        loader = self._make_loader(inputs, progress)
        maps = loader.gather(maps for _, _, maps in self._measure_batches(loader))
        return self._measure_nothing()[1] if maps is None else maps

    def answers(self, inputs: object, *, progress: bool = False) -> Iterator[Inspection]:
        """Yield an :class:`Inspection` for each picture, with both its score and its heat map.

        A broken file gets an answer with an ``error``, and does not stop the others. A list of
        paths may also hold folders and tables.
        """
        if self._kind is not None and are_paths(inputs):
            inputs = [row.item for row in rows_in(cast(Sequence[PathLike], inputs), IMAGES)]
        loader = self._make_loader(inputs, "inspecting" if progress else False)
        return self._answer_all(loader, self.threshold)

    def _answer_all(self, loader: Loader, threshold: float) -> Iterator[Inspection]:
        for batch, scores, maps in self._measure_batches(loader, skip_unreadable=True):
            paths = loader.names_in(batch, len(scores))
            results = zip(paths, scores.tolist(), maps.float().numpy(force=True), strict=True)
            for result in batch.insert_errors(results):
                if isinstance(result, UnreadableFile):
                    yield Inspection(result.path, error=result)
                else:
                    path, score, heatmap = result
                    yield Inspection(path, score > threshold, score, heatmap)

    def report(self, inputs: object, labels: object = None, *, progress: bool = False) -> Report:
        """Test the detector on labelled pictures of good parts and of defects.

        The label of the good pictures must be ``good``, ``ok``, ``pass`` or ``normal``. Every other
        label names a kind of defect.

        ``inputs`` may be a folder with a subfolder for each label, or a table. Otherwise, pass one
        of the ``labels`` for each picture.
        """
        items = open_items(inputs, self._kind, labelled=True, labels=labels)
        if items.labels is None:
            raise TypeError("labels is missing; pass one label for each picture of the DataLoader")
        good_label = find_good_label(items.labels)
        known = {picture.digest for picture in self._pictures}
        scores = []
        n_known = 0
        for batch, batch_scores, _ in self._measure_batches(self._make_loader(items, progress)):
            scores += batch_scores.tolist()
            n_known += len([image for image in _images_in(batch) if _hash(image) in known])
        items.check_label_count(len(scores))
        if n_known > 0:
            warnings.warn(
                f"{n_known} of the {len(scores)} pictures are among those that the detector "
                "learned from, so the results look too good; test on other pictures",
                stacklevel=2,
            )
        return make_report(scores, items.labels, good_label, items.names, self.threshold)

    def _measure_batches(
        self, loader: Loader, skip_unreadable: bool = False
    ) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        """Yield each batch with its scores and heat maps."""
        self._fitted_bank()
        loader.warn_if_unordered()
        for batch in loader.batches(self._device(), skip_unreadable=skip_unreadable):
            if batch.inputs is None:  # No file of this batch was readable.
                yield batch, *self._measure_nothing()
                continue
            images = _images_in(batch)
            _check_shape(images, self._input_shape)
            # The caller's code runs between the batches, so the modes are restored each time.
            with in_mode(self, training=False):
                scores, maps = self(images)
            check_finite(scores)
            yield batch, scores, maps

    def _measure_nothing(self) -> tuple[Tensor, Tensor]:
        """Return the scores and heat maps of no pictures."""
        assert self._input_shape is not None
        return self._scores[:0], self._scores.new_empty(0, *self._input_shape[1:])

    def _embed(self, images: Tensor) -> tuple[Tensor, list[int]]:
        """Return the ``(B, h, w, D)`` patches of a batch, and the widths of the depths in them."""
        grids = embed_grids(self.encoder, images)[-_N_DEPTHS:]
        return join_depths(grids), [grid.shape[1] for grid in grids]

    def _measure(self, grid: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores and the heat maps for the patches of these images."""
        bank = self._fitted_bank()
        distances = bank.to(grid.device).measure_distances(grid)
        scores, discounts = score_pictures(distances.flatten(1))
        discounted = (distances - discounts[:, None, None]).relu()
        maps = functional.interpolate(discounted[:, None], images.shape[2:], mode="bilinear")
        return scores, maps[:, 0]

    def _make_loader(self, inputs: object, progress: bool | str) -> Loader:
        return Loader(inputs, self.encoder, IMAGES.batch_size, progress=progress)

    @property
    def _kind(self) -> Kind | None:
        return kind_of(preprocess_of(self.encoder))

    def _device(self) -> torch.device:
        return device_of(self.encoder) or self._patches.device

    # What the detector has learned. The bank's tensors are buffers, so that .to() moves them.

    @property
    def _bank(self) -> Bank:
        return Bank(self._patches, self._owners, self._scores, self._discounts, self._widths)

    def _fitted_bank(self) -> Bank:
        if not self._pictures:
            raise ValueError("the detector has no good pictures yet; call add(good) first")
        return self._bank

    def _install(
        self, bank: Bank, pictures: list[_GoodPicture], input_shape: list[int] | None
    ) -> None:
        for name, tensor in bank.tensors().items():
            self.register_buffer(f"_{name}", tensor)
        self._widths = list(bank.widths)
        self._pictures = pictures
        self._input_shape = input_shape

    def save(self, path: PathLike) -> None:
        """Write one file with the good patches, the encoder's weights and its preprocessing."""
        bank = self._fitted_bank()
        check_false_alarms(self.false_alarms)
        content = {
            "encoder": pack(self.encoder),
            "settings": {
                "false_alarms": float(self.false_alarms),
                "widths": self._widths,
                "input_shape": self._input_shape,
                "pictures": [list(picture) for picture in self._pictures],
            },
            "tensors": bank.tensors(),
        }
        _storage.save(path, DETECTOR_KIND, content)

    @classmethod
    def load(cls, path: PathLike, encoder: nn.Module | None = None) -> Self:
        """Read a file from :meth:`save`. This needs no network, and runs no code from the file.

        The detector is in eval mode. A built-in encoder is rebuilt on the CPU. For any other
        encoder, pass an instance as ``encoder``, and the stored weights are loaded into it.
        """
        content = _storage.load(path, DETECTOR_KIND)
        settings = content["settings"]
        encoder = unpack(content["encoder"], path, encoder)
        detector = cls(encoder, false_alarms=settings["false_alarms"])
        bank = Bank(**content["tensors"], widths=settings["widths"]).to(detector._device())
        pictures = [_GoodPicture(*picture) for picture in settings["pictures"]]
        detector._install(bank, pictures, settings["input_shape"])
        return detector.eval()


def _images_in(batch: Batch) -> Tensor:
    images: Tensor = input_column(batch.inputs)
    check_images(images, None)
    return images


def _hash(image: Tensor) -> str:
    return hashlib.sha256(image.cpu().float().numpy(force=True).tobytes()).hexdigest()[:32]


def _is_enough_to_join(waiting: Sequence[Tensor]) -> bool:
    n_patches = sum(batch.shape[0] * batch.shape[1] for batch in waiting)
    n_values = n_patches * waiting[0].shape[2]
    return n_patches >= _MAX_WAITING_PATCHES or n_values >= _MAX_WAITING_VALUES


def _check_shape(images: Tensor, input_shape: list[int] | None) -> None:
    if list(images.shape[1:]) != input_shape:
        raise ValueError(
            f"the pictures have shape {list(images.shape[1:])}, but the good pictures had "
            f"{input_shape}, so their scores cannot be compared; resize them to that shape"
        )


# What follows is for fewshot's other packages, and is not part of the public class.


def list_good_files(detector: AnomalyDetector) -> list[str | None]:
    """Return the file of each good picture, or ``None`` for a picture that had no file."""
    return [picture.path for picture in detector._pictures]


def score_good_files(
    detector: AnomalyDetector, other_patches: Mapping[str, Tensor]
) -> tuple[list[float], list[float]]:
    """Score the files of some good pictures as new ones, in two ways.

    The first scores use the detector's own encoder. The second use ``other_patches``, which holds
    for each file the ``(P, D)`` patches that another version of the encoder gave.
    """
    bank = detector._fitted_bank().to(detector._device())
    owner_of = {path: owner for owner, path in enumerate(list_good_files(detector))}
    own_scores = []
    other_scores = []
    for path, other in other_patches.items():
        (batch,) = detector._make_loader([path], progress=False).batches(detector._device())
        with in_mode(detector, training=False):
            grid, _ = detector._embed(_images_in(batch))
        own = grid.flatten(0, 2)
        own_scores.append(float(bank.score_left_out(own, owner_of[path])))
        other_scores.append(float(bank.score_left_out(other.to(own), owner_of[path])))
    return own_scores, other_scores


class DetectorFunction(nn.Module):
    """A detector as one function of tensors, which can be exported.

    Attributes:
        item_shape: The shape of one input.
    """

    def __init__(self, detector: AnomalyDetector) -> None:
        super().__init__()
        self.detector = detector
        self.item_shape = detector._input_shape

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, the heat maps and the ``(B, P, D)`` patches."""
        grid, _ = self.detector._embed(inputs)
        scores, maps = self.detector._measure(grid, inputs)
        return scores, maps, grid.flatten(1, 2)
