"""The nearest-prototype classifier."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from typing_extensions import Self

from fewshot import _files
from fewshot._batches import as_items, batches, device_of, encode, in_mode, move
from fewshot._checks import check_scale
from fewshot._geometry import full_precision, squared_distances, unit, widen
from fewshot._labels import encode_labels
from fewshot._preprocess import preprocess_of
from fewshot.classifiers._calibration import Calibration, calibration_from
from fewshot.classifiers._memory import Memory, remember
from fewshot.datasets import ImageFolder
from fewshot.datasets._labels_of import names_of
from fewshot.encoders._stored import pack, unpack

_BUFFERS = ("prototypes", "counts", "_examples", "_example_columns")
_DISTANCES_PER_BATCH = 1 << 22


class PrototypicalClassifier(nn.Module):
    """Gives an input the label of the nearest class mean in an encoder's embedding space.

    Inputs are a tensor with a batch axis, a data set or a list. If the encoder has a
    ``preprocess``, they may also be a list of image files. All methods but :meth:`forward` work
    in batches, in eval mode and without gradients, and put every submodule's mode back.

    Args:
        encoder: Any module that maps a batch to ``(B, D)``. With none, the inputs are embeddings.
        scale: Logits are ``-scale`` times the squared distance.
        normalize: Put embeddings on the unit sphere first.

    Attributes:
        classes: The sorted labels, which is the order of all columns.
        prototypes: ``(N, D)`` class means.
        counts: ``(N,)`` examples per class.
        calibration: What :meth:`calibrate` found, or ``None``.

    Example:
        >>> examples = torch.tensor([[0.0, 0.0], [0.0, 2.0], [5.0, 5.0]])
        >>> classifier = PrototypicalClassifier().fit(examples, ["cat", "cat", "fox"])
        >>> classifier.predict(torch.tensor([[4.0, 4.0], [0.0, 1.0]]))
        ['fox', 'cat']
    """

    prototypes: Tensor
    counts: Tensor
    _examples: Tensor
    _example_columns: Tensor

    def __init__(
        self,
        encoder: nn.Module | None = None,
        *,
        scale: float | Tensor = 1.0,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(
                f"encoder must be an nn.Module or None, got {encoder!r}; "
                "for a model id or a folder, use fewshot.encoders.load_encoder"
            )
        check_scale(scale)
        self.encoder, self.scale, self.normalize = encoder, scale, bool(normalize)
        self.classes: list[Any] = []
        self.calibration: Calibration | None = None
        self._input_shape: list[int] | None = None
        for name in _BUFFERS:
            self.register_buffer(name, torch.empty(0))

    def fit(
        self, inputs: Any, labels: Any = None, *, batch_size: int = 64, progress: bool = False
    ) -> Self:
        """Replace all classes, and drop any calibration. If it fails, nothing changes.

        Args:
            inputs: The examples. Without ``labels``: a data set, or a folder or CSV as
                :class:`fewshot.datasets.ImageFolder` reads it. A data set's class numbers
                become its ``classes``, if it is an ``ImageFolder``.
            labels: ``(B,)`` integers or strings.
            batch_size: Examples per call of the encoder.
            progress: Show a progress bar on stderr.
        """
        self._learn(None, inputs, labels, batch_size, progress)
        return self

    def partial_fit(
        self, inputs: Any, labels: Any = None, *, batch_size: int = 64, progress: bool = False
    ) -> Self:
        """Add examples or classes, as if :meth:`fit` had seen them too. A calibration is kept."""
        self._learn(self._memory() if self.classes else None, inputs, labels, batch_size, progress)
        return self

    def forget(self, label: Any) -> Self:
        """Drop a class."""
        self._adopt(self._memory().without(int(self._columns([label]))))
        return self

    def forward(self, inputs: Any) -> Tensor:
        """Return the ``(B, N)`` logits of one batch, differentiably and in the current mode."""
        self._check_fitted()
        return self._logits(self._measurer()(self._embed(inputs, self._input_shape)))

    @overload
    def predict(
        self, inputs: Any, *, reject: Literal[True], batch_size: int = ..., progress: bool = ...
    ) -> list[Any]: ...
    @overload
    def predict(
        self, inputs: Any, *, reject: bool = ..., batch_size: int = ..., progress: bool = ...
    ) -> Any: ...
    def predict(
        self, inputs: Any, *, reject: bool = False, batch_size: int = 64, progress: bool = False
    ) -> Any:
        """Return ``(B,)`` labels: an int64 tensor for integers, a list for strings.

        With ``reject=True``, which needs :meth:`calibrate`, the result is always a list, and
        holds ``None`` for an input that is too far from every prototype.
        """
        if not reject and self.classes and isinstance(self.classes[0], int):
            columns = self._collect(inputs, lambda d: d.argmin(1), batch_size, progress)
            return torch.tensor(self.classes, device=columns.device)[columns]
        return [label for label, _ in self._answers(inputs, reject, batch_size, progress)]

    def predict_proba(self, inputs: Any, *, batch_size: int = 64, progress: bool = False) -> Tensor:
        """Return ``(B, N)`` probabilities. They assume that each input is of a known class."""
        return self._collect(inputs, lambda d: self._logits(d).softmax(1), batch_size, progress)

    def distances(self, inputs: Any, *, batch_size: int = 64, progress: bool = False) -> Tensor:
        """Return ``(B, N)`` squared distances to the prototypes."""
        return self._collect(inputs, lambda d: d, batch_size, progress)

    def leave_one_out(self) -> dict[Any, float | None]:
        """Return each class's accuracy when an example is left out of its prototype.

        It uses the first 32 examples of each class, and is ``None`` for a class with only one.
        """
        self._check_fitted()
        right = torch.zeros(len(self.classes), device=self.counts.device)
        tried = torch.zeros_like(right)
        for distances, answers in self._left_out(as_new=False):
            right.index_add_(0, answers, (distances.argmin(1) == answers).float())
            tried += answers.bincount(minlength=len(tried))
        shares = zip(self.classes, right.tolist(), tried.tolist(), strict=True)
        return {label: r / n if n else None for label, r, n in shares}

    def calibrate(
        self,
        inputs: Any = None,
        labels: Any = None,
        *,
        keep: float = 0.95,
        batch_size: int = 64,
        progress: bool = False,
    ) -> Self:
        """Fit the scale of the probabilities, and the threshold that ``reject=True`` uses.

        Args:
            inputs: Held-out examples of known classes, in any form that :meth:`fit` takes. By
                default it leaves out the fitted examples, one at a time.
            labels: Their labels.
            keep: The share of known items that should not be rejected.
            batch_size: Examples per call of the encoder.
            progress: Show a progress bar on stderr.
        """
        self._check_fitted()
        if not 0 < keep < 1:
            raise ValueError(f"keep must be a share between 0 and 1, such as 0.95, got {keep}")
        if inputs is not None:
            inputs, labels = self._labelled(inputs, labels)
            answers = self._columns(labels)
            distances = self.distances(inputs, batch_size=batch_size, progress=progress)
        elif self.counts.max() > 1:
            distances, answers = map(torch.cat, zip(*self._left_out(as_new=True), strict=True))
        else:
            raise ValueError(
                "calibration needs more than one example per class; "
                "add examples, or pass held-out ones"
            )
        self.calibration = calibration_from(distances, answers.to(distances.device), float(keep))
        return self

    def save(self, path: _files.PathLike) -> None:
        """Write one file with the classes, the encoder's weights and its preprocessing."""
        self._check_fitted()
        content = {
            "encoder": None if self.encoder is None else pack(self.encoder),
            "settings": self._settings(),
            "tensors": {name.lstrip("_"): getattr(self, name) for name in _BUFFERS},
        }
        _files.save(path, "classifier", content)

    @classmethod
    def load(cls, path: _files.PathLike, encoder: nn.Module | None = None) -> Self:
        """Read what :meth:`save` wrote, in eval mode, with no network and without running code.

        Args:
            path: The file.
            encoder: An instance to load the weights into. Built-in encoders need none, and are
                rebuilt on the CPU.
        """
        content = _files.load(path, "classifier")
        if content["encoder"] is not None:
            encoder = unpack(content["encoder"], path, encoder)
        classifier = cls(encoder)
        classifier._set_settings(content["settings"])
        tensors = [content["tensors"][name.lstrip("_")] for name in _BUFFERS]
        classifier._adopt(Memory(classifier.classes, *tensors))
        return classifier.eval()

    def get_extra_state(self) -> Tensor:
        """Return labels and settings as JSON bytes, so that ``state_dict`` holds only tensors."""
        return torch.frombuffer(bytearray(json.dumps(self._settings()).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """Take labels and settings from a ``state_dict``."""
        self._set_settings(json.loads(state.numpy(force=True).tobytes()))

    def _settings(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "scale": self.scale.item() if isinstance(self.scale, Tensor) else float(self.scale),
            "normalize": self.normalize,
            "calibration": None if self.calibration is None else asdict(self.calibration),
            "input_shape": self._input_shape,
        }

    def _set_settings(self, settings: dict[str, Any]) -> None:
        self.classes, self.normalize = settings["classes"], settings["normalize"]
        self.calibration = settings["calibration"] and Calibration(**settings["calibration"])
        self._input_shape = settings["input_shape"]
        if not isinstance(self.scale, nn.Parameter):
            self.scale = settings["scale"]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        if not isinstance(self.scale, nn.Parameter):  # its value is in the extra state too
            state.pop(f"{prefix}scale", None)
        for name in _BUFFERS:  # their sizes depend on what was fitted
            if prefix + name in state:
                setattr(self, name, torch.empty_like(state[prefix + name], device=self._device()))
        super()._load_from_state_dict(*args, **kwargs)

    def _device(self) -> torch.device:
        return (None if self.encoder is None else device_of(self.encoder)) or self.prototypes.device

    def _check_fitted(self) -> None:
        if not self.classes:
            raise ValueError("the classifier is not fitted yet; call fit(inputs, labels) first")

    def _memory(self) -> Memory:
        return Memory(self.classes, *(getattr(self, name) for name in _BUFFERS))

    def _adopt(self, memory: Memory, device: torch.device | None = None) -> None:
        tensors = [
            getattr(memory, name.lstrip("_")).to(device or self._device()) for name in _BUFFERS
        ]
        self.classes = memory.classes
        for name, tensor in zip(_BUFFERS, tensors, strict=True):
            setattr(self, name, tensor)

    def _columns(self, labels: Any) -> Tensor:
        given, codes = encode_labels(labels)
        column = {label: i for i, label in enumerate(self.classes)}
        if unknown := [label for label in given if label not in column]:
            raise ValueError(
                f"there is no class {unknown[0]!r}; the classes are {str(self.classes)[:200]}"
            )
        return torch.tensor([column[label] for label in given])[codes]

    def _labelled(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        if isinstance(inputs, str | os.PathLike):
            if (preprocess := preprocess_of(self.encoder)) is None:
                raise TypeError(
                    "reading a folder needs an encoder with preprocessing; "
                    "set encoder.preprocess = datasets.Preprocess(size=...)"
                )
            inputs = ImageFolder(inputs, preprocess)
        inputs = as_items(inputs)
        if labels is None:
            if isinstance(inputs, Tensor):
                raise TypeError("labels is missing: pass one label per row of inputs")
            labels = names_of(inputs)
        if (n_labels := len(encode_labels(labels)[1])) != len(inputs):
            raise ValueError(
                f"there are {len(inputs)} inputs but {n_labels} labels; "
                "pass one label per input, with a batch axis first even for one input"
            )
        return inputs, labels

    def _learn(
        self, old: Memory | None, inputs: Any, labels: Any, batch_size: int, progress: bool
    ) -> None:
        inputs, labels = self._labelled(inputs, labels)
        device, shape = self._device(), self._input_shape if old else None
        if self.encoder is None and isinstance(inputs, Tensor) and not inputs.is_cpu:
            device = inputs.device

        def embedded() -> Iterator[Tensor]:
            nonlocal shape
            for batch in batches(inputs, batch_size, self.encoder, progress):
                rows = _finite(self._embed(move(batch, device), shape))
                if old:
                    self._check_width(rows)
                if shape is None and isinstance(batch, Tensor):
                    shape = list(batch.shape[1:])
                yield rows

        with in_mode(self, training=False):
            self._adopt(remember(old, labels, embedded()), device)
        self._input_shape, self.calibration = shape, self.calibration if old else None

    def _embed(self, inputs: Any, item_shape: list[int] | None) -> Tensor:
        _check_batch_axis(inputs, item_shape)
        rows = widen(encode(self.encoder, inputs))
        return unit(rows) if self.normalize else rows

    def _check_width(self, rows: Tensor) -> None:
        if rows.shape[1] != self.prototypes.shape[1]:
            raise ValueError(
                f"the embeddings have D = {rows.shape[1]}, but the prototypes D = "
                f"{self.prototypes.shape[1]}; pass inputs of the size that fit saw"
            )

    def _measurer(self) -> Callable[[Tensor], Tensor]:
        """Return the function from embeddings to squared distances."""
        origin = widen(self.prototypes).mean(0)
        centres = self.prototypes - origin

        def measure(rows: Tensor) -> Tensor:
            self._check_width(rows)
            with full_precision(rows.device):
                rows = rows - origin
                return squared_distances(rows, centres.to(rows.dtype))

        return measure

    def _logits(self, distances: Tensor) -> Tensor:
        return -(self.calibration.scale if self.calibration else self.scale) * distances

    def _collect(
        self, inputs: Any, reduce: Callable[[Tensor], Tensor], batch_size: int, progress: bool
    ) -> Tensor:
        """Apply ``reduce`` to each batch's distances, so that only its results are ever whole."""
        self._check_fitted()
        inputs, done = as_items(inputs), 0
        _check_batch_axis(inputs, self._input_shape)
        with in_mode(self, training=False):
            measure, device = self._measurer(), self._device()
            result = reduce(measure(self.prototypes[:0]))
            for batch in batches(inputs, batch_size, self.encoder, progress):
                part = reduce(measure(_finite(self._embed(move(batch, device), self._input_shape))))
                if done == 0:
                    result = part.new_empty(len(inputs), *part.shape[1:])
                result[done : done + len(part)] = part
                done += len(part)
        return result

    def _answers(
        self, inputs: Any, reject: bool, batch_size: int = 64, progress: bool = False
    ) -> list[tuple[Any, float]]:
        """Return each input's label, or ``None`` if rejected, and its highest probability."""
        if reject and self.calibration is None:
            raise ValueError(
                "rejecting needs a calibrated classifier, and so more than one example per "
                "class; call calibrate(), or run fewshot fit with more examples"
            )
        threshold = self.calibration.threshold if self.calibration and reject else torch.inf

        def reduce(distances: Tensor) -> Tensor:
            nearest, column = distances.min(1)
            probability = self._logits(distances).softmax(1).amax(1)
            return torch.stack([column.masked_fill(nearest > threshold, -1), probability], 1)

        rows = self._collect(inputs, reduce, batch_size, progress).tolist()
        return [(None if column < 0 else self.classes[int(column)], p) for column, p in rows]

    def _left_out(self, as_new: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the distances and columns of the kept examples, each left out of its prototype.

        Leaving one of n out stretches its squared distance by (n / (n - 1))^2. A new item meets
        a mean of n, not n - 1, which on average shrinks that to (n + 1) / (n - 1).
        """
        usable = self.counts[self._example_columns] > 1
        size, measure = max(1, _DISTANCES_PER_BATCH // len(self.classes)), self._measurer()
        parts = (t[usable].split(size) for t in (widen(self._examples), self._example_columns))
        for rows, answers in zip(*parts, strict=True):
            distances, n = measure(rows), self.counts[answers, None]
            stretch = (n + 1) / (n - 1) if as_new else (n / (n - 1)) ** 2
            own = distances.gather(1, answers[:, None]) * stretch
            yield distances.scatter(1, answers[:, None], own), answers


def _check_batch_axis(inputs: Any, item_shape: list[int] | None) -> None:
    if (
        isinstance(inputs, Tensor)
        and inputs.ndim == len(item_shape or ())
        and list(inputs.shape) == item_shape
    ):
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}, that of one item; "
            "add a batch axis with [None]"
        )


def _finite(rows: Tensor) -> Tensor:
    if not rows.isfinite().all():
        raise ValueError(
            "an embedding has NaN or infinite values; check the inputs and the encoder"
        )
    return rows
