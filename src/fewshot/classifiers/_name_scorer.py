"""The scorer of a classifier in which some classes, or all, have a name but no example.

The names decide between such a class and the classes that have examples. Among the latter, the
usual scorer decides. So a model gives the answers of its names until examples say otherwise.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot._core import at_least_float32, full_precision
from fewshot._fitted import Solution
from fewshot.classifiers._class_examples import ClassExamples
from fewshot.classifiers._kernel_scorer import KernelScorer
from fewshot.classifiers._scorers import ClassScorer, LeftOut

_NAMES = "name_weights"
_ALLOWANCES = "name_allowances"
_HANDICAP = 0.05  # With this, a class that has examples wins a tie.
_FADING = 0.5  # This was chosen on validation data.


def solve_names(examples: ClassExamples, columns: Tensor, names: Tensor) -> Solution:
    """Return the part of the solution that holds the ``(K, width)`` names of some columns."""
    rows = at_least_float32(examples.embeddings)
    names = F.pad(names.to(rows), (rows.shape[1] - names.shape[1], 0))
    # A class whose name is a code gets the mean of the other names.
    weights = names.mean(0).repeat(len(examples.classes), 1).index_copy(0, columns, names)
    own_gaps = _measure_gaps(rows, weights).gather(1, examples.columns[:, None])[:, 0]
    # A class may fall as far behind as its own examples do.
    sums = weights.new_zeros(len(weights)).index_add(0, examples.columns, own_gaps)
    return {_NAMES: weights, _ALLOWANCES: sums / examples.counts.clamp_min(1)}


def _measure_gaps(embeddings: Tensor, weights: Tensor) -> Tensor:
    """Return how far each name is behind the one that suits an embedding best."""
    with full_precision(embeddings.device):
        votes = embeddings.to(weights.dtype) @ weights.T
    return votes.amax(1, keepdim=True) - votes


class NameScorer(ClassScorer):
    """Adds the classes without examples to a :class:`KernelScorer`, and holds its solution too."""

    def __init__(self, examples: ClassExamples, solution: Solution) -> None:
        super().__init__(examples, {})
        self.solution = solution
        has_examples = examples.counts > 0
        self._taught = has_examples.nonzero()[:, 0]
        self._untaught = (~has_examples).nonzero()[:, 0]
        self._order = torch.cat([self._taught, self._untaught]).argsort()
        self._inner = KernelScorer(examples.taught_only(), solution) if examples.labels else None

    def distances(self, embeddings: Tensor) -> Tensor:
        """Return the distances to all classes."""
        if self._inner is None:
            return _measure_gaps(embeddings, self.solution[_NAMES])
        return self._add_untaught(self._inner.distances(embeddings), embeddings)

    def _add_untaught(self, to_taught: Tensor, embeddings: Tensor) -> Tensor:
        gaps = _measure_gaps(embeddings, self.solution[_NAMES])
        # An allowance counts fully only near the examples that have earned it.
        allowances = self.solution[_ALLOWANCES][self._taught] * (-_FADING * to_taught).exp()
        taught_gaps = (gaps[:, self._taught] - allowances).relu()
        to_untaught = to_taught.amin(1, keepdim=True) + gaps[:, self._untaught] + _HANDICAP
        to_taught = to_taught + taught_gaps.amin(1, keepdim=True)
        return torch.cat([to_taught, to_untaught], 1)[:, self._order]

    def distances_to_examples(self, embeddings: Tensor) -> Tensor:
        """Return the usual scorer's distances to the examples. There must be some."""
        assert self._inner is not None
        return self._inner.distances_to_examples(embeddings)

    def left_out(self) -> Iterator[LeftOut]:
        """Leave the examples out of the usual scorer."""
        if self._inner is not None:
            for distances, rows in self._inner.left_out():
                yield LeftOut(self._add_untaught(distances, self.examples.embeddings[rows]), rows)
