"""Solving a classifier's scorer, with whatever the names of its classes add to the examples."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fewshot._core import at_least_float32, l2_normalize
from fewshot._fitted import Examples, Solution
from fewshot._media import TEXTS, Kind
from fewshot._validation import Label
from fewshot.classifiers._class_examples import ClassExamples, Method
from fewshot.classifiers._kernel_scorer import KernelScorer, explains_clearly_better
from fewshot.classifiers._label_names import embed_label_names, label_phrases, select_picture_names
from fewshot.classifiers._landmarks import draw_from_classes
from fewshot.classifiers._name_scorer import NameScorer, solve_names
from fewshot.classifiers._picture_names import fit_picture_vote
from fewshot.classifiers._scorers import ClassScorer, PrototypeScorer, Support
from fewshot.encoders import ScaledColumns

EmbedTexts = Callable[[list[str]], Tensor]
# These turn the cosines to the names into distances. With names alone, they affect only the
# probabilities. Beside examples, they also set how much the names count against the examples.
_PICTURE_NAME_WEIGHT = 33.0
_TEXT_NAME_WEIGHT = 5.0
# The units of measurements are chosen on a sample.
_COMPARED_ROWS = 200
_COMPARED_CLASSES = 40


def solve_classes(
    examples: ClassExamples, method: Method, kind: Kind | None, embed_texts: EmbedTexts
) -> ClassScorer:
    """Do the slow part of fitting a classifier."""
    if not examples.untaught:
        return _solve_taught(examples, method, kind, embed_texts)
    solution = solve_names(examples, *_embed_names(examples, kind, embed_texts))
    if examples.labels:
        solution |= _solve_taught(examples.taught_only(), method, kind, embed_texts).solution
    return NameScorer(examples, solution)


def prefers_own_units(rows: Tensor, labels: Sequence[Label]) -> bool:
    """Return whether measurements explain their labels clearly better unless they are scaled."""
    sizes = Counter(labels)
    classes = sorted(label for label in sizes if sizes[label] > 1)[:_COMPARED_CLASSES]
    if len(classes) < 2:  # A class with one example tells nothing.
        return False
    column_of = {label: column for column, label in enumerate(classes)}
    columns = torch.tensor([column_of.get(label, -1) for label in labels], device=rows.device)
    usable = (columns >= 0).nonzero()[:, 0]
    chosen = usable[draw_from_classes(rows[usable], columns[usable], _COMPARED_ROWS)]

    def as_examples(features: Tensor) -> ClassExamples:
        batch = Examples(
            embeddings=at_least_float32(features[chosen]),
            owners=torch.arange(len(chosen), device=rows.device),
            labels=columns[chosen].tolist(),
            sources=[None] * len(chosen),
            widths=[rows.shape[1]],
        )
        return ClassExamples(keeps_all=True).extended([batch])

    scaled = ScaledColumns.of(rows)(rows)
    return explains_clearly_better(as_examples(rows), as_examples(scaled), None)


def rebuild_kernel_scorer(examples: ClassExamples, solution: Solution) -> ClassScorer:
    """Return the scorer that :func:`solve_classes` gave for the head ``kernel_ridge``."""
    return (NameScorer if examples.untaught else KernelScorer)(examples, solution)


def _solve_taught(
    examples: ClassExamples, method: Method, kind: Kind | None, embed_texts: EmbedTexts
) -> ClassScorer:
    support = Support.of(examples, {})
    names: Solution = {}
    if method.use_label_names and kind is TEXTS:
        with_vote = method.head == "kernel_ridge"
        names = embed_label_names(examples.classes, support, embed_texts, with_vote)
    elif examples.phrases:
        names = fit_picture_vote(support, *select_picture_names(examples))
    if method.head == "prototypes":
        return PrototypeScorer(examples, names)
    return KernelScorer.solve(
        examples, names, kind, balanced=method.balanced, early_landmarks=method.early_landmarks
    )


def _embed_names(
    examples: ClassExamples, kind: Kind | None, embed_texts: EmbedTexts
) -> tuple[Tensor, Tensor]:
    """Return the columns that have a name, and the weights of the last layer for each."""
    phrases = label_phrases(examples.classes)
    for label in examples.untaught:
        if examples.column_of[label] not in phrases:
            raise ValueError(
                f"the class {label!r} has no example, and its name is a number, a code or the same "
                "words as another name; describe the class in words, or give it an example"
            )
    if len(phrases) < 2:
        raise ValueError("a class without examples needs another class with a name; add one")
    if kind is TEXTS:
        names = l2_normalize(embed_texts(list(phrases.values()))[:, -examples.widths[-1] :])
        spread = names.var(0).sum().clamp_min(1e-6)  # This is the mean of 1 - cosine.
        return torch.tensor(list(phrases), device=names.device), _TEXT_NAME_WEIGHT * names / spread
    if not examples.phrases:
        raise ValueError(
            f"the class {examples.untaught[0]!r} has no example, and this encoder cannot compare "
            "its inputs with a name; give each class an example, or use an encoder for texts or "
            "one such as SigLIP or CLIP"
        )
    columns, names = select_picture_names(examples)
    return columns, _PICTURE_NAME_WEIGHT * names
