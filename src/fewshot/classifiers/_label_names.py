"""Learning from the names of the labels, such as ``card_arrival``.

A name serves as one more example of its class. It also votes for the texts that resemble it, which
helps most when there are few examples. Both happen only if the names agree with the examples.
For pictures, the names only vote, as ``_picture_names.py`` describes.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from fewshot._core import at_least_float32, full_precision
from fewshot._fitted import Examples, Solution
from fewshot._validation import Label
from fewshot.classifiers._scorers import NAME_COLUMNS, NAME_EMBEDDINGS, Support
from fewshot.encoders import embed_names

E = TypeVar("E", bound=Examples)
# The agreement of the names with the examples is measured in standard deviations of chance.
_MIN_AGREEMENT = 1.0
_MAX_SIMILARITIES = 1 << 22  # The agreement is measured on a sample, which gives this many.
_SHOTS_FOR_FULL_VOTE = 16  # With more examples per class, the vote fades.

_CAMEL_CASE_BORDER = re.compile("(?<=[a-z])(?=[A-Z])")
_SEPARATORS = re.compile(r"[\s_\-./:|,()]+")
# Data sets often shorten these names, but the encoders know only the whole words.
_SENTIMENTS = {"neg": "negative", "neu": "neutral", "pos": "positive"}

# The vote is stored in the scorer's solution, under these keys.
VOTE_WEIGHTS = "vote_weights"
VOTE_BIASES = "vote_biases"
VOTE_ALLOWANCES = "vote_allowances"


def label_phrases(classes: list[Label]) -> dict[int, str]:
    """Return the labels as plain phrases, by column. Numbers, codes and repeats are left out.

    Example:
        >>> label_phrases(["card_arrival", "lostCard", "LABEL_0", "LABEL_1", "A17", "b"])
        {0: 'card arrival', 1: 'lost card'}
        >>> label_phrases(["neg", "pos"]), label_phrases(["atm", "pos"])
        ({0: 'negative', 1: 'positive'}, {0: 'atm', 1: 'pos'})
    """
    phrases = [_to_phrase(label) for label in classes]
    if {"neg", "pos"} <= set(phrases):
        phrases = [_SENTIMENTS.get(phrase, phrase) for phrase in phrases]
    occurrences = Counter(phrases)
    usable = {}
    for column, phrase in enumerate(phrases):
        # One or two characters can be a whole word in Chinese, but are a code in English.
        is_word = len(phrase) > 2 or not phrase.isascii()
        if is_word and occurrences[phrase] == 1:
            usable[column] = phrase
    return usable


def _to_phrase(label: Label) -> str:
    spaced = _CAMEL_CASE_BORDER.sub(" ", str(label))
    parts = _SEPARATORS.split(spaced)
    words = [part for part in parts if part and not any(map(str.isdigit, part))]
    return " ".join(words).lower()


def with_picture_names(examples: E, encoder: nn.Module | None) -> E:
    """Return the examples with the embedding of each class's name, if the encoder can give one.

    The encoder's text tower is loaded only if one of the names is new.
    """
    phrases = list(label_phrases(examples.classes).values())
    known = dict(zip(examples.phrases, examples.phrase_embeddings, strict=True))
    new_phrases = [phrase for phrase in phrases if phrase not in known]
    if new_phrases and len(phrases) > 1:
        new_rows = embed_names(encoder, new_phrases)
        if new_rows is not None:
            known.update(zip(new_phrases, new_rows.to(examples.embeddings), strict=True))
    phrases = [phrase for phrase in phrases if phrase in known]
    rows = torch.stack([known[each] for each in phrases]) if phrases else examples.embed_nothing()
    return replace(examples, phrases=phrases, phrase_embeddings=rows)


def select_picture_names(examples: Examples) -> tuple[Tensor, Tensor]:
    """Return the columns whose names are embedded, and those ``(K, width)`` embeddings."""
    row_of = {phrase: row for row, phrase in enumerate(examples.phrases)}
    phrases = label_phrases(examples.classes)
    rows = {column: row_of[phrase] for column, phrase in phrases.items() if phrase in row_of}
    columns = examples.owners.new_tensor(list(rows))
    return columns, examples.phrase_embeddings[list(rows.values())]


def embed_label_names(
    classes: list[Label], support: Support, embed: Callable[[list[str]], Tensor], with_vote: bool
) -> Solution:
    """Return the names as examples, and their vote. Names that mean nothing give no result."""
    phrases = label_phrases(classes)
    if len(phrases) < 2:
        return {}
    prototypes = at_least_float32(support.prototypes)
    names = embed(list(phrases.values())).to(prototypes)
    columns = torch.tensor(list(phrases), device=names.device)

    # A short name is unlike any whole text. What tells the classes apart is how a name differs
    # from the other names, and how a text differs from the other texts.
    directions = names - names.mean(0)
    centre = prototypes[columns].mean(0)
    slope, agreement = _regress_labels_on_names(support, columns, directions, centre)
    if not agreement > _MIN_AGREEMENT:
        return {}
    solution = {NAME_EMBEDDINGS: centre + directions, NAME_COLUMNS: columns}

    confidence = 1 - 2 / agreement**2  # This shrinks a slope that may be due to chance.
    if with_vote and confidence > 0:
        shots = int(support.counts.sum()) / support.n_classes
        fading = min(1.0, _SHOTS_FOR_FULL_VOTE / shots)
        weights = torch.zeros_like(prototypes)
        weights[columns] = directions * (slope * confidence * fading)
        solution |= {VOTE_WEIGHTS: weights, VOTE_BIASES: -(weights @ centre)}
    return solution


def _regress_labels_on_names(
    support: Support, columns: Tensor, directions: Tensor, centre: Tensor
) -> tuple[float, float]:
    """Fit the examples' labels to their similarities to the names, with all classes equal.

    Returns:
        The slope of that fit, and its correlation in standard deviations of chance.
    """
    n_names = len(columns)
    max_per_class = max(1, _MAX_SIMILARITIES // n_names**2)
    has_name = torch.zeros_like(support.counts, dtype=torch.bool).index_fill(0, columns, True)
    is_sampled = support.ranks < max_per_class
    sample = support.select((is_sampled & has_name[support.example_columns]).nonzero()[:, 0])

    similarities = (at_least_float32(sample.examples) - centre) @ directions.T
    centred_labels = sample.one_hot_labels()[:, columns] - 1 / n_names
    weights = 1 / sample.counts[sample.example_columns, None].to(similarities)
    covariance = float((weights * similarities * centred_labels).sum())
    similarity_variance = float((weights * similarities**2).sum())
    label_variance = float((weights * centred_labels**2).sum())
    if similarity_variance == 0:
        return 0.0, 0.0
    correlation = covariance / math.sqrt(similarity_variance * label_variance)
    effective_size = float(weights.sum() ** 2 / (weights**2).sum())
    return covariance / similarity_variance, correlation * math.sqrt(effective_size * (n_names - 1))


def vote_distances(
    embeddings: Tensor, solution: Solution, own_shares: Tensor | None = None
) -> Tensor | None:
    """Return how far each class is behind the winner of the names' vote, if there is a vote.

    To leave examples out of the allowances, pass each one's ``(B, N)`` share in its own class.
    """
    if VOTE_WEIGHTS not in solution:
        return None
    weights = solution[VOTE_WEIGHTS]
    with full_precision(embeddings.device):
        votes = embeddings.to(weights.dtype) @ weights.T + solution[VOTE_BIASES]
    gaps = votes.amax(1, keepdim=True) - votes
    if VOTE_ALLOWANCES not in solution:
        return gaps
    excess = (gaps - solution[VOTE_ALLOWANCES]).relu()
    return excess if own_shares is None else excess / (1 - own_shares)


def label_names_in_use(classes: list[Label], solution: Solution) -> dict[str, Label]:
    """Map each phrase that serves as an example to its label."""
    if NAME_COLUMNS not in solution:
        return {}
    phrases = label_phrases(classes)
    return {phrases[column]: classes[column] for column in solution[NAME_COLUMNS].tolist()}
