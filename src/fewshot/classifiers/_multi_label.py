"""The classifier that gives an input any number of labels.

Everything that it has learned is one record. A change builds a new record and installs it in its
last step, so a change that fails leaves nothing behind.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from typing_extensions import Self

from fewshot import _storage
from fewshot._answers import MultiLabelAnswer, make_multi_label_answer
from fewshot._core import (
    check_finite,
    check_width,
    device_of,
    full_precision,
    in_mode,
    input_column,
    l2_normalize,
)
from fewshot._files import are_paths, rows_in
from fewshot._items import (
    Batch,
    Items,
    LabelSet,
    Loader,
    MultiLabelItems,
    Source,
    batch_size_for,
    open_items,
    open_multi_label_items,
    preprocess_of,
)
from fewshot._kinds import TEXTS, Kind, Tokenize, UnreadableFile, kind_of, pad_texts, path_and_text
from fewshot._validation import Label, PathLike
from fewshot.classifiers._label_names import label_phrases
from fewshot.classifiers._multi_label_head import MultiLabelHead, solve_head
from fewshot.classifiers._multi_label_report import (
    MultiLabelReport,
    f1_score,
    make_multi_label_report,
)
from fewshot.classifiers._report import find_fitted_inputs
from fewshot.encoders import contract_of, declare, embed_layers, pack, unpack

MULTI_LABEL_KIND = "multi-label classifier"  # The name of this kind of model in stored files.

_MAX_DECISIONS = 20_000_000  # The limit on the number of examples times the number of labels.
# A text's tokens are marked in this many features. Stored models depend on this number.
_N_TOKEN_FEATURES = 1024


@dataclass(frozen=True, eq=False)
class MultiLabelExamples:
    """The examples of a :class:`MultiLabelClassifier`.

    Attributes:
        embeddings: Their ``(S, D)`` embeddings, on the CPU.
        widths: The widths of the layers that lie side by side in an embedding.
        label_sets: The labels of each example.
        sources: The file or text of each example, or ``None`` if it was something else.
        input_shape: The shape of one input, if the inputs were tensors.
        text_columns: The columns that the user named for the texts in the table of examples.
        label_separator: The mark that the user named for splitting that table's labels.
    """

    embeddings: Tensor
    widths: list[int]
    label_sets: list[LabelSet]
    sources: list[Source | None]
    input_shape: list[int] | None
    text_columns: list[str]
    label_separator: str | None

    def select(self, rows: list[int]) -> "MultiLabelExamples":
        """Return some of the examples."""
        return replace(
            self,
            embeddings=self.embeddings[rows],
            label_sets=[self.label_sets[row] for row in rows],
            sources=[self.sources[row] for row in rows],
        )

    def followed_by(self, others: "MultiLabelExamples") -> "MultiLabelExamples":
        """Return these examples and then the others."""
        return replace(
            self,
            embeddings=torch.cat([self.embeddings, others.embeddings]),
            label_sets=self.label_sets + others.label_sets,
            sources=self.sources + others.sources,
        )


@dataclass(frozen=True, eq=False)
class _State:
    examples: MultiLabelExamples
    classes: list[Label]
    head: MultiLabelHead


class MultiLabelClassifier(nn.Module):
    """Gives an input each label that applies to it, which may be several labels or none.

    :func:`fewshot.fit` makes one with ``multi_label=True``. The ``inputs`` of the methods are the
    same as for :func:`fewshot.embed`. ``labels`` hold a list of integers or strings for each input,
    or else rows of 0 and 1 with one column per label. If you pass no labels, they are taken from
    the table, the folder or the data set.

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

    _device_marker: Tensor

    def __init__(self, encoder: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(
                f"encoder must be an nn.Module or None, got {encoder!r}; "
                "for a model id or a folder, use fewshot.encoders.load_encoder"
            )
        self.encoder = encoder
        self._learned: _State | None = None
        # The head is not made of buffers, because half precision would change its answers. It
        # follows the encoder to another device, or else this buffer.
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    @property
    def classes(self) -> list[Any]:
        """The sorted labels. The columns of :meth:`predict_proba` are in this order."""
        return [] if self._learned is None else self._learned.classes

    @property
    def threshold(self) -> float:
        """A label is given if its probability is at least this. It aims at the best micro-F1."""
        return float(self._require_state().head.threshold)

    def fit(self, inputs: object, labels: object = None, *, progress: bool = False) -> Self:
        """Replace all examples. Unlike :func:`fewshot.fit`, this does not look for repeats."""
        opened = open_multi_label_items(inputs, labels, self._input_kind)
        check_label_sets(opened.label_sets)
        set_examples(self, embed_examples(self, opened, progress))
        return self

    # Predicting.

    def forward(self, inputs: object) -> Tensor:
        """Return the ``(B, N)`` probabilities of one batch, with gradients, in the current mode."""
        state = self._require_state()
        return state.head.probabilities(torch.cat(self._embed_layers(inputs, None), 1))

    def predict(self, inputs: object, *, progress: bool = False) -> list[list[Any]]:
        """Return a sorted list of labels for each input. It is empty if no label applies."""
        is_given = self.predict_proba(inputs, progress=progress) >= self.threshold
        return [
            [label for label, given in zip(self.classes, row, strict=True) if given]
            for row in is_given.tolist()
        ]

    def predict_proba(self, inputs: object, *, progress: bool = False) -> Tensor:
        """Return the ``(B, N)`` probability of each label. A row need not add up to 1."""
        head = self._require_state().head
        loader = self._make_loader(inputs, progress)
        loader.warn_if_unordered()
        with in_mode(self, training=False):
            batches = embed_multi_label_batches(self, loader)
            result = loader.gather(head.probabilities(rows) for _, rows in batches)
        return head.intercepts.new_empty(0, len(self.classes)) if result is None else result

    def answers(self, inputs: object, *, progress: bool = False) -> Iterator[MultiLabelAnswer]:
        """Yield a :class:`MultiLabelAnswer` for each input, as ``fewshot predict`` does.

        A broken file gets an answer with an ``error``, and does not stop the others. A list of
        paths may also hold folders and tables.
        """
        self._require_state()
        kind = self._input_kind
        if kind is not None and kind.are_files and are_paths(inputs):
            inputs = [row.item for row in rows_in(cast(Sequence[PathLike], inputs), kind)]
        loader = self._make_loader(inputs, "predicting" if progress else False)
        return self._yield_answers(loader, skip_unreadable=True)

    def _yield_answers(self, loader: Loader, skip_unreadable: bool) -> Iterator[MultiLabelAnswer]:
        state = self._require_state()
        threshold = self.threshold
        loader.warn_if_unordered()
        batches = embed_multi_label_batches(self, loader, skip_unreadable)
        while True:
            # The caller's code runs between the batches, so the modes are restored each time.
            with in_mode(self, training=False):
                embedded = next(batches, None)
            if embedded is None:
                return
            batch, embeddings = embedded
            rows = state.head.probabilities(embeddings).tolist()
            names = loader.names_in(batch, len(rows))
            for result in batch.insert_errors(zip(names, rows, strict=True)):
                if isinstance(result, UnreadableFile):
                    yield MultiLabelAnswer(result.path, error=result)
                else:
                    name, row = result
                    path, text = path_and_text(name, self._input_kind)
                    yield make_multi_label_answer(path, text, state.classes, row, threshold)

    # Testing.

    def score(self, inputs: object, labels: object = None, *, progress: bool = False) -> float:
        """Return the micro-F1, as a fraction. A label that the model lacks counts as missed."""
        return self._make_report(open_like_examples(self, inputs, labels), progress).micro_f1

    def report(
        self, inputs: object, labels: object = None, *, progress: bool = False
    ) -> MultiLabelReport:
        """Return the micro-F1 and the macro-F1, figures for each label, and the mistakes."""
        opened = open_like_examples(self, inputs, labels)
        report = self._make_report(opened, progress)
        self._warn_if_misleading(report, opened.items)
        return report

    def leave_one_out(self) -> dict[Any, float | None]:
        """Estimate each label's F1 on new inputs, by leaving the examples out in turn.

        The estimate is ``None`` for a label with one example. It is a little too high, because the
        probabilities and the threshold were fitted to the same scores.
        """
        state = self._require_state()
        is_true = _mark_labels(state.examples.label_sets, state.classes)
        is_given = state.head.left_out_decisions.cpu()
        counts = torch.stack([is_true & is_given, is_true, is_given], 2).sum(0).tolist()
        return {
            label: f1_score(n_correct, n_true, n_given) if n_true > 1 else None
            for label, (n_correct, n_true, n_given) in zip(state.classes, counts, strict=True)
        }

    def _make_report(self, opened: MultiLabelItems, progress: bool) -> MultiLabelReport:
        if not opened.label_sets:
            raise ValueError("there are no examples to score; pass at least one")
        loader = self._make_loader(opened.items, progress)
        answers = self._yield_answers(loader, skip_unreadable=False)
        return make_multi_label_report(zip(opened.label_sets, answers, strict=True))

    def _warn_if_misleading(self, report: MultiLabelReport, items: Items) -> None:
        examples = [source for source in examples_of(self).sources if source is not None]
        fitted = find_fitted_inputs(items, examples)
        if fitted:
            warnings.warn(
                f"{len(fitted)} of these inputs, such as {fitted[0][:200]!r}, are among the "
                "model's examples, so the F1 is too high; test on inputs that were not fitted",
                stacklevel=3,
            )
        if unknown := sorted(set(report.classes) - set(self.classes)):
            warnings.warn(
                f"the model lacks {len(unknown)} of these labels, such as {unknown[0]!r}, so they "
                "count as missed; add examples of them, or spell them as the model does",
                stacklevel=3,
            )

    # Embedding.

    @property
    def _input_kind(self) -> Kind | None:
        return kind_of(preprocess_of(self.encoder))

    def _find_device(self) -> torch.device:
        encoder_device = None if self.encoder is None else device_of(self.encoder)
        return encoder_device or self._device_marker.device

    def _require_state(self) -> _State:
        """Return the state, with its head on the device that the encoder is on now."""
        if self._learned is None:
            raise ValueError("the classifier is not fitted yet; call fit(inputs, labels) first")
        head = self._learned.head
        if head.landmarks.device != self._find_device():
            self._learned = replace(self._learned, head=head.to(self._find_device()))
        return self._learned

    def _make_loader(self, inputs: object, progress: bool | str) -> Loader:
        text_columns = [] if self._learned is None else self._learned.examples.text_columns
        items = open_items(inputs, self._input_kind, text_columns=text_columns)
        return Loader(items, self.encoder, batch_size_for(self.encoder), progress=progress)

    def _embed_layers(self, inputs: object, n_items: int | None) -> list[Tensor]:
        """Return the encoder's layers for one batch. For texts, the tokens are one more layer."""
        layers = [layer.float() for layer in embed_layers(self.encoder, inputs, n_items)]
        if self.encoder is not None and contract_of(self.encoder).normalize:
            layers = [l2_normalize(layer) for layer in layers]
        preprocess = preprocess_of(self.encoder)
        if isinstance(preprocess, Tokenize):
            layers.append(_mark_tokens(input_column(inputs), preprocess, layers[0].device))
        return layers

    # Storing.

    def save(self, path: PathLike) -> None:
        """Write one file with the examples, the head, and the encoder with its preprocessing."""
        self._require_state()
        content: dict[str, object] = {"encoder": None, "state": self.get_extra_state()}
        if self.encoder is not None:
            contract = contract_of(self.encoder)
            content["encoder"] = pack(self.encoder)
            content["contract"] = {"normalize": contract.normalize, "widths": contract.widths}
        _storage.save(path, MULTI_LABEL_KIND, content)

    @classmethod
    def load(cls, path: PathLike, encoder: nn.Module | None = None) -> Self:
        """Read a file from :meth:`save`, as :meth:`PrototypicalClassifier.load` does."""
        content = _storage.load(path, MULTI_LABEL_KIND)
        if content["encoder"] is not None:
            encoder = unpack(content["encoder"], path, encoder)
            declare(encoder, **content["contract"])
        classifier = cls(encoder)
        classifier.set_extra_state(content["state"])
        return classifier.eval()

    def get_extra_state(self) -> dict[str, Any] | None:
        """Return what has been learned as tensors and plain values, for a ``state_dict``."""
        if self._learned is None:
            return None
        examples = self._learned.examples
        sources = [None if source is None else list(source) for source in examples.sources]
        return {
            "examples": vars(examples) | {"sources": sources},
            "classes": self._learned.classes,
            "head": self._learned.head.tensors(),
        }

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        """Take what has been learned from a ``state_dict``."""
        if state is None:
            self._learned = None
            return
        stored = state["examples"]
        sources = [None if source is None else Source(*source) for source in stored["sources"]]
        converted = {"sources": sources, "embeddings": stored["embeddings"].cpu()}
        examples = MultiLabelExamples(**stored | converted)
        self._learned = _State(examples, state["classes"], MultiLabelHead(**state["head"]))


def _mark_tokens(
    texts: Sequence[str] | Mapping[str, Tensor], preprocess: Tokenize, device: torch.device
) -> Tensor:
    """Return features of length 1 that say which tokens each text has.

    One word often decides a label, and an embedding of the whole text blurs single words.
    """
    if not isinstance(texts, Mapping):
        arrays = pad_texts([preprocess(text) for text in texts], preprocess)
        texts = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    is_token = texts["attention_mask"].float()
    features = texts["input_ids"] % _N_TOKEN_FEATURES
    counts = is_token.new_zeros(is_token.shape[0], _N_TOKEN_FEATURES)
    return l2_normalize(counts.scatter_add(1, features, is_token).clamp_max(1))


def _mark_labels(label_sets: Sequence[LabelSet], classes: Sequence[Label]) -> Tensor:
    """Return ``(S, N)`` booleans on the CPU, which say whether each example has each label."""
    column_of = {label: column for column, label in enumerate(classes)}
    rows = [row for row, labels in enumerate(label_sets) for _ in labels]
    columns = [column_of[label] for labels in label_sets for label in labels]
    marks = torch.zeros(len(label_sets), len(classes), dtype=torch.bool, device="cpu")
    marks[rows, columns] = True
    return marks


# What follows is for fewshot's other packages. These are functions and not methods, so that they
# do not become part of the public class.


def examples_of(classifier: MultiLabelClassifier) -> MultiLabelExamples:
    """Return the examples of a fitted classifier."""
    return classifier._require_state().examples


def head_of(classifier: MultiLabelClassifier) -> MultiLabelHead:
    """Return the head of a fitted classifier."""
    return classifier._require_state().head


def count_labels(label_sets: Sequence[LabelSet]) -> Counter[Label]:
    """Count the examples that have each label."""
    return Counter(chain.from_iterable(label_sets))


def check_label_sets(label_sets: Sequence[LabelSet]) -> None:
    """Refuse examples that have no label at all, or that are more than the head can hold."""
    n_labels = len(count_labels(label_sets))
    if n_labels == 0:
        raise ValueError("no example has a label, so there is nothing to learn; label some items")
    if len(label_sets) * n_labels > _MAX_DECISIONS:
        raise ValueError(
            f"there are {len(label_sets):,} examples and {n_labels:,} different labels, but their "
            f"product must be at most {_MAX_DECISIONS:,}; use fewer examples, or check that the "
            "labels are read from the right column and are split at the right mark"
        )


def open_like_examples(
    classifier: MultiLabelClassifier, inputs: object, labels: object
) -> MultiLabelItems:
    """Open labelled inputs. A table is read in the same way as that of the examples."""
    examples = examples_of(classifier)
    opened = open_multi_label_items(
        inputs,
        labels,
        classifier._input_kind,
        text_columns=examples.text_columns,
        label_separator=examples.label_separator,
    )
    return opened.with_labels_like(classifier.classes)


def embed_multi_label_batches(
    classifier: MultiLabelClassifier, loader: Loader, skip_unreadable: bool = False
) -> Iterator[tuple[Batch, Tensor]]:
    """Yield each batch with its checked embeddings. The caller sets the mode."""
    landmarks = head_of(classifier).landmarks
    for batch in loader.batches(landmarks.device, skip_unreadable=skip_unreadable):
        if batch.inputs is None:  # No file of this batch was readable.
            yield batch, landmarks[:0]
            continue
        embeddings = torch.cat(classifier._embed_layers(batch.inputs, batch.size), 1)
        check_width(embeddings, landmarks.shape[1])
        check_finite(embeddings)
        yield batch, embeddings


def embed_examples(
    classifier: MultiLabelClassifier,
    opened: MultiLabelItems,
    progress: bool,
    expected_width: int | None = None,
) -> MultiLabelExamples:
    """Embed at least one example, without changing the classifier."""
    items = opened.items.with_sources()
    loader = classifier._make_loader(items, progress)
    embeddings = []
    with in_mode(classifier, training=False):
        for batch in loader.batches(classifier._find_device()):
            layers = classifier._embed_layers(batch.inputs, batch.size)
            embeddings.append(torch.cat(layers, 1).cpu())
            check_width(embeddings[-1], expected_width)
            check_finite(embeddings[-1])
    sources: Sequence[Source | None] = [None] * len(opened.label_sets)
    if items.sources is not None:
        sources = items.sources
    return MultiLabelExamples(
        embeddings=torch.cat(embeddings),
        widths=[layer.shape[1] for layer in layers],
        label_sets=opened.label_sets,
        sources=list(sources),
        input_shape=list(batch.inputs.shape[1:]) if isinstance(batch.inputs, Tensor) else None,
        text_columns=list(items.text_columns),
        label_separator=opened.label_separator,
    )


def set_examples(classifier: MultiLabelClassifier, examples: MultiLabelExamples) -> None:
    """Solve the head for these examples, and then replace all that the classifier has learned."""
    check_label_sets(examples.label_sets)
    classes = sorted(count_labels(examples.label_sets))
    device = classifier._find_device()
    embeddings = examples.embeddings.to(device)
    label_sets = examples.label_sets
    are_texts = classifier._input_kind is TEXTS
    # The layers of a text count equally. Those of other inputs count as much as they vary, which
    # favours the late layers.
    widths = examples.widths if are_texts else [sum(examples.widths)]
    with in_mode(classifier, training=False), full_precision(device):
        # For texts, the name of a label serves as an example that has only this label.
        phrases = label_phrases(classes) if are_texts else {}
        if phrases:
            layers = classifier._embed_layers(list(phrases.values()), len(phrases))
            embeddings = torch.cat([embeddings, torch.cat(layers, 1)])
            label_sets = label_sets + [(classes[column],) for column in phrases]
        targets = _mark_labels(label_sets, classes).to(embeddings)
        head = solve_head(embeddings, targets, widths, len(examples.label_sets))
    classifier._learned = _State(examples, classes, head)


class MultiLabelFunction(nn.Module):
    """A fitted classifier as one function of tensors, which can be exported."""

    def __init__(self, classifier: MultiLabelClassifier) -> None:
        super().__init__()
        self.classifier = classifier
        # The kernel is prepared now, so that the recorded graph holds only the result.
        self.kernel = head_of(classifier).kernel

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> tuple[Tensor]:
        """Return the ``(B, N)`` probabilities. With a mask, the inputs are token ids."""
        if attention_mask is None:
            return (self.classifier(inputs),)
        return (self.classifier({"input_ids": inputs, "attention_mask": attention_mask}),)
