"""The vote of the classes' names for pictures, from a model such as SigLIP.

Such a model can classify by the names alone, very well for some names and not at all for others.
The examples show which is the case. The more of them the names get right, the more the vote counts.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from fewshot._core import at_least_float32
from fewshot._fitted import Solution
from fewshot.classifiers._label_names import VOTE_ALLOWANCES, VOTE_BIASES, VOTE_WEIGHTS
from fewshot.classifiers._scorers import DISTANCES_PER_BATCH, Support

# The vote's weight for each standard deviation of the cosines.
# These numbers were chosen on validation data.
_BASE_WEIGHT = 0.15
_ODDS_WEIGHT = 0.3
_ODDS_POWER = 1.5
_MAX_ODDS = 50
_ACCURACY_OF_GOOD_NAMES = 0.85
_OUT_OF_REACH = 1e6


def fit_picture_vote(support: Support, columns: Tensor, names: Tensor) -> Solution:
    """Return the vote of the ``(K, width)`` names of some columns. Useless names give no vote."""
    n_names = len(columns)
    if n_names < 2:
        return {}
    is_sampled = support.ranks < max(1, DISTANCES_PER_BATCH // n_names**2)
    has_name = (support.example_columns[:, None] == columns).any(1)
    sample = support.select((is_sampled & has_name).nonzero()[:, 0])
    examples = at_least_float32(sample.examples)
    # The names are compared with the last layer of an embedding.
    names = F.pad(names.to(examples), (examples.shape[1] - names.shape[1], 0))
    cosines = examples @ names.T
    one_hot = sample.one_hot_labels()[:, columns]
    shares = 1 / (n_names * sample.counts[sample.example_columns].to(cosines))  # Classes are equal.

    weight, accuracy = _weigh_names(cosines, one_hot, shares)
    if weight == 0:
        return {}
    # Some names resemble every picture. That bias is removed, unless the names are right anyway.
    biases = -weight * (1 - accuracy**2) * (shares @ cosines)
    votes = weight * cosines + biases
    gaps = votes.amax(1, keepdim=True) - votes
    # A class may fall as far behind as its own examples do, so that a poor name cannot shut it out.
    allowances = n_names * (shares @ (gaps * one_hot))

    def for_all_classes(values: Tensor, otherwise: float) -> Tensor:
        filled = values.new_full((support.n_classes, *values.shape[1:]), otherwise)
        return filled.index_copy(0, columns, values)

    # A class without a name never wins the vote, and never loses by it.
    return {
        VOTE_WEIGHTS: for_all_classes(weight * names, 0),
        VOTE_BIASES: for_all_classes(biases, -_OUT_OF_REACH),
        VOTE_ALLOWANCES: for_all_classes(allowances, 2 * _OUT_OF_REACH),
    }


def _weigh_names(cosines: Tensor, one_hot: Tensor, shares: Tensor) -> tuple[float, float]:
    """Return the factor on the cosines, and the accuracy that can be expected of the names."""
    n_names = cosines.shape[1]
    n_examples = 1 / float(shares.square().sum())  # This is less if the classes are uneven.
    centred = cosines - shares @ cosines
    centred = centred - centred.mean(1, keepdim=True)
    spread = math.sqrt(float(shares @ centred.square().mean(1)))
    if spread == 0:
        return 0.0, 0.0
    lead = float(shares @ (centred * one_hot).sum(1)) / spread
    hits = one_hot.gather(1, cosines.argmax(1, keepdim=True))[:, 0]
    hit_rate = float(shares @ hits)

    # Two kinds of evidence speak against chance. Only the second can do so with very few examples.
    agreement = lead * math.sqrt(n_examples - 1)
    by_agreement = 1 - 2 / agreement**2 if agreement > 0 else 0.0
    log_ratio_of_hit = math.log(_ACCURACY_OF_GOOD_NAMES * n_names)
    log_ratio_of_miss = math.log((1 - _ACCURACY_OF_GOOD_NAMES) / (1 - 1 / n_names))
    log_ratio = n_examples * (hit_rate * log_ratio_of_hit + (1 - hit_rate) * log_ratio_of_miss)
    by_hits = 1 - math.exp(-max(log_ratio, 0))
    confidence = max(by_agreement, by_hits)

    accuracy = (hit_rate * n_examples + 0.5) / (n_examples + 1)
    odds = min(accuracy / (1 - accuracy), _MAX_ODDS)
    n_per_class = n_examples / n_names
    weight = _BASE_WEIGHT + _ODDS_WEIGHT * odds**_ODDS_POWER / n_per_class
    return confidence * weight / spread, accuracy
