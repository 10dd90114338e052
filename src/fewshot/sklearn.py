"""The classifier as a scikit-learn estimator. It needs the ``sklearn`` extra."""

import copy
import os
import warnings
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from typing_extensions import Self

from fewshot._core import Device, has_float64, resolve_device
from fewshot._data import Items, drop_ids
from fewshot._media import is_frame
from fewshot._validation import PathLike, require
from fewshot.encoders import load_encoder
from fewshot.fitting import fit, with_contract

require("sklearn", "sklearn")  # before the imports below, so that the error names the extra

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["FewShotClassifier"]

_Data = Any  # a list, array, tensor, column or table; scikit-learn has no type for these


@runtime_checkable
class _Array(Protocol):
    """Anything that NumPy can read as an array."""

    def __array__(self) -> NDArray[Any]: ...


class FewShotClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Classifies from a few examples, with calibrated probabilities.

    The estimator makes the same model as :func:`fewshot.fit`.

    Args:
        encoder: A module, or a name that :func:`fewshot.encoders.load_encoder` takes. ``X`` is then
            a list, column or array of the encoder's inputs, such as image files or texts. Without
            an encoder, ``X`` is a ``(B, D)`` array of features.
        head: The name of a head, as for :func:`fewshot.fit`.
        normalize: Whether to scale the embeddings to length 1. By default the encoder's
            :class:`fewshot.encoders.Contract` decides.
        device: The device to compute on, to which a copy of the encoder is moved. By default the
            encoder runs on the device where it is. Features are float64, or float32 on a device
            that has no float64, such as ``"mps"``.

    Attributes:
        classes_: The sorted labels.
        classifier_: The fitted classifier, whose labels are the strings in ``classes_``, or else
            positions in it.

    Example:
        >>> FewShotClassifier().fit([[0, 0], [5, 5]], ["cat", "fox"]).predict([[4, 3]]).tolist()
        ['fox']
    """

    def __init__(
        self,
        encoder: nn.Module | PathLike | None = None,
        *,
        head: str = "kernel_ridge",
        normalize: bool | None = None,
        device: Device = None,
    ) -> None:
        self.encoder = encoder
        self.head = head
        self.normalize = normalize
        self.device = device

    def fit(self, X: _Data, y: _Data) -> Self:
        """Learn the classes, and calibrate the probabilities if some class has two examples."""
        # validate_data replaces these only if X is a table, or an array of features.
        for name in ("feature_names_in_", "n_features_in_", "_used_columns"):
            self.__dict__.pop(name, None)
        encoder = self._get_encoder()
        if encoder is None:
            inputs, labels = validate_data(self, X, y, dtype=_widest_float_on(self.device))
        else:
            inputs = self._prepare_for_encoder(X, encoder, reset=True)
            labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if self.normalize is not None and (self.normalize or encoder is not None):
            encoder = with_contract(encoder or nn.Identity(), normalize=bool(self.normalize))
        are_names = all(isinstance(label, str) for label in classes)
        targets = (labels if are_names else codes).tolist()
        if is_frame(X) and encoder is None:  # The columns of a data frame may be in mixed units.
            names = list(map(str, X.columns))
            used = drop_ids(X, names)
            self._used_columns = [names.index(name) for name in used]
            rows = torch.tensor(inputs[:, self._used_columns])
            inputs = Items(rows, None, labels=targets, feature_columns=used)
        with warnings.catch_warnings():
            # The estimator never rejects an input, so the threshold for that does not matter.
            warnings.filterwarnings("ignore", ".*can only place a threshold")
            classifier = fit(inputs, targets, encoder=encoder, head=self.head, device=self.device)
        if len(classifier.classes) < len(classes):
            raise ValueError(
                "every example of one class is also given with another label; correct those labels"
            )
        self.classifier_ = classifier
        self.classes_ = classes
        return self

    def predict(self, X: _Data) -> NDArray[Any]:
        """Return ``(B,)`` labels."""
        inputs = self._prepare_queries(X)
        columns = self.classifier_.distances(inputs).argmin(1)
        return self.classes_[columns.numpy(force=True)]

    def predict_proba(self, X: _Data) -> NDArray[np.floating[Any]]:
        """Return ``(B, N)`` probabilities, in the order of ``classes_``."""
        inputs = self._prepare_queries(X)
        return self.classifier_.predict_proba(inputs).numpy(force=True)

    def _get_encoder(self) -> nn.Module | None:
        if isinstance(self.encoder, str | os.PathLike):
            return load_encoder(self.encoder)
        if self.device is not None:
            # By scikit-learn's rules fit changes no parameter, so only a copy may be moved.
            return copy.deepcopy(self.encoder)
        return self.encoder

    def _prepare_queries(self, X: _Data) -> _Data:
        check_is_fitted(self, "classifier_")
        encoder = self.classifier_.encoder
        if self.encoder is None or encoder is None:
            dtype = _widest_float_on(self.classifier_.prototypes.device)
            rows = validate_data(self, X, reset=False, dtype=dtype)
            return rows[:, self._used_columns] if hasattr(self, "_used_columns") else rows
        return self._prepare_for_encoder(X, encoder, reset=False)

    def _prepare_for_encoder(self, X: _Data, encoder: nn.Module, reset: bool) -> _Data:
        """Convert ``X``. With ``reset``, remember a table's columns; without, check them."""
        if hasattr(X, "columns"):  # the data frames of pandas and polars share no type
            validate_data(self, X, reset=reset, skip_check_array=True)
        return _convert_for_encoder(X, encoder)


def _widest_float_on(device: Device) -> type[np.float32 | np.float64]:
    """Return float64, as scikit-learn computes, unless the device lacks it, as Apple's mps does."""
    return np.float64 if has_float64(resolve_device(device)) else np.float32


def _convert_for_encoder(X: _Data, encoder: nn.Module) -> _Data:
    """Undo what scikit-learn's tools do to inputs: they make floats float64, and lists tables."""
    if isinstance(X, torch.Tensor) or not isinstance(X, _Array):
        return X
    array = np.asarray(X)
    if array.dtype.kind == "f":
        return torch.tensor(array, dtype=_float_type_of(encoder))
    holds_strings = array.dtype.kind in "OUT"  # objects, or one of NumPy's two string types
    if holds_strings and array.shape[1:] == (1,):
        return array[:, 0]
    return array


def _float_type_of(encoder: nn.Module) -> torch.dtype:
    for parameter in encoder.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.get_default_dtype()
