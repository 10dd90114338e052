"""Making a calibrated classifier from examples, and adding and removing examples later."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar, overload

from torch import nn

from fewshot._core import Device
from fewshot._files import holds_items, items_in, read_text, splits_in, with_default_text_columns
from fewshot._items import (
    Items,
    Source,
    batch_size_for,
    check_readable,
    open_examples_of_any_kind,
    open_items,
    preprocess_of,
    require_input_kind,
)
from fewshot._kinds import TEXTS, Kind, UnreadableFile, kind_of
from fewshot._validation import PathLike, describe_type
from fewshot.classifiers import (
    DEFAULT_KEEP,
    MultiLabelClassifier,
    PrototypicalClassifier,
    all_or_nothing,
    check_keep,
    count_calibration_examples,
    current_keep,
    examples_of,
    head_named,
    make_classifier,
    remove_examples,
    state_of,
    text_columns_of,
)
from fewshot.fitting._duplicates import (
    check_label_spellings,
    find_new_examples,
    find_rows,
    remove_identical_pictures,
)
from fewshot.fitting._encoder_setup import adapt_preprocess, choose_encoder, load_given_encoder
from fewshot.fitting._multi_label import add_multi_label, fit_multi_label, remove_multi_label
from fewshot.fitting._tuning import check_tunable, tune_classifier

# A class gets a note if it has fewer examples than this, and another has four times as many.
_FEW_EXAMPLES = 5
_IMBALANCE = 4

_Classifier = TypeVar("_Classifier", PrototypicalClassifier, MultiLabelClassifier)


@overload
def fit(
    examples: object,
    labels: object = None,
    *,
    encoder: nn.Module | PathLike | None = None,
    head: str | None = None,
    tune: bool = False,
    keep: float = DEFAULT_KEEP,
    device: Device = None,
    progress: bool = False,
    multi_label: Literal[False] = False,
    balanced: bool = True,
) -> PrototypicalClassifier: ...


@overload
def fit(
    examples: object,
    labels: object = None,
    *,
    encoder: nn.Module | PathLike | None = None,
    device: Device = None,
    progress: bool = False,
    multi_label: Literal[True],
) -> MultiLabelClassifier: ...


def fit(
    examples: object,
    labels: object = None,
    *,
    encoder: nn.Module | PathLike | None = None,
    head: str | None = None,
    tune: bool = False,
    keep: float = DEFAULT_KEEP,
    device: Device = None,
    progress: bool = False,
    multi_label: bool = False,
    balanced: bool = True,
) -> PrototypicalClassifier | MultiLabelClassifier:
    """Make a classifier with the settings that suit its encoder, and calibrate it.

    If every class has only one example, the classifier is not calibrated. An image or text that
    is given twice counts once. Pictures are read whole, with no crop. For texts, the names of
    the labels are learned from too, if they agree with the examples.

    The defaults may get better from release to release. To pin them, pass ``encoder`` and ``head``.

    Args:
        examples: A folder with one subfolder per class, a table, a data set, a ``DataLoader``, or
            a list of images or texts. If a folder holds splits, its training split is used.
        labels: One integer or string per example, unless ``examples`` holds the labels.
        encoder: A module, or anything that :func:`fewshot.encoders.load_encoder` accepts. The
            default is ``facebook/dinov2-small`` for images. For texts it is
            ``intfloat/e5-small-v2`` or ``sentence-transformers/all-MiniLM-L6-v2``, whichever suits
            the examples, and the classifier's ``chosen_encoder`` says which. A ``(B, D)`` array
            needs no encoder, because its rows are embeddings.
        head: The head of the :class:`PrototypicalClassifier`. The default is ``"kernel_ridge"``.
        tune: Whether to adapt a copy of the encoder to the examples first. The calibration and
            the estimates of accuracy then come from four-fold cross-validation.
        keep: The share of inputs from known classes that ``reject=True`` should accept. With
            0.95, about 5% of them are rejected by mistake.
        balanced: Whether every class counts equally, however many examples it has. With ``False``,
            the counts act as a prior, so a class with more examples is predicted more often.
        device: Where to compute. By default, a module stays on its device, and an encoder that is
            loaded by name uses CUDA if that is available.
        progress: Whether to show progress bars on stderr.
        multi_label: Whether an item may have several labels, or none. Each of the ``labels`` is
            then a list, and the result is a :class:`MultiLabelClassifier`. An item that is given
            twice gets the labels of both. ``head``, ``tune``, ``keep`` and ``balanced`` do not
            apply.

    Example:
        >>> import torch
        >>> rows = torch.tensor([[0.0], [0.1], [0.2], [5.0], [5.1]])
        >>> fit(rows, list("aaabb"), keep=0.8).predict(torch.tensor([[0.1], [9.0]]), reject=True)
        ['a', None]
    """
    if multi_label:
        _refuse_for_several_labels(
            head=head is not None, tune=tune, keep=keep != DEFAULT_KEEP, balanced=not balanced
        )
        return fit_multi_label(_training_split(examples), labels, encoder, device, progress)
    check_keep(keep)
    if head is not None:
        head_named(head)  # This refuses an unknown name before the long work.
    source = _training_split(examples)
    if encoder is None:
        # The examples are opened first, so that a mistake in them is reported before a download.
        items = open_examples_of_any_kind(source, labels)
        module, chosen_encoder = choose_encoder(items, device)
    else:
        chosen_encoder = None
        module = load_given_encoder(encoder, device)
        items = open_items(source, kind_of(preprocess_of(module)), labelled=True, labels=labels)
    if module is not None:
        module = adapt_preprocess(module, items)

    if head is None:
        head = _default_head(items)
    if head == "prototypes" and not balanced:
        warnings.warn(
            "the prototypes head always treats the classes equally; to let the counts act as a "
            "prior, use the kernel_ridge head",
            stacklevel=2,
        )
    # With early_landmarks, many examples are fitted by a fast approximation. See _landmarks.py.
    classifier = make_classifier(
        module, head, balanced=balanced, early_landmarks=True, chosen_encoder=chosen_encoder
    ).to(device)
    if tune:
        check_tunable(module, items)
    items = _learn_new_examples(classifier, items, relabel=False, progress=progress)
    if tune:
        classifier = tune_classifier(classifier, items, progress)
    _calibrate(classifier, keep)
    return classifier


def add(
    classifier: _Classifier,
    examples: object,
    labels: object = None,
    *,
    keep: float | None = None,
    relabel: bool = False,
    progress: bool = False,
) -> _Classifier:
    """Add examples to a classifier in place and calibrate it again, as ``fewshot fit --add`` does.

    A file or text that the classifier already has is recognised by its content, and is not
    embedded again. If it comes with another label, it keeps the old label and there is a warning.
    With ``relabel=True`` it gets the new label. For a :class:`MultiLabelClassifier`, the new labels
    then replace all of the old ones.

    By default, ``keep`` stays what it was. The other arguments are those of :func:`fit`. If adding
    fails, the classifier is unchanged.
    """
    _check_is_classifier(classifier, advice_for_detector="call detector.add(good)")
    if isinstance(classifier, MultiLabelClassifier):
        _refuse_for_several_labels(keep=keep is not None)
        add_multi_label(classifier, _training_split(examples), labels, relabel, progress)
        return classifier
    if keep is None:
        keep = current_keep(classifier)
    check_keep(keep)
    kind = kind_of(preprocess_of(classifier.encoder))
    source = _training_split(examples)
    text_columns = text_columns_of(classifier)
    items = open_items(source, kind, labelled=True, labels=labels, text_columns=text_columns)
    items = items.with_labels_like(classifier.classes)
    with all_or_nothing(classifier):
        _learn_new_examples(classifier, items, relabel=relabel, progress=progress)
        _calibrate(classifier, keep)
    return classifier


def remove(classifier: _Classifier, examples: PathLike | Sequence[PathLike]) -> _Classifier:
    """Remove examples in place and calibrate again, as ``fewshot fit --remove`` does.

    Args:
        classifier: A classifier that was fitted on files or texts.
        examples: Files, folders, tables or texts. An example is recognised by its content. If its
            file is gone, it is recognised by the path that it had. A folder that examples came
            from stands for exactly those examples.
    """
    _check_is_classifier(classifier, advice_for_detector="fit it again without those pictures")
    kind = require_input_kind(classifier.encoder)
    if isinstance(classifier, MultiLabelClassifier):
        fitted = examples_of(classifier)
        known = [source for source in fitted.sources if source is not None]
        names = _list_names_to_remove(examples, kind, known, fitted.text_columns)
        remove_multi_label(classifier, names, kind)
        return classifier
    memory = state_of(classifier).memory
    known = [source for source, _ in memory.labelled_sources()]
    names = _list_names_to_remove(examples, kind, known, text_columns_of(classifier))
    rows = set(find_rows(memory, names, kind))
    if len(rows) == int(memory.counts.sum()):
        raise ValueError("removing these would leave no example; delete the model instead")
    keep = current_keep(classifier)
    with all_or_nothing(classifier):
        remove_examples(classifier, rows)
        _calibrate(classifier, keep)
    return classifier


def _check_is_classifier(classifier: object, advice_for_detector: str) -> None:
    # A wrapper, such as the result of torch.compile, is of another type but has the attributes.
    if not hasattr(classifier, "classes"):
        raise TypeError(
            f"classifier must be a result of fewshot.fit, got {describe_type(classifier)}; "
            f"for a detector of defects, {advice_for_detector}"
        )


def _refuse_for_several_labels(**was_given: bool) -> None:
    for name, is_given in was_given.items():
        if is_given:
            raise ValueError(f"{name} does not apply to multi-label classifiers; leave out {name}")


def _default_head(items: Items) -> str:
    """Return the most accurate head, unless there are more examples than it can hold."""
    n_classes = len(set(items.labels or []))
    excess = head_named("kernel_ridge").explain_excess(items.expected_count or 0, n_classes)
    if excess is None:
        return "kernel_ridge"
    warnings.warn(
        f"{excess}, so the head is 'prototypes'; that head is usually less accurate", stacklevel=3
    )
    return "prototypes"


def _training_split(examples: object) -> object:
    """Return the training split if ``examples`` is a folder of splits, or else ``examples``."""
    if isinstance(examples, str | os.PathLike):
        splits = splits_in(Path(examples).expanduser())
        if splits is not None and splits.train is not None:
            return splits.train
    return examples


def _learn_new_examples(
    classifier: PrototypicalClassifier, items: Items, *, relabel: bool, progress: bool
) -> Items:
    """Fit the examples that the classifier does not have yet, and return them."""
    known = state_of(classifier).memory.labelled_sources() if classifier.classes else []
    check_label_spellings(items.labels or [], classifier.classes)
    new = find_new_examples(items, known, relabel)
    notes = new.notes
    if classifier.classes and not known and items.names:
        notes.append(
            "the model was not fitted on files or texts, so it cannot recognise its examples and "
            "repeats go unnoticed"
        )
    if new.relabelled:
        memory = state_of(classifier).memory
        remove_examples(classifier, find_rows(memory, new.relabelled, items.kind))
    # The count of a DataLoader is None, so its items are always fitted.
    if new.items.count != 0 or not classifier.classes:
        learn = classifier.partial_fit if classifier.classes else classifier.fit
        try:
            learn(new.items, batch_size=batch_size_for(classifier.encoder), progress=progress)
        except UnreadableFile:
            preprocess = preprocess_of(classifier.encoder)
            if notes and items.names and preprocess is not None:
                # The skipped duplicates are read too, so that the error lists every broken file.
                check_readable(items.names, preprocess)
            raise
    notes += remove_identical_pictures(classifier)
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return new.items


def _calibrate(classifier: PrototypicalClassifier, keep: float) -> None:
    """Calibrate if that is possible, and warn of a class that is much smaller than another."""
    fewest = int(classifier.counts.min())
    most = int(classifier.counts.max())
    if fewest < _FEW_EXAMPLES and most >= _IMBALANCE * fewest:
        smallest = classifier.classes[int(classifier.counts.argmin())]
        warnings.warn(
            f"class {smallest!r} has {fewest} examples and another class has {most}, so "
            f"{smallest!r} may be predicted too rarely; add more examples of it",
            stacklevel=3,
        )
    if count_calibration_examples(state_of(classifier)) > 0:
        classifier.calibrate(keep=keep)


def _list_names_to_remove(
    examples: PathLike | Sequence[PathLike],
    kind: Kind,
    known: list[Source],
    text_columns: Sequence[str],
) -> list[str]:
    """Return the paths or texts that all the arguments of :func:`remove` stand for."""
    if isinstance(examples, str | os.PathLike):
        examples = [examples]
    names = []
    for example in examples:
        names += _names_to_remove(with_default_text_columns(example, text_columns), kind, known)
    return names


def _names_to_remove(example: PathLike, kind: Kind, known: list[Source]) -> list[str]:
    """Return the paths or texts that one argument of :func:`remove` stands for."""
    path = os.path.expanduser(example)
    if kind.are_files:
        folder = os.path.join(os.path.abspath(path), "")
        fitted_from_folder = [source.name for source in known if source.name.startswith(folder)]
        if fitted_from_folder:
            return fitted_from_folder
    elif TEXTS.is_file(os.path.basename(path)) and os.path.isfile(path):
        # In a folder per class, a whole file is one example.
        text = read_text(path).strip()
        key = Source.of(text, kind).key(kind)
        if any(source.key(kind) == key for source in known):
            return [text]
    if holds_items(example) and os.path.exists(path):
        return items_in(example, kind)
    return [path if kind.are_files else os.fspath(example)]
