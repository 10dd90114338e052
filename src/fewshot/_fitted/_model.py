"""The base of every kind of model. It opens inputs, embeds, answers, changes and stores itself."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor, nn
from typing_extensions import Self

from fewshot import encoders
from fewshot._core import check_finite, device_of, in_mode, input_column
from fewshot._data import (
    Batch,
    CollateFn,
    Items,
    LabelReader,
    Loader,
    batch_size_for,
    check_readable,
    flatten_labels,
    open_examples,
    open_items,
    preprocess_of,
    require_kind,
)
from fewshot._display import Table
from fewshot._fitted._examples import Examples, Source, with_pixels
from fewshot._fitted._scorer import Solution, solving
from fewshot._fitted._state import ChangeLock, E, R, S, State
from fewshot._media import (
    IMAGES,
    Kind,
    Preparation,
    Preprocess,
    UnreadableFile,
    are_paths,
    describe_preparation,
    is_frame,
    kind_of,
    rebuild_preparation,
    refuse_bare_text,
)
from fewshot._rules import Outputs, Rule
from fewshot._validation import PathLike

MODELS: dict[str, type["FittedModel[Any, Any, Any]"]] = {}  # The class of each kind of model.

_SOLUTION = "solution."  # In a state_dict, the names of a solution's tensors start with this.
_VALUES = "_extra_state"  # This entry of a state_dict holds the plain values, as JSON bytes.


class FittedModel(nn.Module, ABC, Generic[E, S, R]):
    """An encoder, with the examples that it has embedded, a scorer and a rule.

    A kind of model sets the class attributes, and implements the abstract methods. Its own public
    methods, such as ``predict``, are built from the helpers here.

    Attributes:
        encoder: The module that embeds the inputs, or ``None`` if they are embeddings already.
    """

    examples_type: ClassVar[type[Any]] = Examples
    rule_type: ClassVar[type[Rule]]
    needs_labels: ClassVar[bool] = True  # Whether the examples have labels.
    multi_label: ClassVar[bool] = False  # Whether an example has any number of them.

    _device_marker: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MODELS.setdefault(cls.rule_type.kind, cls)

    def __init__(self, encoder: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module | None):
            raise TypeError(
                f"encoder must be an nn.Module, got {encoder!r}; "
                "for a model id or a folder, use fewshot.encoders.load_encoder"
            )
        self.encoder = encoder
        self._state: State[E, S, R] | None = None
        self._changes = ChangeLock()
        # If the encoder has no tensors, this buffer remembers the model's device.
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    # What a kind of model defines.

    @abstractmethod
    def embed_layers(self, inputs: Any, n_items: int | None) -> list[Tensor]:
        """Embed one batch, as one tensor for each layer. They are joined along the last axis.

        :meta private:
        """

    @abstractmethod
    def solve(self, examples: E) -> S:
        """Do the slow part of fitting.

        :meta private:
        """

    @abstractmethod
    def _build_scorer(self, examples: E, solution: Solution) -> S:
        """Return the scorer that :meth:`solve` gave, from its stored solution."""

    @abstractmethod
    def _make_rule(self, examples: E, scorer: S, earlier: R | None) -> R:
        """Return the rule for a new scorer, with whatever the earlier rule was asked to achieve."""

    @abstractmethod
    def summarize(self) -> list[str | Table]:
        """Return the lines and tables that ``fewshot fit`` prints.

        :meta private:
        """

    def measure(self, state: State[E, S, R], embeddings: Tensor) -> dict[str, Tensor]:
        """Return the outputs from which the rule decides. These are also the outputs of an export.

        :meta private:
        """
        return state.scorer.score(embeddings)

    def _with_names(self, examples: E) -> E:
        """Return the examples with what the model needs to know of their classes' names."""
        return examples

    def _standardizes(self, examples: E) -> bool:
        """Return whether the columns of a data frame should count equally, whatever their units."""
        return self.encoder is None or isinstance(self.encoder, encoders.ScaledColumns)

    def _describe_settings(self) -> dict[str, Any]:
        """Return the model's own settings as plain values, for storing."""
        return {}

    def _restore_settings(self, settings: Mapping[str, Any]) -> None:
        """Take on the result of :meth:`_describe_settings`."""

    # The state.

    def get_state(self) -> State[E, S, R]:
        """Return what the model has learned, on the device that the encoder is on now.

        :meta private:
        """
        state = self._state
        if state is None:
            raise ValueError("the model is not fitted yet; give it some examples first")
        device = self._find_device()
        if state.examples.embeddings.device == device:
            return state
        with self._changes.lock:  # The encoder was moved without the model.
            self._convert_state(lambda tensor: tensor.to(device))
        return self._state or state

    @property
    def examples(self) -> E:
        """The record of the examples. It is empty if the model is not fitted.

        :meta private:
        """
        return self._start_examples() if self._state is None else self.get_state().examples

    @property
    def rule(self) -> R:
        """The rule that turns scores into answers.

        :meta private:
        """
        return self.get_state().rule

    @property
    def preprocess(self) -> Preparation | None:
        """How the model prepares files or texts, or ``None`` if it takes only tensors."""
        return preprocess_of(self.encoder)

    @property
    def text_columns(self) -> Sequence[str]:
        """The columns that the model reads from a table, if they were named when it was fitted."""
        return self.examples.text_columns

    @property
    def _kind(self) -> Kind | None:
        return kind_of(self.preprocess)

    def _start_examples(self) -> E:
        return self.examples_type()

    def _find_device(self) -> torch.device:
        encoder_device = None if self.encoder is None else device_of(self.encoder)
        return encoder_device or self._device_marker.device

    def _swap(self, state: State[E, S, R] | None) -> None:
        self._state = state

    def _convert_state(self, convert: Callable[[Tensor], Tensor]) -> None:
        state = self._state
        if state is not None:
            with solving(self._find_device()):
                examples = state.examples.converted(convert)
                solution = {name: convert(each) for name, each in state.scorer.solution.items()}
                self._swap(State(examples, self._build_scorer(examples, solution), state.rule))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the model. What it has learned is never cast to half precision.

        The terms of a solution nearly cancel, so 16 bits would change the answers.
        """

        def convert(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):  # The module has converted it in place.
                return tensor
            converted = fn(tensor)
            return converted if converted.element_size() >= 4 else tensor.to(converted.device)

        with self._changes.lock:
            super()._apply(fn, recurse)
            self._convert_state(convert)
        return self

    # Changing.

    def add(
        self,
        examples: object,
        labels: object = None,
        *,
        relabel: bool = False,
        progress: bool = False,
    ) -> Self:
        """Learn more examples, as :func:`fewshot.fitting.add` does."""
        with self._changing() as earlier_rule:
            learned = self._add_new(self.examples, examples, labels, relabel, progress)
            self._learn(learned, earlier_rule)
        return self

    def remove(self, examples: PathLike | Sequence[PathLike]) -> Self:
        """Remove examples, as :func:`fewshot.fitting.remove` does."""
        from fewshot._fitted._lookup import find_examples

        given = [examples] if isinstance(examples, str | os.PathLike) else examples
        with self._changing() as earlier_rule:
            known = self.get_state().examples
            remaining = known.without(find_examples(known, given, require_kind(self._kind)))
            if not remaining.classes:
                raise ValueError(
                    "removing these would leave no example that has a label; delete the model "
                    "instead"
                )
            self._learn(remaining, earlier_rule)
        return self

    def refit(self, examples: E) -> None:
        """Learn from another record of examples, which this model's encoder has embedded.

        :meta private:
        """
        with self._changing() as earlier_rule:
            self._learn(examples, earlier_rule)

    @contextmanager
    def _changing(self) -> Iterator[R | None]:
        """Wait for any other change to end, and yield the rule that the model has then."""
        with self._changes.lock, torch.inference_mode(False), torch.no_grad():
            yield None if self._state is None else self._state.rule

    def _learn(self, examples: E, earlier_rule: R | None) -> None:
        """Build a whole new state from the examples, and swap it in."""
        if not examples.widths:
            raise ValueError("there are no examples to fit; pass at least one")
        with in_mode(self.encoder, training=False), solving(self._find_device()):
            if examples.feature_columns:
                examples = replace(examples, are_standardized=self._standardizes(examples))
            examples = self._with_names(examples)
            scorer = self.solve(examples)
            rule = self._make_rule(examples, scorer, earlier_rule)
        self._swap(State(examples, scorer, rule))

    def _add_new(
        self, known: E, source: object, labels: object, relabel: bool, progress: bool
    ) -> E:
        """Return some examples together with those of the given ones that are no copies."""
        from fewshot._fitted._copies import CopyFinder

        items = self._open_examples(known, source, labels)
        finder = CopyFinder(known, relabel)
        new_items, sources = finder.drop_copies(items)
        examples = finder.update(known.expecting(new_items))
        loader = self._load(new_items, progress=progress)
        batches = self._read_examples(known, loader, sources, hash_pixels=True)
        try:
            examples = examples.extended(finder.drop_seen_pictures(new) for _, new in batches)
        except UnreadableFile:
            if items.names and self.preprocess and new_items.count != items.count:
                check_readable(items.names, self.preprocess)  # This names the broken copies too.
            raise
        return finder.finish(examples)

    def _add_all(self, known: E, loader: Loader) -> E:
        """Return some examples together with all of the loader's items."""
        examples = known.expecting(loader.items)
        batches = self._read_examples(known, loader, self._identify(loader))
        return examples.extended(new for _, new in batches)

    # Opening and embedding.

    def _open_examples(self, known: E, source: object, labels: object) -> Items:
        """Open items to learn from."""
        items = self._open_labelled(known, source, labels, to_learn=True)
        has_no_device = self.encoder is None or device_of(self.encoder) is None
        is_on_gpu = isinstance(items.data, Tensor) and not items.data.is_cpu
        if has_no_device and is_on_gpu and not known.widths:
            # The first examples then decide where the model computes.
            self._device_marker = self._device_marker.to(items.data.device)
        return items

    def _open_labelled(
        self, known: E, source: object, labels: object, to_learn: bool = False
    ) -> Items:
        """Open labelled items. A table is read in the same way as that of the first examples."""
        is_first_frame = is_frame(source) and not known.widths
        items = open_examples(
            source,
            labels,
            self._kind,
            detect=is_first_frame and self.encoder is None,
            text_columns=known.text_columns,
            feature_columns=known.feature_columns,
            classes=known.label_columns or known.classes,
            multi_label=self.multi_label,
            label_separator=known.label_separator,
            to_learn=to_learn,
        )
        known.check_numbering(items)
        items = items.with_labels_like(known.classes)
        if items.places and not to_learn:
            from fewshot._fitted._copies import check_spellings

            check_spellings(items, known.classes)
        return items

    def open_inputs(self, inputs: object) -> Items:
        """Open items without labels. A table is read in the same way as that of the examples.

        :meta private:
        """
        refuse_bare_text(inputs, self._kind)
        known = self.examples
        return open_items(
            inputs,
            self._kind,
            text_columns=known.text_columns,
            feature_columns=known.feature_columns,
        )

    def _load(
        self,
        inputs: object,
        batch_size: int | None = None,
        progress: bool | str = False,
        collate_fn: CollateFn | None = None,
    ) -> Loader:
        items = self.open_inputs(inputs)
        if batch_size is None:
            batch_size = batch_size_for(self.encoder)
        return Loader(items, self.encoder, batch_size, collate_fn, progress)

    def _identify(self, loader: Loader) -> list[Source] | None:
        names = loader.names
        return None if names is None else [Source.of(name, self._kind) for name in names]

    def embed_batch(self, known: E, inputs: Any, n_items: int | None = None) -> Tensor:
        """Embed one batch, with gradients and in the current mode.

        :meta private:
        """
        return self._embed_with_widths(known, inputs, n_items)[0]

    def _embed_with_widths(
        self, known: E, inputs: Any, n_items: int | None
    ) -> tuple[Tensor, list[int]]:
        self._check_inputs(known, inputs)
        layers = self.embed_layers(inputs, n_items)
        embeddings = torch.cat(layers, -1) if len(layers) > 1 else layers[0]
        if known.widths and embeddings.shape[-1] != sum(known.widths):
            raise ValueError(
                f"the embeddings have D = {embeddings.shape[-1]}, but those of the examples have "
                f"D = {sum(known.widths)}; pass inputs of the size that fit saw"
            )
        return embeddings, [layer.shape[-1] for layer in layers]

    def _check_inputs(self, known: E, inputs: object) -> None:
        _check_batch_axis(inputs, known.input_shape)

    def embed_all(
        self, known: E, loader: Loader, skip_unreadable: bool = False
    ) -> Iterator[tuple[Batch, Tensor, list[int]]]:
        """Yield each batch with its checked embeddings and their widths, computed in eval mode.

        :meta private:
        """
        _check_batch_axis(loader.items.data, known.input_shape)
        for batch in loader.batches(self._find_device(), skip_unreadable=skip_unreadable):
            if batch.inputs is None:  # No file of this batch was readable.
                yield batch, known.embed_nothing(), list(known.widths)
                continue
            if self.encoder is None or not self.needs_labels:
                batch.inputs = input_column(batch.inputs)
            # The caller's code runs between the batches, so the modes are restored each time.
            with in_mode(self.encoder, training=False):
                embeddings, widths = self._embed_with_widths(known, batch.inputs, batch.size)
            check_finite(embeddings)
            yield batch, embeddings.detach(), widths

    def _read_examples(
        self,
        known: E,
        loader: Loader,
        sources: Sequence[Source] | None = None,
        hash_pixels: bool = False,
    ) -> Iterator[tuple[Batch, Examples]]:
        """Yield each batch of labelled items, and the same as a record of examples."""
        label_reader = LabelReader(loader.items)
        has_labels = self.needs_labels or loader.items.labels is not None
        are_pictures = self._kind is IMAGES or not self.needs_labels
        for batch, embeddings, widths in self.embed_all(known, loader):
            n_items = len(embeddings)
            labels: list[Any] = [()] * n_items
            if has_labels:
                labels = label_reader.read(batch, n_items)
                known.check_label_type(labels)
            batch_sources: list[Source | None] = [None] * n_items
            if sources is not None:
                batch_sources = [sources[position] for position in batch.positions]
            input_shape = None
            if isinstance(batch.inputs, Tensor):
                input_shape = list(batch.inputs.shape[1:])
                if hash_pixels and are_pictures:
                    batch_sources = list(map(with_pixels, batch_sources, batch.inputs))
            new = Examples(
                embeddings=embeddings,
                owners=torch.arange(n_items, device=embeddings.device),
                labels=labels,
                sources=batch_sources,
                widths=widths,
                input_shape=input_shape,
            )
            if not known.widths:  # The later batches are checked against the first one.
                classes = list(flatten_labels(labels))
                known = replace(known, widths=widths, input_shape=input_shape, classes=classes)
            yield batch, new
        label_reader.finish()

    def _read_checked(self, known: E, loader: Loader) -> Iterator[Examples]:
        """Yield labelled items that are not learned from, in a form that shows any own example."""
        has_sources = any(known.sources)
        sources = self._identify(loader) if has_sources else None
        return (new for _, new in self._read_examples(known, loader, sources, has_sources))

    # Answering.

    def _measure_all(self, state: State[E, S, R], loader: Loader, output: str) -> Tensor:
        """Return one of the outputs for all items."""
        return self._gather(state, loader, lambda rows: self.measure(state, rows)[output])

    def _decide_all(self, state: State[E, S, R], rule: R, loader: Loader) -> Tensor:
        """Return the rule's decisions on all items. The scores are never all in memory at once."""

        def decide(embeddings: Tensor) -> Tensor:
            decisions = rule.decide(self.measure_for_rule(state, embeddings))
            return torch.from_numpy(decisions).to(embeddings.device)

        return self._gather(state, loader, decide)

    def _gather(
        self, state: State[E, S, R], loader: Loader, convert: Callable[[Tensor], Tensor]
    ) -> Tensor:
        loader.check_order()
        batches = self.embed_all(state.examples, loader)
        with torch.no_grad():
            result = loader.gather(convert(embeddings) for _, embeddings, _ in batches)
            return convert(state.examples.embed_nothing()) if result is None else result

    def measure_for_rule(self, state: State[E, S, R], embeddings: Tensor) -> Outputs:
        """Return the outputs as NumPy arrays.

        :meta private:
        """
        outputs = self.measure(state, embeddings)
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    def answers(self, inputs: object, *, progress: bool = False) -> Iterator[Any]:
        """Yield an answer for each input, as ``fewshot predict`` does.

        A broken file gets an answer with an ``error``, and does not stop the others. A list of
        paths may also hold folders and tables.
        """
        state = self.get_state()
        return self._answer_all(state, state.rule, inputs, progress)

    def _answer_batch(
        self,
        state: State[E, S, R],
        rule: R,
        batch: Batch,
        embeddings: Tensor,
        names: Sequence[str | None],
    ) -> list[Any]:
        return rule.answer(self.measure_for_rule(state, embeddings), names, self._kind)

    def _answer_all(
        self,
        state: State[E, S, R],
        rule: R,
        inputs: object,
        progress: bool,
        batch_size: int | None = None,
        collate_fn: CollateFn | None = None,
    ) -> Iterator[Any]:
        """Return an iterator over the answers for all items, whether they are readable or not."""
        if self._kind is not None and self._kind.are_files and are_paths(inputs):
            from fewshot._sources import expand_paths

            inputs = expand_paths(inputs, self._kind)
        loader = self._load(inputs, batch_size, "predicting" if progress else False, collate_fn)
        loader.check_order()

        def yield_answers() -> Iterator[Any]:
            for batch, embeddings, _ in self.embed_all(state.examples, loader, True):
                names = loader.names_in(batch, len(embeddings))
                answers = self._answer_batch(state, rule, batch, embeddings, names)
                for result in batch.insert_errors(answers):
                    is_error = isinstance(result, UnreadableFile)
                    yield rule.answer_with_error(result) if is_error else result

        return yield_answers()

    def _test(
        self, state: State[E, S, R], rule: R, items: Items, progress: bool, keep_own: bool = False
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each item's true label with its answer. By default, examples are left out."""
        loader = self._load(items, progress=progress)
        for batch, new, does_count in self._read_test(state.examples, loader, keep_own):
            names = loader.names_in(batch, len(new.labels))
            answers = self._answer_batch(state, rule, batch, new.embeddings, names)
            yield from compress(zip(new.labels, answers, strict=True), does_count)

    def _read_test(
        self, known: E, loader: Loader, keep_own: bool = False
    ) -> Iterator[tuple[Batch, Examples, list[bool]]]:
        """Like :meth:`_read_examples`, but also mark the items that are not examples."""
        from fewshot._fitted._copies import OwnExampleFilter

        own = OwnExampleFilter(Examples() if keep_own else known)
        sources = self._identify(loader) if own.digests else None
        for batch, new in self._read_examples(known, loader, sources, bool(own.digests)):
            yield batch, new, own.mark_new(new, loader.names_in(batch, len(new.labels)))
        own.finish()

    # Storing. A file and a state_dict hold the same tensors and the same plain values.

    def save(self, path: PathLike) -> None:
        """Write a file with all that the model has learned, its encoder and its preprocessing.

        The file holds no text and no path. Those go into a private list beside it, such as
        ``model.examples.csv`` for ``model.pt``. The model answers the same without that list.
        """
        from fewshot import _storage
        from fewshot._fitted._example_list import write_example_list

        state = self.get_state()
        tensors, values = self._describe(state)
        content: dict[str, Any] = {
            "encoder": None,
            "contract": {},
            "tensors": tensors,
            "values": json.dumps(values),
        }
        if self.encoder is not None:
            contract = vars(encoders.contract_of(self.encoder))
            content["encoder"] = encoders.pack(self.encoder)
            content["contract"] = {
                name: contract[name] for name in ("scale", "normalize", "widths")
            }
        _storage.check_writable(path)
        # The list comes first, so that a crash between the two writes loses no name.
        write_example_list(path, state.examples, self._kind)
        _storage.save(path, self.rule_type.kind, content)

    @classmethod
    def load(cls, path: PathLike, encoder: nn.Module | None = None) -> Self:
        """Read a file from :meth:`save`. This needs no network, and runs no code from the file.

        The model is in eval mode. A built-in encoder is rebuilt on the CPU. For any other encoder,
        pass an instance as ``encoder``, and the stored weights are loaded into it.
        """
        from fewshot import _storage
        from fewshot._fitted._example_list import read_example_list

        content = _storage.load(path, cls.rule_type.kind)
        if content["encoder"] is not None:
            encoder = encoders.unpack(content["encoder"], path, encoder)
            encoders.declare(encoder, **content["contract"])
        model = cls(encoder)
        model._restore(content["tensors"], content["values"], partial(read_example_list, path))
        return model.eval()

    def _describe(self, state: State[E, S, R] | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors by name, and the other values, which JSON can hold."""
        values: dict[str, Any] = {"settings": self._describe_settings()}
        if state is None:
            return {}, values
        tensors, values["examples"] = state.examples.without_names().split_fields()
        values["rule"] = state.rule.to_values()
        tensors |= {_SOLUTION + name: tensor for name, tensor in state.scorer.solution.items()}
        return tensors, values

    def _restore(
        self,
        tensors: Mapping[str, Tensor],
        text: str | bytes,
        add_names: Callable[[E], E] | None = None,
    ) -> None:
        values = json.loads(text)
        self._restore_settings(values["settings"])
        if "preprocess" in values and self.encoder is not None:
            encoders.declare(self.encoder, preprocess=rebuild_preparation(values["preprocess"]))
        if "rule" not in values:
            self._swap(None)
            return
        device = self._find_device()
        with self._changes.lock, solving(device):
            own = {name: tensor.to(device) for name, tensor in tensors.items()}
            names = [name for name in own if name.startswith(_SOLUTION)]
            solution = {name.removeprefix(_SOLUTION): own.pop(name) for name in names}
            examples = self.examples_type.from_fields(own, values["examples"])
            if add_names is not None:
                examples = add_names(examples)
            rule: Any = self.rule_type(**values["rule"])
            self._swap(State(examples, self._build_scorer(examples, solution), rule))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        tensors, values = self._describe(self._state)
        if type(self.preprocess) is Preprocess:  # Fitting adapts it to the pictures.
            values["preprocess"] = describe_preparation(self.preprocess)
        # The plain values become a tensor too, because tools such as safetensors take only those.
        content = bytearray(json.dumps(values).encode())
        tensors[_VALUES] = torch.frombuffer(content, dtype=torch.uint8)
        for name, tensor in tensors.items():
            destination[prefix + name] = tensor.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Take the state out of ``state_dict``, whatever its sizes, and load the rest as usual."""
        if prefix + _VALUES in state_dict:
            values = state_dict.pop(prefix + _VALUES).numpy(force=True).tobytes()
            example_tensors, _ = self._start_examples().split_fields()
            tensors: dict[str, Tensor] = {}
            for key in [key for key in state_dict if key.startswith(prefix)]:
                name = key.removeprefix(prefix)
                if name in example_tensors and name in self._parameters:
                    tensors[name] = self.get_parameter(name)  # It is loaded in place, below.
                elif name in example_tensors or name.startswith(_SOLUTION):
                    tensors[name] = state_dict.pop(key).clone()
            self._restore(tensors, values)
        else:
            _metadata, _strict, missing_keys, *_ = args
            missing_keys.append(prefix + _VALUES)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _check_batch_axis(inputs: object, item_shape: list[int] | None) -> None:
    if not isinstance(inputs, Tensor) or item_shape is None:
        return
    # The number of axes is compared first, so that an export does not fix the batch size.
    if inputs.ndim == len(item_shape) and list(inputs.shape) == item_shape:
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}, which is the shape of one item; "
            "add a batch axis with [None]"
        )
