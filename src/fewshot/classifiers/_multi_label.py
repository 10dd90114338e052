"""The classifier that gives an input any number of labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from fewshot._core import input_column, l2_normalize
from fewshot._data import Items, LabelSet, flatten_labels
from fewshot._display import Table, percent
from fewshot._fitted import Examples, FittedModel, Solution
from fewshot._media import TEXTS, Tokenize, pad_texts
from fewshot._rules import MultiLabelRule
from fewshot._validation import Label
from fewshot.classifiers._label_names import label_phrases, select_picture_names, with_picture_names
from fewshot.classifiers._multi_label_report import (
    MultiLabelReport,
    f1_score,
    make_multi_label_report,
)
from fewshot.classifiers._multi_label_scorer import MultiLabelScorer, solve_labels
from fewshot.classifiers._report import warn_of_unknown_labels
from fewshot.encoders import average_pieces, contract_of, embed_layers

_MAX_DECISIONS = 20_000_000  # The limit on the number of examples times the number of labels.
# A text's tokens are marked in this many features. Stored models depend on this number.
_N_TOKEN_FEATURES = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class MultiLabelExamples(Examples):
    """Examples that each have a tuple of labels."""

    def expecting(self, items: Items) -> Self:
        """Also refuse examples that have no label at all, or that are too many."""
        label_sets = self.labels + (items.labels or [])
        n_labels = len(set(flatten_labels(label_sets)))
        if n_labels == 0:
            raise ValueError(
                "no example has a label, so there is nothing to learn; label some items"
            )
        if len(label_sets) * n_labels > _MAX_DECISIONS:
            raise ValueError(
                f"there are {len(label_sets):,} examples and {n_labels:,} different labels, but "
                f"their product must be at most {_MAX_DECISIONS:,}; use fewer examples, or check "
                "that the labels are read from the right column and are split at the right mark"
            )
        return super().expecting(items)


class MultiLabelClassifier(FittedModel[MultiLabelExamples, MultiLabelScorer, MultiLabelRule]):
    """Gives an input each label that applies to it, which may be several labels or none.

    :func:`fewshot.fit` makes one with ``multi_label=True``. The ``inputs`` of the methods are the
    same as for :func:`fewshot.embed`. ``labels`` hold a list of integers or strings for each input,
    or else rows of 0 and 1 with one column per label. If you pass no labels, they are taken from
    the table, the folder or the data set. Each of its ``answers`` is a :class:`MultiLabelAnswer`.

    Args:
        encoder: Any module that maps a batch to ``(B, D)``. Without an encoder, the inputs are
            embeddings.

    Example:
        >>> corners = torch.tensor([[0.0, 0.0], [0.0, 5.0], [5.0, 0.0], [5.0, 5.0]])
        >>> labels = [[], ["up"], ["right"], ["right", "up"]]
        >>> classifier = MultiLabelClassifier().fit(corners.repeat(3, 1), labels * 3)
        >>> classifier.predict(torch.tensor([[4.0, 5.0], [0.0, 1.0]]))
        [['right', 'up'], []]
    """

    examples_type = MultiLabelExamples
    rule_type = MultiLabelRule
    multi_label = True

    @property
    def classes(self) -> list[Any]:
        """The sorted labels. The columns of :meth:`predict_proba` are in this order."""
        return list(self.examples.classes)

    @property
    def threshold(self) -> float:
        """A label is given if its probability is at least this. It aims at the best micro-F1."""
        return self.rule.threshold

    def fit(self, inputs: object, labels: object = None, *, progress: bool = False) -> Self:
        """Replace all examples. Unlike :func:`fewshot.fit`, this does not look for repeats."""
        with self._changing():
            known = self._start_examples()
            loader = self._load(self._open_examples(known, inputs, labels), progress=progress)
            self._learn(self._add_all(known, loader), None)
        return self

    # Predicting.

    def forward(self, inputs: object) -> Tensor:
        """Return the ``(B, N)`` probabilities of one batch, with gradients, in the current mode."""
        state = self.get_state()
        return self.measure(state, self.embed_batch(state.examples, inputs))["probabilities"]

    def predict(self, inputs: object, *, progress: bool = False) -> list[list[Any]]:
        """Return a sorted list of labels for each input. It is empty if no label applies."""
        state = self.get_state()
        loader = self._load(inputs, progress=progress)
        probabilities = self._measure_all(state, loader, "probabilities")
        return state.rule.predict({"probabilities": probabilities.numpy(force=True)})

    def predict_proba(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return the ``(B, N)`` probability of each label. A row need not add up to 1."""
        loader = self._load(inputs, progress=progress)
        return self._measure_all(self.get_state(), loader, "probabilities")

    # Testing.

    def score(self, inputs: object, labels: object = None, *, progress: bool = False) -> float:
        """Return the micro-F1, as a fraction. A label that the model lacks counts as missed."""
        state = self.get_state()
        items = self._open_labelled(state.examples, inputs, labels)
        results = self._test(state, state.rule, items, progress, keep_own=True)
        return make_multi_label_report(results).micro_f1

    def report(
        self, inputs: object, labels: object = None, *, progress: bool = False
    ) -> MultiLabelReport:
        """Return the micro-F1 and the macro-F1, figures for each label, and the mistakes."""
        state = self.get_state()
        items = self._open_labelled(state.examples, inputs, labels)
        report = make_multi_label_report(self._test(state, state.rule, items, progress))
        warn_of_unknown_labels(report.classes, state.rule.classes)
        return report

    def leave_one_out(self) -> dict[Any, float | None]:
        """Estimate each label's F1 on new inputs, by leaving the examples out in turn.

        The estimate is ``None`` for a label with one example. It is a little too high, because the
        probabilities and the threshold were fitted to the same scores.
        """
        state = self.get_state()
        classes = state.examples.classes
        is_true = _mark_labels(state.examples.labels, classes)
        is_given = state.scorer.solution["left_out_decisions"].cpu()
        counts = torch.stack([is_true & is_given, is_true, is_given], 2).sum(0).tolist()
        return {
            label: f1_score(n_correct, n_true, n_given) if n_true > 1 else None
            for label, (n_correct, n_true, n_given) in zip(classes, counts, strict=True)
        }

    # The parts that FittedModel asks for.

    def embed_layers(self, inputs: Any, n_items: int | None) -> list[Tensor]:
        layers = [layer.float() for layer in embed_layers(self.encoder, inputs, n_items)]
        if self.encoder is not None and contract_of(self.encoder).normalize:
            layers = [l2_normalize(layer) for layer in layers]
        if isinstance(self.preprocess, Tokenize):  # The tokens of a text are one more layer.
            layers.append(_mark_tokens(input_column(inputs), self.preprocess, layers[0].device))
        return layers

    def _with_names(self, examples: MultiLabelExamples) -> MultiLabelExamples:
        return with_picture_names(examples, self.encoder)

    def solve(self, examples: MultiLabelExamples) -> MultiLabelScorer:
        embeddings = examples.embeddings
        label_sets = examples.labels
        are_texts = self._kind is TEXTS
        # For texts, the name of a label serves as an example that has only this label.
        phrases = label_phrases(examples.classes) if are_texts else {}
        if phrases:
            as_examples = self.embed_batch(examples, list(phrases.values()), len(phrases))
            embeddings = torch.cat([embeddings, as_examples.to(embeddings)])
            label_sets = label_sets + [(examples.classes[column],) for column in phrases]
        targets = _mark_labels(label_sets, examples.classes).to(embeddings)
        # The layers of a text count equally. Those of other inputs count as much as they vary,
        # which favours the late layers.
        widths = examples.widths if are_texts else [sum(examples.widths)]
        names = None
        if examples.phrases:
            columns, rows = select_picture_names(examples)
            names = embeddings.new_zeros(len(examples.classes), embeddings.shape[1])
            names[columns, -rows.shape[1] :] = rows
        spreads = examples.measure_spreads()
        solution = solve_labels(embeddings, targets, widths, len(examples.labels), names, spreads)
        return MultiLabelScorer(examples, solution)

    def _build_scorer(self, examples: MultiLabelExamples, solution: Solution) -> MultiLabelScorer:
        return MultiLabelScorer(examples, solution)

    def _make_rule(
        self, examples: MultiLabelExamples, scorer: MultiLabelScorer, earlier: MultiLabelRule | None
    ) -> MultiLabelRule:
        return MultiLabelRule(examples.classes, float(scorer.solution["threshold"]))

    def summarize(self) -> list[str | Table]:
        label_sets = self.examples.labels
        counts = Counter(flatten_labels(label_sets))
        rows = [
            [label, counts[label], "needs a second example" if f1 is None else percent(f1)]
            for label, f1 in self.leave_one_out().items()
        ]
        n_with_several = len([labels for labels in label_sets if len(labels) > 1])
        return [
            Table(["label", "examples", "leave-one-out F1"], rows),
            f"Of the {len(label_sets)} examples, {n_with_several} have several labels and "
            f"{label_sets.count(())} have none.",
            f"An input gets each label whose probability is at least {self.threshold:.2f}.",
        ]


def _mark_tokens(
    texts: Sequence[str] | Mapping[str, Tensor], preprocess: Tokenize, device: torch.device
) -> Tensor:
    """Return features of length 1 that say which tokens each text has.

    One word often decides a label, and an embedding of the whole text blurs single words.
    """
    if isinstance(texts, Mapping):
        mask = texts["attention_mask"]
        counts = torch.zeros(mask.shape[0], _N_TOKEN_FEATURES, device=mask.device).float()
        counts = counts.scatter_add(1, texts["input_ids"] % _N_TOKEN_FEATURES, mask.float())
        return l2_normalize((average_pieces(counts, mask) > 0).float())
    tokens = [preprocess(text) for text in texts]
    arrays = pad_texts(tokens, preprocess)
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return _mark_tokens(tensors, preprocess, device)[TEXTS.batching.find_rows(tokens)]


def _mark_labels(label_sets: Sequence[LabelSet], classes: Sequence[Label]) -> Tensor:
    """Return ``(S, N)`` booleans on the CPU, which say whether each example has each label."""
    column_of = {label: column for column, label in enumerate(classes)}
    rows = [row for row, labels in enumerate(label_sets) for _ in labels]
    columns = [column_of[label] for labels in label_sets for label in labels]
    marks = torch.zeros(len(label_sets), len(classes), dtype=torch.bool, device="cpu")
    marks[rows, columns] = True
    return marks
