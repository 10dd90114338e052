"""Making a calibrated classifier from examples, and adding and removing examples later."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

from torch import nn

from fewshot._core import Device
from fewshot._data import Items, open_examples, preprocess_of
from fewshot._fitted import FittedModel
from fewshot._media import IMAGES, TEXTS, kind_of, name_media
from fewshot._validation import PathLike, check_share, describe_type, select_options, warn
from fewshot.classifiers import (
    DEFAULT_KEEP,
    Method,
    MultiLabelClassifier,
    PrototypicalClassifier,
    explain_excess,
)
from fewshot.fitting._encoder_setup import (
    adapt_preprocess,
    choose_encoder,
    load_given_encoder,
)
from fewshot.fitting._tuning import check_tunable, tune_classifier

_MEDIA = {"images": IMAGES, "texts": TEXTS}
_Model = TypeVar("_Model", bound=FittedModel[Any, Any, Any])


@overload
def fit(
    examples: object = None,
    labels: object = None,
    *,
    classes: Sequence[str] = (),
    media: str | None = None,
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
    examples: object = None,
    labels: object = None,
    *,
    classes: Sequence[str] = (),
    media: str | None = None,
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

    If every class has only one example, the classifier is not calibrated. A file or text that
    is given twice counts once. Pictures are read whole, with no crop. For texts and
    pictures, the names of the labels are learned from too, if they agree with the examples.

    The defaults may get better from release to release. To pin them, pass ``encoder`` and ``head``.

    Args:
        examples: A folder with one subfolder per class, a table, a data set, a ``DataLoader``, or
            a list of images, texts or sounds. If a folder holds splits, its training split is
            used.
        labels: One integer or string per example, unless ``examples`` holds the labels.
        classes: The names of classes that need no example. They work for texts and for pictures.
            While a class has no example, the classifier is not calibrated.
        media: ``"images"`` or ``"texts"``. It is needed only if there is neither an example nor an
            ``encoder``.
        encoder: A module, or anything that :func:`fewshot.encoders.load_encoder` accepts. The
            default is ``google/siglip2-base-patch16-224`` for images, and ``openai/whisper-base``
            for sounds. For texts it is ``intfloat/e5-small-v2`` or
            ``sentence-transformers/all-MiniLM-L6-v2``, whichever suits the examples. Texts in
            other languages get a multilingual encoder. The classifier's ``chosen_encoder`` says
            which it is. A ``(B, D)`` array needs no encoder, because its rows are embeddings. The
            columns of a data frame of numbers are standardised, unless they explain the labels
            clearly better as they are. The model shares a module's weights, so pass a copy of a
            module that you will go on training.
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
    if not multi_label:
        return fit_classifier(
            examples,
            labels,
            classes=classes,
            media=media,
            encoder=encoder,
            head=head,
            tune=tune,
            keep=keep,
            balanced=balanced,
            device=device,
            progress=progress,
        )
    was_given = {"head": head, "tune": tune, "keep": keep != DEFAULT_KEEP, "balanced": not balanced}
    was_given |= {"classes": len(classes) > 0, "media": media}
    for name in filter(was_given.get, was_given):
        raise ValueError(f"{name} does not apply to multi-label classifiers; leave out {name}")
    return fit_multi_label(examples, labels, encoder=encoder, device=device, progress=progress)


def fit_classifier(
    examples: object,
    labels: object = None,
    *,
    classes: Sequence[str] = (),
    media: str | None = None,
    encoder: nn.Module | PathLike | None = None,
    head: str | None = None,
    tune: bool = False,
    keep: float = DEFAULT_KEEP,
    balanced: bool = True,
    device: Device = None,
    progress: bool = False,
) -> PrototypicalClassifier:
    """Do the work of :func:`fit` for one label per item."""
    check_share("keep", keep, DEFAULT_KEEP)
    # With early_landmarks, many examples are fitted by a fast approximation.
    method = Method(head or "kernel_ridge", balanced=balanced, early_landmarks=True)
    if examples is None:
        module, items = _open_names(classes, media, encoder, device)
    else:
        module, items = _open(examples, labels, encoder, device, multi_label=False)
    _check_media(media, items)
    if tune and len(classes) > 0:
        raise ValueError("tuning needs examples of every class; leave out tune, or the class names")
    if module is None:
        module, name = choose_encoder(items, device, compare=True)
        method = replace(method, chosen_encoder=name)
    module = adapt_preprocess(module, items)

    excess = explain_excess(items.expected_count or 0, len(set(items.labels or [])))
    if head is None and excess is not None:
        warn(f"{excess}, so the head is 'prototypes'; that head is usually less accurate")
        method = replace(method, head="prototypes")
    if method.head == "prototypes" and not balanced:
        warn(
            "the prototypes head always treats the classes equally; to let the counts act as a "
            "prior, use the kernel_ridge head"
        )

    def fit_with(module: nn.Module | None) -> PrototypicalClassifier:
        classifier = PrototypicalClassifier.for_encoder(module, method).to(device)
        given = None if examples is None else items
        return classifier.add(given, classes=classes, keep=keep, progress=progress)

    if not tune:
        return fit_with(module)
    check_tunable(module, items)
    return tune_classifier(fit_with, module, items, progress)


def fit_multi_label(
    examples: object,
    labels: object = None,
    *,
    encoder: nn.Module | PathLike | None = None,
    device: Device = None,
    progress: bool = False,
) -> MultiLabelClassifier:
    """Do the work of :func:`fit` for any number of labels per item."""
    module, items = _open(examples, labels, encoder, device, multi_label=True)
    if module is None:
        module, _ = choose_encoder(items, device, compare=False)
    classifier = MultiLabelClassifier(adapt_preprocess(module, items)).to(device)
    return classifier.add(items, progress=progress)


def _open(
    examples: object,
    labels: object,
    encoder: nn.Module | PathLike | None,
    device: Device,
    multi_label: bool,
) -> tuple[nn.Module | None, Items]:
    """Load the encoder that the user named, and open the examples for it.

    A default encoder is loaded later, so that a mistake in the examples comes before a download.
    """
    module = None if encoder is None else load_given_encoder(encoder, device)
    kind = kind_of(preprocess_of(module))
    items = open_examples(
        examples, labels, kind, detect=module is None, multi_label=multi_label, to_learn=True
    )
    return module, items


def _open_names(
    classes: Sequence[str], media: str | None, encoder: nn.Module | PathLike | None, device: Device
) -> tuple[nn.Module | None, Items]:
    """Load the encoder that the user named, and return items that stand in for examples."""
    if len(classes) == 0:
        raise TypeError("there is nothing to learn from; pass examples, or the names of classes")
    module = None if encoder is None else load_given_encoder(encoder, device)
    kind = _MEDIA.get(media or "") if module is None else kind_of(preprocess_of(module))
    if kind not in _MEDIA.values():
        raise ValueError(
            "without examples, the model must be for 'images' or for 'texts'; pass one of these as "
            "--media (media), or name an encoder that reads them"
        )
    # The names show which language the texts will be in.
    stand_ins = [str(name) for name in classes] if kind is TEXTS else [IMAGES.blank]
    return module, Items(stand_ins, kind)


def _check_media(media: str | None, items: Items) -> None:
    found = name_media(items.kind)
    if media not in (None, found):
        raise ValueError(f"media is {media!r}, but the model would read {found}; leave it out")


def add(
    classifier: _Model,
    examples: object = None,
    labels: object = None,
    *,
    classes: Sequence[str] | None = None,
    keep: float | None = None,
    relabel: bool = False,
    defects: object = None,
    progress: bool = False,
) -> _Model:
    """Add examples to a classifier in place and calibrate it again, as ``fewshot fit --add`` does.

    A file or text that the classifier already has is recognised by its content, and is not
    embedded again. If it comes with another label, the change is refused. With ``relabel=True`` it
    gets the new label instead. For a :class:`MultiLabelClassifier`, the new labels
    then replace all of the old ones.

    By default, ``keep`` stays what it was. ``defects`` are for a detector. The other arguments are
    those of :func:`fit`. If adding fails, the classifier is unchanged.
    """
    options = {"labels": labels, "classes": classes, "keep": keep, "relabel": relabel or None}
    options["defects"] = defects
    given = select_options(_check_is_model(classifier).add, classifier.rule_type.kind, options)
    classifier.add(examples, progress=progress, **given)
    return classifier


def remove(classifier: _Model, examples: PathLike | Sequence[PathLike]) -> _Model:
    """Remove examples in place and calibrate again, as ``fewshot fit --remove`` does.

    Args:
        classifier: A model that was fitted on files or texts. A detector of defects reads its other
            pictures again.
        examples: Files, folders, tables or texts. An example is recognised by its content. If its
            file is gone, it is recognised by the path that it had. A folder that examples came
            from stands for exactly those examples.
    """
    _check_is_model(classifier).remove(examples)
    return classifier


def _check_is_model(model: _Model) -> _Model:
    # A wrapper, such as the result of torch.compile, is of another type but has the attributes.
    if not hasattr(model, "rule_type"):
        raise TypeError(f"classifier must be a result of fewshot.fit, got {describe_type(model)}")
    return model
