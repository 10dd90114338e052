"""Finding near copies among the examples, such as a burst of photos.

An example that is left out looks familiar as long as its near copies stay. So whatever estimates
how a model treats new inputs must leave them out together.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshot._core import at_least_float32, in_float64

_MAX_EXAMPLES = 2000  # Among more examples than this, no near copies are looked for.

# These are shares of the median squared distance between two examples of a class.
_MAX_GAP = 0.45
_MAX_DIAMETER = 0.8
# In few dimensions, distances vary widely, and examples are close by chance. So in logarithms,
# a near copy must lie this many times as far below the median as the upper quartile is above it.
_SPREADS = 5


def draw_lots(rows: Tensor) -> Tensor:
    """Give each ``(S, D)`` row a number from 0 to 1, which looks random but depends on it alone."""
    rows = at_least_float32(rows)
    direction = torch.arange(1, rows.shape[1] + 1, device=rows.device).to(rows.dtype).sin()
    return ((rows @ direction).abs().log() * 100).nan_to_num(neginf=0) % 1


def group_near_copies(rows: Tensor, columns: Tensor) -> Tensor:
    """Give each of the ``(S, D)`` rows the position of the first row of its group.

    Only rows of one column can share a group, and never all of them.

    Example:
        >>> rows = torch.eye(4)[[0, 1, 0, 2, 3]]
        >>> group_near_copies(rows, torch.zeros(5))
        tensor([0, 1, 0, 3, 4])
    """
    groups = np.arange(len(rows))
    classes = _compare_within_classes(rows, columns) if len(rows) <= _MAX_EXAMPLES else []
    if classes:
        pairs = [ratios[np.triu_indices(len(ratios), 1)] for _, ratios in classes]
        gap = min(_MAX_GAP, float(np.quantile(np.concatenate(pairs), 0.75)) ** -_SPREADS)
        for members, ratios in classes:
            groups[members] = members[_link(ratios, gap)]
    return torch.from_numpy(groups).to(rows.device)


def _compare_within_classes(
    rows: Tensor, columns: Tensor
) -> list[tuple[NDArray[np.intp], NDArray[np.float64]]]:
    """Return the members of each class, and their squared distances as shares of the median."""
    points = in_float64(rows.detach().cpu())
    column_of_row = columns.numpy(force=True)
    classes = []
    for column in np.unique(column_of_row):
        members = np.flatnonzero(column_of_row == column)
        if len(members) < 3:
            continue
        centred = points[members] - points[members].mean(0)
        distances = torch.cdist(centred, centred).square().numpy()
        median = np.median(distances[np.triu_indices(len(members), 1)])
        if median > 0:
            classes.append((members, distances / median))
    return classes


def _link(ratios: NDArray[np.float64], gap: float) -> NDArray[np.intp]:
    """Join the rows that chains of small gaps connect, unless such a group would be wide."""
    is_near = ratios < gap
    firsts = np.arange(len(ratios))
    is_open = is_near.sum(1) > 1
    while is_open.any():
        group = np.flatnonzero(is_open)[:1]
        while len(reached := np.union1d(group, np.flatnonzero(is_near[group].any(0)))) > len(group):
            group = reached
        is_open[group] = False
        if ratios[np.ix_(group, group)].max() < _MAX_DIAMETER:
            firsts[group] = group[0]
    return firsts
