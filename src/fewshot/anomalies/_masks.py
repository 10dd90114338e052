"""The pixel AUROC, from the masks that a data set in MVTec's layout has."""

from pathlib import Path

import numpy as np
from PIL import Image

from fewshot._media import read_image
from fewshot._rules import Inspection
from fewshot._validation import warn

_N_LEVELS = 1 << 16
_LOWEST, _HIGHEST = 1e-7, 10.0  # The levels are spread evenly over the logarithms in this range.


class PixelCounter:
    """Counts the good and the defective pixels at each level of the heat maps."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _N_LEVELS), np.int64)
        self._without_mask: list[Path] = []

    def count(self, answer: Inspection, is_good: bool) -> None:
        """Add a picture, if it lies in ``PRODUCT/SPLIT/KIND`` and the product has masks."""
        picture = Path(answer.path or "").absolute()
        masks = picture.parent.parent.parent / "ground_truth"
        if answer.path is None or answer.heatmap is None or not masks.is_dir():
            return
        mask_file = masks / picture.parent.name / f"{picture.stem}_mask.png"
        if not is_good and not mask_file.is_file():
            self._without_mask.append(mask_file)
            return
        source = read_image(picture if is_good else mask_file)
        heatmap = Image.fromarray(answer.heatmap).resize(source.size, Image.Resampling.BILINEAR)
        values = np.asarray(heatmap).clip(_LOWEST, _HIGHEST)
        shares = np.log(values / _LOWEST) / np.log(_HIGHEST / _LOWEST)
        levels = (shares * (_N_LEVELS - 1)).astype(np.intp)
        is_defect = np.zeros(levels.shape, bool)
        if not is_good:
            grey = np.asarray(source.convert("L"))
            is_defect = grey > grey.max() // 2
        self._counts[0] += np.bincount(levels[~is_defect], minlength=_N_LEVELS)
        self._counts[1] += np.bincount(levels[is_defect], minlength=_N_LEVELS)

    def measure_auroc(self) -> float | None:
        """Return the chance that a defective pixel is higher than a good one. A tie counts half."""
        good, defective = self._counts.astype(np.float64)
        if not defective.any() or not good.any():
            return None
        if self._without_mask:
            warn(f"the mask {self._without_mask[0]} is missing, so there is no pixel AUROC")
            return None
        n_lower = good.cumsum() - good / 2
        return float(defective @ n_lower / (good.sum() * defective.sum()))
