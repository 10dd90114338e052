"""The classifier. It embeds inputs, and gives each the label of the nearest class."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from fewshot import encoders
from fewshot._core import at_least_float32, check_scale, encode, l2_normalize
from fewshot._data import Batch, CollateFn, Items, LabelReader, plain_labels
from fewshot._display import Table
from fewshot._fitted import Examples, FittedModel, Solution, State
from fewshot._media import TEXTS, is_unreadable_text, kind_of
from fewshot._rules import Answer, ClassRule
from fewshot._validation import check_share, warn
from fewshot.classifiers._calibration import (
    DEFAULT_KEEP,
    Calibration,
    fit_rule,
)
from fewshot.classifiers._checked import (
    MAX_KEPT_FOR_THRESHOLD,
    keep_checked,
    measure_again,
    measure_new,
)
from fewshot.classifiers._class_examples import ClassExamples, Method
from fewshot.classifiers._left_out import (
    Suspect,
    class_accuracies,
    find_suspects,
    left_out_batches,
)
from fewshot.classifiers._scorers import ClassScorer, PrototypeScorer

if TYPE_CHECKING:
    from fewshot.classifiers._precision import PrecisionTarget
    from fewshot.classifiers._report import Report

_State = State[ClassExamples, ClassScorer, ClassRule]

_KERNEL_RIDGE_SCALE = 3.0  # The distances of that head do not depend on the encoder's scale.


class PrototypicalClassifier(FittedModel[ClassExamples, ClassScorer, ClassRule]):
    """Gives an input the label of the nearest class in an encoder's embedding space.

    The arguments ``inputs``, ``batch_size``, ``progress`` and ``collate_fn`` of the methods are
    the same as for :func:`fewshot.embed`. ``labels`` are ``(B,)`` integers or strings. If you pass
    no labels, they are taken from the data set, the ``DataLoader``'s batches, the folder or the
    table. The class numbers of an ``ImageFolder`` or a Hugging Face ``ClassLabel`` become names.

    All methods except :meth:`forward` work in batches, in eval mode and without gradients.
    Afterwards, every submodule is in the mode that it had before. Several threads may use one
    classifier at once, also while another thread changes it.

    Args:
        encoder: Any module that maps a batch to ``(B, D)``. Without an encoder, the inputs are
            embeddings.
        scale: The logits are ``-scale`` times the squared distances. For prototypes, the default
            is that of the encoder's :class:`fewshot.encoders.Contract`. Otherwise it is 1.
        normalize: Whether to scale each embedding to length 1 first. By default, the encoder's
            contract decides.
        head: ``"prototypes"`` measures the distance to each class's mean. ``"kernel_ridge"`` is
            :func:`fewshot.heads.kernel_ridge`, and uses features from several depths of a
            pretrained encoder. It is exact for up to 10,000 examples, and uses landmarks for more.

    Example:
        >>> examples = torch.tensor([[0.0, 0.0], [0.0, 2.0], [5.0, 5.0]])
        >>> classifier = PrototypicalClassifier().fit(examples, ["cat", "cat", "fox"])
        >>> classifier.predict(torch.tensor([[4.0, 4.0], [0.0, 1.0]]))
        ['fox', 'cat']
    """

    examples_type = ClassExamples
    rule_type = ClassRule

    def __init__(
        self,
        encoder: nn.Module | None = None,
        *,
        scale: float | Tensor | None = None,
        normalize: bool | None = None,
        head: str = "prototypes",
    ) -> None:
        super().__init__(encoder)
        contract = encoders.Contract() if encoder is None else encoders.contract_of(encoder)
        if scale is None:
            scale = contract.scale if head == "prototypes" else 1.0
        check_scale(scale)
        self.scale = scale
        self._normalize = contract.normalize if normalize is None else bool(normalize)
        self._method = Method(head)

    @classmethod
    def for_encoder(cls, encoder: nn.Module | None, method: Method) -> Self:
        """Make a classifier as :func:`fewshot.fit` does. It learns from the labels' names too.

        :meta private:
        """
        classifier = cls(
            encoder, scale=_KERNEL_RIDGE_SCALE if method.head == "kernel_ridge" else None
        )
        can_use_names = kind_of(classifier.preprocess) is TEXTS or method.head == "kernel_ridge"
        classifier._method = replace(method, use_label_names=can_use_names)
        return classifier

    # What it has learned.

    @property
    def classes(self) -> list[Any]:
        """The sorted labels. The columns of all results are in this order."""
        return list(self.examples.classes)

    @property
    def prototypes(self) -> Tensor:
        """The ``(N, D)`` class means. You may change them, or assign an ``nn.Parameter``."""
        return self.examples.prototypes

    @property
    def counts(self) -> Tensor:
        """The ``(N,)`` numbers of examples per class."""
        return self.examples.counts

    @property
    def head(self) -> str:
        """The name of the head."""
        return self._method.head

    @property
    def normalize(self) -> bool:
        """Whether each embedding is scaled to length 1."""
        return self._normalize

    @property
    def chosen_encoder(self) -> str | None:
        """The name of the encoder, if :func:`fewshot.fit` chose it from the examples."""
        return self._method.chosen_encoder

    @property
    def calibration(self) -> Calibration | None:
        """The result of :meth:`calibrate`, or ``None``."""
        rule = None if self._state is None else self._state.rule
        if rule is None or rule.scale is None or rule.threshold is None or rule.keep is None:
            return None
        factors = zip(rule.classes, rule.class_factors or [], strict=False)
        wider = tuple((label, factor) for label, factor in factors if factor != 1)
        return Calibration(rule.scale, rule.threshold, rule.keep, wider)

    @property
    def precision_target(self) -> "PrecisionTarget | None":
        """The result of :meth:`calibrate` with a ``precision``. Set it to ``None`` to drop it."""
        from fewshot.classifiers._precision import PrecisionTarget

        return None if self._state is None else PrecisionTarget.of(self._state.rule)

    @precision_target.setter
    def precision_target(self, target: None) -> None:
        if target is not None:
            raise TypeError("to set a precision target, call calibrate with a precision")
        with self._changing():
            state = self.get_state()
            rule = replace(state.rule, min_probability=0.0, target=None)
            self._revise(state, rule, **keep_checked(Examples()))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "prototypes":
            super().__setattr__(name, value)
            return
        with self._changing():
            state = self.get_state()
            self._revise(state, state.rule, prototypes=value)

    # Learning.

    def fit(
        self,
        inputs: object,
        labels: object = None,
        *,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Self:
        """Replace all classes, and drop any calibration. If fitting fails, nothing changes."""
        with self._changing():
            known = self._start_examples()
            items = self._open_examples(known, inputs, labels)
            loader = self._load(items, batch_size, progress, collate_fn)
            self._learn(self._add_all(known, loader), None)
        return self

    def partial_fit(
        self,
        inputs: object,
        labels: object = None,
        *,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Self:
        """Add examples or classes, as if :meth:`fit` and any :meth:`calibrate` had seen them."""
        with self._changing() as earlier_rule:
            known = self.examples
            items = self._open_examples(known, inputs, labels)
            loader = self._load(items, batch_size, progress, collate_fn)
            self._learn(self._add_all(known, loader), earlier_rule)
        return self

    def add(
        self,
        examples: object = None,
        labels: object = None,
        *,
        classes: Sequence[str] = (),
        keep: float | None = None,
        relabel: bool = False,
        progress: bool = False,
    ) -> Self:
        """Add new examples and calibrate, as :func:`fewshot.fitting.add` does."""
        with self._changing() as earlier_rule:
            wanted = replace(earlier_rule or ClassRule([], None), keep=self._choose_keep(keep))
            learned = self.examples
            if examples is not None or len(classes) == 0:
                learned = self._add_new(learned, examples, labels, relabel, progress)
            if len(classes) > 0:
                learned = self._find_widths(learned).with_names(classes)
            self._learn(learned, wanted)
        return self

    def _find_widths(self, known: ClassExamples) -> ClassExamples:
        """Embed a blank item, if no example has shown yet what the embeddings look like."""
        if known.widths:
            return known
        if self._kind is None or self._kind.blank is None:
            raise ValueError("only texts and images can be classified by names; give examples")
        loader = self._load(Items([self._kind.blank], self._kind, labels=[""]))
        ((_, blank),) = self._read_examples(known, loader)
        no_rows: dict[str, Any] = {"embeddings": blank.embed_nothing(), "owners": blank.owners[:0]}
        shapes: dict[str, Any] = {"widths": blank.widths, "input_shape": blank.input_shape}
        return replace(known, counts=blank.owners[:0], **no_rows, **shapes)

    def forget(self, label: object) -> Self:
        """Remove a class and its examples."""
        with self._changing() as earlier_rule:
            (plain_label,) = plain_labels([label])
            remaining = self.get_state().examples.without_class(plain_label)
            if remaining.classes:
                self._learn(remaining, earlier_rule)
            else:
                self._swap(None)
        return self

    def calibrate(
        self,
        inputs: object = None,
        labels: object = None,
        *,
        keep: float | None = None,
        outsiders: object = None,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
        precision: float | None = None,
    ) -> Self:
        """Fit the scale of the probabilities, and the threshold that ``reject=True`` uses.

        ``inputs`` are examples of known classes that were not fitted. Without them, the fitted
        examples are left out in turn. The model keeps the embeddings of up to 2,000 of the inputs,
        and calibrates in the same way again whenever the examples change.

        ``keep`` is the share of inputs from known classes that should be accepted. By default it
        stays what it was, which is 0.95 at first. ``outsiders`` are inputs that belong to no class.
        If you pass them, the threshold is the one that best separates them from known inputs.

        With a ``precision`` such as 0.95, ``reject=True`` also withholds unsure answers, so that
        this share of the given answers is right. ``inputs`` must then be a random sample of real
        inputs, with checked labels. The model keeps their embeddings, and sets the target again
        whenever the examples change. A later call without a ``precision`` sets it again too.
        """
        with self._changing():
            state = self.get_state()
            if untaught := state.examples.untaught:
                raise ValueError(f"the class {untaught[0]!r} needs an example before calibration")
            keep = self._choose_keep(keep)
            far = None
            if outsiders is not None:
                # Unlike a text to answer, a string here is the name of a file.
                outsiders = Path(outsiders) if isinstance(outsiders, str) else outsiders
                items = self.open_inputs(outsiders)
                if items.names is not None:  # A blank line is no outsider.
                    items = items.select([i for i, name in enumerate(items.names) if name])
                far = self.distances(items, progress=progress, collate_fn=collate_fn)
            given = None
            if inputs is not None:
                items = self._open_labelled(state.examples, inputs, labels)
                loader = self._load(items, batch_size, progress, collate_fn)
                given = Examples().extended(self._read_checked(state.examples, loader))
            if precision is None:
                self._set_threshold(state, given, keep, far)
            else:
                self._set_precision_target(state, given or Examples(), precision, keep, far)
        return self

    def _choose_keep(self, keep: float | None) -> float:
        if keep is not None:
            check_share("keep", keep, DEFAULT_KEEP)
            return float(keep)
        earlier_keep = None if self._state is None else self._state.rule.keep
        return earlier_keep or DEFAULT_KEEP

    def _set_threshold(
        self, state: _State, given: Examples | None, keep: float, outsiders: Tensor | None
    ) -> None:
        """Calibrate on the given inputs, or else on the left-out examples."""
        earlier = state.rule
        rule = fit_rule(
            state.scorer,
            left_out_batches(state.scorer) if given is None else measure_new(state.scorer, given),
            keep,
            per_class=self._method.balanced,
            equal_classes=self._method.balanced and given is None,
            outsiders=outsiders,
            scale=None if earlier.target is None else earlier.scale,
        )
        if earlier.target is not None:
            from fewshot.classifiers._precision import fit_cut_again

            rule = fit_cut_again(state.scorer, earlier, rule)
        # The inputs of a precision target stay. Any others give way to the given ones.
        if earlier.target is None and (given or state.examples.checked_labels):
            self._revise(state, rule, **keep_checked(given or Examples(), MAX_KEPT_FOR_THRESHOLD))
        else:
            self._swap(replace(state, rule=rule))

    def _set_precision_target(
        self,
        state: _State,
        given: Examples,
        precision: float,
        keep: float,
        outsiders: Tensor | None,
    ) -> None:
        from fewshot.classifiers._precision import fit_rule_for_precision, measure_checked
        from fewshot.classifiers._report import warn_of_unknown_labels

        check_share("precision", precision, 0.95)
        distances, labels = measure_checked(state.scorer, given)
        warn_of_unknown_labels(labels, state.examples.classes)
        rule = fit_rule_for_precision(
            state.scorer,
            distances,
            labels,
            float(precision),
            keep,
            per_class=self._method.balanced,
            outsiders=outsiders,
        )
        self._revise(state, rule, **keep_checked(given))

    def _revise(self, state: _State, rule: ClassRule, **changes: Any) -> None:
        """Swap in another rule, and changes to the examples that need no new solution."""
        examples = replace(state.examples, **changes)
        self._swap(State(examples, self._build_scorer(examples, state.scorer.solution), rule))

    # Predicting.

    def forward(self, inputs: object) -> Tensor:
        """Return the ``(B, N)`` logits of one batch, with gradients and in the current mode."""
        state = self.get_state()
        distances = state.scorer.distances(self.embed_batch(state.examples, inputs))
        return self._to_logits(state, distances)

    def predict(
        self,
        inputs: object,
        *,
        reject: bool = False,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Any:
        """Return ``(B,)`` labels, as an int64 tensor for integers and as a list for strings.

        With ``reject=True`` the result is always a list. It holds ``None`` for an input that is
        too far from every class, or too unsure for the precision target. Rejecting needs
        :meth:`calibrate` first.
        """
        state = self.get_state()
        rule = state.rule.with_rejection(reject)
        loader = self._load(inputs, batch_size, progress, collate_fn)
        if reject:
            columns = self._decide_all(state, rule, loader)
        else:  # The nearest class needs neither the probabilities nor a copy on the CPU.
            columns = self._gather(
                state, loader, lambda rows: state.scorer.distances(rows).argmin(1)
            )
        if isinstance(rule.classes[0], int) and not reject:
            return torch.tensor(rule.classes, device=columns.device)[columns]
        return rule.name_classes(columns.tolist())

    def predict_proba(
        self,
        inputs: object,
        *,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Tensor:
        """Return ``(B, N)`` probabilities. They assume that each input is of a known class."""
        loader = self._load(inputs, batch_size, progress, collate_fn)
        return self._measure_all(self.get_state(), loader, "probabilities")

    def distances(
        self,
        inputs: object,
        *,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Tensor:
        """Return the ``(B, N)`` squared distances to the classes."""
        state = self.get_state()
        loader = self._load(inputs, batch_size, progress, collate_fn)
        return self._gather(state, loader, state.scorer.distances)

    def answers(
        self,
        inputs: object,
        *,
        reject: bool = False,
        batch_size: int | None = None,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> Iterator[Answer]:
        """Yield an :class:`Answer` for each input, as ``fewshot predict`` does.

        A broken file gets an answer with an ``error``, and does not stop the others. A list of
        paths may also hold folders and tables.
        """
        state = self.get_state()
        rule = state.rule.with_rejection(reject)
        return self._answer_all(state, rule, inputs, progress, batch_size, collate_fn)

    def _answer_batch(
        self,
        state: _State,
        rule: ClassRule,
        batch: Batch,
        embeddings: Tensor,
        names: Sequence[str | None],
    ) -> list[Answer]:
        """Also name the nearest example of each input's nearest class."""
        answers = super()._answer_batch(state, rule, batch, embeddings, names)
        examples = state.examples
        if not answers or not any(examples.sources):
            return answers
        nearest = [each.runner_up if each.label is None else each.label for each in answers]
        rows = state.scorer.find_nearest_rows(embeddings, examples.find_columns(nearest))
        pairs = zip(answers, examples.owners[rows].tolist(), strict=True)
        return [
            replace(answer, nearest_example=examples.name_at(owner))
            if examples.labels[owner] == label  # A class may have no example.
            else answer
            for (answer, owner), label in zip(pairs, nearest, strict=True)
        ]

    # Testing.

    def score(
        self,
        inputs: object,
        labels: object = None,
        *,
        batch_size: int = 64,
        progress: bool = False,
        collate_fn: CollateFn | None = None,
    ) -> float:
        """Return the accuracy, as a fraction. An input of an unknown class counts as wrong."""
        state = self.get_state()
        items = self._open_labelled(state.examples, inputs, labels)
        loader = self._load(items, batch_size, progress, collate_fn)
        label_reader = LabelReader(items)
        hits: list[bool] = []
        for batch, embeddings, _ in self.embed_all(state.examples, loader):
            truth = label_reader.read(batch, len(embeddings))
            state.examples.check_label_type(truth)
            answers = state.rule.name_classes(state.scorer.distances(embeddings).argmin(1).tolist())
            hits += map(operator.eq, answers, truth)
        label_reader.finish()
        if not hits:
            raise ValueError("there are no examples to score; pass at least one")
        return hits.count(True) / len(hits)

    def report(
        self, inputs: object, labels: object = None, *, progress: bool = False, reject: bool = False
    ) -> "Report":
        """Return the accuracy with its interval, figures for each class, and the mistakes.

        With ``reject=True``, a rejected input is no mistake, but it lowers its class's recall.
        """
        from fewshot.classifiers._report import make_report, warn_of_unknown_labels

        state = self.get_state()
        rule = state.rule.with_rejection(reject)
        items = self._open_labelled(state.examples, inputs, labels)
        report = make_report(self._test(state, rule, items, progress))
        if len(rule.classes) == 1:
            warn(
                "the model has only one class, so every input is given that label and the accuracy "
                "says nothing; judge the model by the inputs that --reject (reject=True) accepts"
            )
        warn_of_unknown_labels(report.classes, rule.classes)
        return report

    def leave_one_out(self) -> dict[Any, float | None]:
        """Estimate each class's accuracy on new inputs, by leaving its examples out in turn.

        The estimate is ``None`` for a class with one example, and for a classifier with one class.
        The prototypes head uses the first 32 examples of each class. After tuning, an example
        counts only if it was held out during cross-validation, or was added later.
        """
        return class_accuracies(self.get_state().scorer)

    def suspects(self) -> list[Suspect]:
        """List the examples that look mislabelled when they are left out, the likeliest first."""
        suspects = find_suspects(self.get_state().scorer, self._kind)
        # If the encoder cannot read a text, the fault is the encoder's and not the label's.
        return [each for each in suspects if not is_unreadable_text(each.text, self.preprocess)]

    # The parts that FittedModel asks for.

    def embed_layers(self, inputs: Any, n_items: int | None) -> list[Tensor]:
        if self.head == "kernel_ridge":
            layers = encoders.embed_layers(self.encoder, inputs, n_items)
        else:
            layers = [at_least_float32(encode(self.encoder, inputs, n_items))]
        return [l2_normalize(layer) for layer in layers] if self.normalize else layers

    def _with_names(self, examples: ClassExamples) -> ClassExamples:
        if not self._method.use_label_names:
            return examples
        # The kernel and the names are imported late, so that plain prototypes need neither.
        from fewshot.classifiers._label_names import with_picture_names

        return with_picture_names(examples, self.encoder)

    def _standardizes(self, examples: ClassExamples) -> bool:
        if self.encoder is not None or self.head == "prototypes":
            return self.encoder is not None and super()._standardizes(examples)
        from fewshot.classifiers._solving import prefers_own_units

        return not prefers_own_units(examples.embeddings, examples.labels)

    def solve(self, examples: ClassExamples) -> ClassScorer:
        if self.head == "prototypes" and not self._method.use_label_names:
            return PrototypeScorer(examples, {})
        from fewshot.classifiers._solving import solve_classes

        return solve_classes(
            examples, self._method, self._kind, partial(self.embed_batch, examples)
        )

    def _build_scorer(self, examples: ClassExamples, solution: Solution) -> ClassScorer:
        if self.head == "prototypes":
            return PrototypeScorer(examples, solution)
        from fewshot.classifiers._solving import rebuild_kernel_scorer

        return rebuild_kernel_scorer(examples, solution)

    def _make_rule(
        self, examples: ClassExamples, scorer: ClassScorer, earlier: ClassRule | None
    ) -> ClassRule:
        """Calibrate as before. A precision target that is now out of reach is withdrawn."""
        if earlier is None or earlier.keep is None:
            return ClassRule(examples.classes, None)
        rule = ClassRule(examples.classes, None, keep=earlier.keep)
        if examples.untaught:  # Nothing shows how the inputs of those classes are treated.
            return replace(rule, target=earlier.target and earlier.target | {"is_stale": True})
        if earlier.target is not None:
            from fewshot.classifiers._precision import fit_target_again

            if renewed := fit_target_again(scorer, earlier, per_class=self._method.balanced):
                return renewed
            rule = replace(rule, target=earlier.target | {"is_stale": True})
        batches = iter(measure_again(scorer))
        first = next(batches, None)
        if first is None:  # No input is kept, and no example can be left out.
            return rule
        fitted = fit_rule(
            scorer,
            chain([first], batches),
            earlier.keep,
            per_class=self._method.balanced,
            equal_classes=self._method.balanced and not examples.checked_labels,
        )
        return replace(fitted, target=rule.target)

    def measure(self, state: _State, embeddings: Tensor) -> dict[str, Tensor]:
        distances = state.scorer.distances(embeddings)
        probabilities = self._to_logits(state, distances).softmax(1)
        return {"probabilities": probabilities, "distances": distances}

    def _to_logits(self, state: _State, distances: Tensor) -> Tensor:
        scale = self.scale if state.rule.scale is None else state.rule.scale
        return -scale * distances

    def summarize(self) -> list[str | Table]:
        from fewshot.classifiers._summary import summarize_classifier

        state = self.get_state()
        return summarize_classifier(
            state.scorer, state.rule, self._kind, self.suspects(), self.chosen_encoder
        )

    def get_state(self) -> _State:
        state = super().get_state()
        if self.head != "prototypes":
            return state
        # Users edit and train the prototypes in place. This scorer costs no more to build than
        # one prediction, so each call gets a new one.
        return State(
            state.examples, PrototypeScorer(state.examples, state.scorer.solution), state.rule
        )

    def _start_examples(self) -> ClassExamples:
        return ClassExamples(keeps_all=self.head == "kernel_ridge")

    def _swap(self, state: _State | None) -> None:
        super()._swap(state)
        self._parameters.pop("prototypes", None)
        if state is not None and isinstance(state.examples.prototypes, nn.Parameter):
            self._parameters["prototypes"] = state.examples.prototypes

    def _describe_settings(self) -> dict[str, Any]:
        scale = self.scale.item() if isinstance(self.scale, Tensor) else self.scale
        return {"scale": float(scale), "normalize": self.normalize, "method": asdict(self._method)}

    def _restore_settings(self, settings: Mapping[str, Any]) -> None:
        self._method = Method(**settings["method"])
        self._normalize = settings["normalize"]
        if not isinstance(self.scale, nn.Parameter):
            self.scale = settings["scale"]

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(self.scale, nn.Parameter):
            state_dict.pop(f"{prefix}scale", None)  # The settings have its value too.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
