"""Writing a fitted model as an ONNX file. This needs the ``onnx`` extra."""

import copy
import json
import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fewshot import runtime
from fewshot._data import Loader, batch_size_for
from fewshot._fitted import FittedModel, Source, describe_contents
from fewshot._media import (
    Batching,
    Kind,
    Preparation,
    Tokenize,
    UnreadableFile,
    describe_preparation,
    kind_of,
    tile_of,
)
from fewshot._rules import ONNX_VERSION
from fewshot._storage import check_writable, write_atomically
from fewshot._tiles import batch_tiles
from fewshot._validation import PathLike, describe_type, require, warn
from fewshot.encoders import PretrainedEncoder, ScaledColumns

if TYPE_CHECKING:
    import onnx_ir as ir

__all__ = ["Int8Report", "to_onnx"]

_Model = FittedModel[Any, Any, Any]

_MAX_BYTES = 2_000_000_000
_OPSET = 20
_TOLERANCE = 1e-3
# Two neighbouring float32 values of a column may be this many standard deviations apart.
_MAX_STEP_IN_DEVIATIONS = 0.01
# The exporter treats an axis of size 1 as a constant, so the traced batch needs two items.
_N_TRACED_ITEMS = 2
# The embeddings are an output of this name, for measuring. It is left out of the file.
_FEATURES = "features"
# An export in 8 bits is measured on at most this many of the model's examples.
_MAX_CHECKED_TEXTS = 1000
_MAX_CHECKED_FILES = 200
# The peaks of the features inside the encoder are measured on at most this many examples.
_MAX_FOR_PEAKS = 32
_N_FOLDS = 4


@dataclass(frozen=True)
class Int8Report:
    """How an export in 8 bits changed the answers. Printing it gives a sentence.

    Attributes:
        n_checked: The number of the model's examples that were checked. It is 0 if none could be.
        n_changed: How many of them get another answer from the file than from the model.
        n_changed_left_out: The same count when each example is treated as a new input, by leaving
            it out of the model. It is ``None`` if that was not measured.
    """

    n_checked: int
    n_changed: int
    n_changed_left_out: int | None = None

    def __str__(self) -> str:
        if self.n_checked == 0:
            return "The effect of 8 bits on the answers was not measured."
        text = f"In 8 bits, {self.n_changed} of {self.n_checked} examples change their answer."
        if self.n_changed_left_out is not None:
            text += f" Treated as new inputs, {self.n_changed_left_out} of them do."
        return text


@dataclass(frozen=True)
class _Sample:
    """The inputs on which an export is traced, and then checked.

    Attributes:
        items: The inputs in the form that the fitted model takes.
        rows: The row of each of them in the graph's outputs.
        checked: The same inputs in the form that the graph takes, by the names of its inputs.
        traced: A batch of two items in that form.
        dynamic_axes: The names of the leading axes whose size may change from batch to batch.
    """

    items: Sequence[object] | Tensor
    rows: list[int]
    checked: dict[str, Tensor]
    traced: dict[str, Tensor]
    dynamic_axes: tuple[str, ...]


class _Graph(nn.Module):
    """A model as one function of tensors, which gives its outputs and then its embeddings."""

    def __init__(self, model: _Model) -> None:
        super().__init__()
        self.model = model
        self.state = model.get_state()

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> dict[str, Tensor]:
        """With a mask, the inputs are token ids."""
        batch: object = inputs
        if attention_mask is not None:
            batch = {"input_ids": inputs, "attention_mask": attention_mask}
        embeddings = self.model.embed_batch(self.state.examples, batch)
        # Without an encoder these are the inputs, which torch 2.9 would rename after the output.
        return self.model.measure(self.state, embeddings) | {_FEATURES: embeddings.clone()}


def to_onnx(
    classifier: _Model, path: PathLike, *, example: Tensor | None = None, int8: bool = False
) -> Int8Report | None:
    """Write a fitted model as one ONNX file, after checking it against onnxruntime.

    The graph takes a batch of any size, named ``inputs``. For texts, it takes ``input_ids`` and
    ``attention_mask`` instead. It returns ``probabilities`` and squared ``distances``, which are
    both ``(B, N)``. The metadata holds ``classes``, ``threshold`` and ``preprocess`` as JSON, and
    ``preprocess`` includes any tokenizer. If the classifier remembers the text columns of a table,
    the metadata also holds ``text_columns``. :mod:`fewshot.runtime` serves the file.

    The graph of a multi-label classifier returns only ``probabilities``. Its ``threshold`` is the
    probability from which a label is given. The graph of an anomaly detector returns ``(B,)``
    ``scores`` and ``(B, H, W)`` ``heatmaps``. A picture fails if its score is above ``threshold``.
    If ``preprocess`` has a ``tile``, the graph's inputs are the tiles of a picture.

    Args:
        classifier: The classifier to export. It is not changed, because a float32 copy on the CPU
            is exported.
        path: The file to write.
        example: A batch of inputs. It is needed only if the inputs are not floats of the shape
            that ``fit`` saw. With ``int8``, it also stands in for examples that were tensors.
        int8: Whether to store the encoder's weights in 8 bits. That makes the file smaller, and a
            transformer faster. The model's examples are then read again, to count the answers that
            change, and to correct the distances so that rejection keeps its rate.

    Returns:
        With ``int8``, the count of changed answers. Otherwise ``None``.
    """
    check_writable(path)
    _check_dependencies()
    from fewshot._graphs import quantize_encoder

    if not isinstance(classifier, FittedModel):
        raise TypeError(
            f"expected a fitted model, got {describe_type(classifier)}; pass the result of "
            "fewshot.fit, or a model that fewshot.load read from a file that is not ONNX"
        )
    _check_size(classifier)
    _check_resolution(classifier)
    with _default_to_cpu():
        model = copy.deepcopy(classifier).cpu().float().eval()
        for module in model.modules():
            if isinstance(module, PretrainedEncoder):
                module.uses_bfloat16 = False
        exported, sample = _export(model, example)
        if not int8:
            _save(exported, path)
            return None
        quantize_encoder(exported.graph, _measure_peaks(exported, model))
        # Inputs are rounded with one step per batch, so each must be a batch of its own.
        exported.metadata_props["one_at_a_time"] = json.dumps(True)
        _check_finite(exported, sample)
        features = _embed_examples(exported, model)
        n_changed_left_out = _correct_distances(exported, model, features)
        _save(exported, path)
        return _count_changes(model, path, list(features), example, n_changed_left_out)


def _check_resolution(model: _Model) -> None:
    """Refuse measurements whose differences float32 cannot hold, such as close Unix times."""
    if not isinstance(model.encoder, ScaledColumns):
        return
    steps = model.encoder.mean.abs() * torch.finfo(torch.float32).eps / model.encoder.std
    if steps.max() > _MAX_STEP_IN_DEVIATIONS:
        name = model.examples.feature_columns[int(steps.argmax())]
        raise ValueError(
            f"the column {name!r} varies too little for its size, so an export in float32 would "
            "give other answers; subtract a fixed number from that column, and fit again"
        )


def _default_to_cpu() -> AbstractContextManager[object]:
    """Make new tensors on the CPU, where the exported copy is, whatever the default device is."""
    if torch.get_default_device().type == "cpu":
        return nullcontext()  # A device context would slow every call to torch.
    return torch.device("cpu")


def _export(model: _Model, example: Tensor | None) -> tuple["ir.Model", _Sample]:
    """Return the graph in float32, and the sample on which it was checked."""
    from fewshot._graphs import simplify_attention

    kind = kind_of(model.preprocess)
    if kind is not None and kind.export_sample:
        sample = _sample_from_kind(kind, model.preprocess)
    else:
        sample = _sample_from_tensor(example, model.examples.input_shape)
    with torch.no_grad():
        expected = model.measure(model.get_state(), torch.stack(_embed(model, sample.items)))

    preprocess = model.preprocess
    if isinstance(preprocess, Tokenize):
        preprocess = preprocess.for_clients()
    metadata = {
        "format_version": ONNX_VERSION,
        "kind": model.rule.kind,
        "preprocess": describe_preparation(preprocess),
        "contents": describe_contents(model),
        **model.rule.to_metadata(),
    }
    if model.text_columns:
        metadata["text_columns"] = list(model.text_columns)
    if model.examples.feature_columns:
        metadata["feature_columns"] = list(model.examples.feature_columns)
    exported = _trace(_Graph(model).eval(), [*expected, _FEATURES], sample, metadata)
    simplify_attention(exported.graph)
    _check_outputs(exported, sample, expected)
    return exported, sample


def _embed(model: _Model, items: Sequence[object] | Tensor) -> list[Tensor]:
    loader = Loader(items, model.encoder, batch_size_for(model.encoder))
    return [row for _, rows, _ in model.embed_all(model.examples, loader) for row in rows]


def _save(exported: "ir.Model", path: PathLike) -> None:
    exported.graph.outputs.pop()  # These are the features.
    for node in exported.graph.all_nodes():
        # These hold stack traces, which would reveal the paths of the exporting machine.
        node.metadata_props.clear()
    write_atomically(path, _serialize(exported))


def _serialize(exported: "ir.Model") -> bytes:
    """Drop the nodes and weights on which no output depends, and return the file's content."""
    import onnx_ir as ir
    from onnx_ir.passes import common

    common.RemoveUnusedNodesPass()(exported)
    common.NameFixPass()(exported)
    return ir.to_proto(exported).SerializeToString()


def _check_dependencies() -> None:
    require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    if torch.__version__ < "2.9":  # torch's version compares by number, not as a string.
        raise ImportError(
            f"ONNX export needs torch 2.9 or later, but this is {torch.__version__}; upgrade torch"
        )


def _check_size(module: nn.Module) -> None:
    tensors = [value for value in module.state_dict().values() if isinstance(value, Tensor)]
    if sum(map(_count_exported_bytes, tensors)) > _MAX_BYTES:
        raise ValueError(
            "the model is too large, because an ONNX file holds at most 2 GB; "
            "use a smaller encoder or fewer examples"
        )


def _count_exported_bytes(tensor: Tensor) -> int:
    """Count a tensor's bytes in the file, where all floating-point values are float32."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.numel() * dtype.itemsize


def _sample_from_kind(kind: Kind, preprocess: Preparation | None) -> _Sample:
    """Prepare the sample items of a kind of input, in the same way as the runtime will."""
    assert kind.export_sample is not None
    sample = list(kind.export_sample(preprocess))
    prepared = [kind.read(item, preprocess) for item in sample]

    def to_tensors(items: Sequence[object]) -> dict[str, Tensor]:
        arrays = kind.batching.stack(items, preprocess)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    return _Sample(
        items=sample,
        rows=kind.batching.find_rows(prepared),
        checked=to_tensors(prepared),
        traced=to_tensors(prepared[:_N_TRACED_ITEMS]),
        dynamic_axes=kind.batching.dynamic_axes,
    )


def _sample_from_tensor(example: Tensor | None, item_shape: list[int] | None) -> _Sample:
    """Use the user's batch, or else random numbers in the shape that the model was fitted on."""
    if example is not None:
        batch = example.cpu()
    elif item_shape is not None:
        batch = torch.rand(3, *item_shape, generator=torch.Generator().manual_seed(0))
    else:
        raise ValueError(
            "the shape of the inputs is unknown, because the model was not fitted on tensors; "
            "pass a batch of inputs as example="
        )
    if batch.is_floating_point():
        batch = batch.float()
    return _Sample(
        items=batch,
        rows=list(range(len(batch))),
        checked={"inputs": batch},
        traced={"inputs": torch.cat([batch[:1]] * _N_TRACED_ITEMS)},
        dynamic_axes=Batching().dynamic_axes,
    )


def _trace(
    graph: _Graph, output_names: list[str], sample: _Sample, metadata: dict[str, object]
) -> "ir.Model":
    axes = dict(enumerate(sample.dynamic_axes))
    with _silence_exporter(), torch.no_grad():
        program = torch.onnx.export(
            graph,
            tuple(sample.traced.values()),
            input_names=list(sample.traced),
            output_names=output_names,
            dynamic_shapes=tuple(axes for _ in sample.traced),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None  # Only the exporter for dynamo=False returns None.
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the warnings and logs about the exporter's internals, which a user cannot act on."""
    loggers = [logging.getLogger("torch.onnx"), logging.getLogger("onnxscript")]
    levels = {logger: logger.level for logger in loggers}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _open_session(exported: "ir.Model") -> Any:
    onnxruntime = require("onnxruntime", "onnx")
    return onnxruntime.InferenceSession(_serialize(exported), providers=["CPUExecutionProvider"])


def _run_sample(
    exported: "ir.Model", sample: _Sample, output_names: list[str] | None
) -> list[NDArray[np.float32]]:
    inputs = {name: tensor.numpy(force=True) for name, tensor in sample.checked.items()}
    return _open_session(exported).run(output_names, inputs)


def _check_outputs(exported: "ir.Model", sample: _Sample, expected: dict[str, Tensor]) -> None:
    """Run the exported graph, and refuse it if its outputs differ from the model's own."""
    outputs = _run_sample(exported, sample, list(expected))
    for name, output in zip(expected, outputs, strict=True):
        original = expected[name].numpy()
        if not np.allclose(
            output[sample.rows], original, rtol=_TOLERANCE, atol=_TOLERANCE * np.abs(original).max()
        ):
            raise ValueError(
                f"the exported graph computes other {name} than the model, so it was not saved; "
                "check whether the encoder uses randomness, or branches on the values of its input"
            )


# Measuring an export in 8 bits.


def _measure_peaks(exported: "ir.Model", model: _Model) -> dict["ir.Value", NDArray[np.float32]]:
    """Run some examples through the graph, and note the peaks of the tensors to be rounded."""
    from fewshot._graphs import list_rounded_inputs

    kind = kind_of(model.preprocess)
    inputs = list_rounded_inputs(exported.graph)
    if kind is None or not inputs:
        return {}
    exported.graph.outputs.extend(inputs)  # Only an output of a graph can be read.
    session = _open_session(exported)
    names = [exported.graph.outputs.pop().name for _ in inputs][::-1]

    peaks: dict[ir.Value, NDArray[np.float32]] = {}
    for example in _spread(model.examples.names, _MAX_FOR_PEAKS):
        try:
            item = kind.read(example, model.preprocess)
        except (FileNotFoundError, UnreadableFile):
            continue  # _embed_examples reports such files.
        tensors = session.run(names, _list_graph_inputs(item, kind, model.preprocess)[0])
        for rows, tensor in zip(inputs, tensors, strict=True):
            magnitudes = np.abs(tensor).reshape(-1, tensor.shape[-1])
            peaks[rows] = np.maximum(magnitudes.max(0), peaks.get(rows, 0))
    return peaks


def _list_graph_inputs(item: Any, kind: Kind, preprocess: Any) -> list[dict[str, NDArray[Any]]]:
    """Return the inputs of each run of the graph that one prepared item needs."""
    tile = tile_of(preprocess)
    return [kind.batching.stack([item], preprocess)] if tile is None else batch_tiles(item, tile)


def _spread(names: Iterable[str], limit: int) -> list[str]:
    """Return the different names, or an even spread of them if there are more than ``limit``."""
    distinct = list(dict.fromkeys(names))
    stride = max(1, math.ceil(len(distinct) / limit))
    return distinct[::stride]


def _check_finite(exported: "ir.Model", sample: _Sample) -> None:
    if not all(np.isfinite(output).all() for output in _run_sample(exported, sample, None)):
        raise ValueError(
            "in 8 bits, this encoder gives NaN or infinite values, so the file was not saved; "
            "export the model without --int8 (int8=True)"
        )


def _embed_examples(exported: "ir.Model", model: _Model) -> dict[str, Tensor]:
    """Return the graph's embeddings of the model's examples, as far as these can still be read."""
    kind = kind_of(model.preprocess)
    if kind is None:
        return {}
    session = _open_session(exported)
    features: dict[str, Tensor] = {}
    limit = _MAX_CHECKED_FILES if kind.are_files else _MAX_CHECKED_TEXTS
    names = _spread(model.examples.names, limit)
    lost = []
    for name in names:
        try:
            item = kind.read(name, model.preprocess)
        except (FileNotFoundError, UnreadableFile):
            lost.append(name)
            continue
        runs = _list_graph_inputs(item, kind, model.preprocess)
        rows = np.concatenate([session.run([_FEATURES], inputs)[0] for inputs in runs])
        # The graph takes each tile for a picture, whereas the model lists a picture's tiles.
        features[name] = torch.from_numpy(
            rows[0] if tile_of(model.preprocess) is None else rows[:, 0]
        )
    if lost:
        warn(
            f"{len(lost)} of {len(names)} examples have moved or cannot be read, such as "
            f"{lost[0]}; put them back to measure the effect of 8 bits on them"
        )
    return features


def _correct_distances(
    exported: "ir.Model", model: _Model, features: dict[str, Tensor]
) -> int | None:
    """Scale the graph's distances back to the exact ones, so that a threshold keeps its rate.

    A model answers its own examples much better than new inputs, so those would hide the change.
    The examples are therefore left out, a part at a time. The result is the number of them whose
    answer changes then, or ``None`` if nothing could be measured.
    """
    from fewshot._graphs import scale_output

    state = model.get_state()
    examples = state.examples
    has_rows = set(examples.owners.tolist())
    by_name = examples.index_by("name")
    names = {}
    for name in features:
        # A file that has changed since it was fitted has another digest, and so it is not used.
        digest = Source.of(name, kind_of(model.preprocess)).digest
        position = by_name[name][0]
        if position in has_rows and examples.sources[position].digest in (digest, None):
            names[position] = name
    if not state.rule.distance_outputs or not names or len(has_rows) < 2:
        return None
    # In this order, the folds take equal shares of each class.
    positions = sorted(names, key=examples.labels.__getitem__)
    n_folds = min(math.ceil(_N_FOLDS * len(positions) / len(has_rows)), len(positions))

    distances = []
    n_changed = 0
    for fold in range(n_folds):
        left_out = positions[fold::n_folds]
        others = examples.without(left_out)
        with torch.no_grad():
            reduced = replace(state, examples=others, scorer=model.solve(others))
        left_out_names = [names[position] for position in left_out]
        for name, exact in zip(left_out_names, _embed(model, left_out_names), strict=True):
            with torch.no_grad():
                outputs = model.measure(reduced, torch.stack([exact, features[name]]))
            arrays = {key: tensor.numpy() for key, tensor in outputs.items()}
            before, after = state.rule.with_rejection(False).decide(arrays)
            if before != after:
                n_changed += 1
            distances.append(arrays[state.rule.distance_outputs[0]].reshape(2, -1).min(1))

    correction = _find_correction(*np.stack(distances, 1))
    for name in state.rule.distance_outputs:
        scale_output(exported.graph, name, correction)
    return n_changed


def _find_correction(exact: NDArray[np.float32], rounded: NDArray[np.float32]) -> float:
    """Return the factor that takes the distances in 8 bits back to the exact ones.

    It is fitted to the larger half of the distances, because thresholds lie among those.
    """
    is_large = exact + rounded >= np.median(exact + rounded)
    exact_sum = exact[is_large].sum()
    rounded_sum = rounded[is_large].sum()
    return float(exact_sum / rounded_sum) if min(exact_sum, rounded_sum) > 0 else 1.0


def _count_changes(
    model: _Model,
    path: PathLike,
    names: list[str],
    example: Tensor | None,
    n_changed_left_out: int | None,
) -> Int8Report:
    """Compare the answers of the saved file with those of the model."""
    if not names:
        warn(
            "none of the model's examples can be read again, so any threshold is not corrected for "
            "8 bits; test the file on your own data, or fit the model on files or texts"
        )
    if not names and example is None:
        return Int8Report(0, 0)
    inputs: Any = names or example
    served = runtime.load(path)
    after = served.answers(names or inputs.numpy(force=True))
    pairs = list(zip(model.answers(inputs), after, strict=True))
    # The first cell of an answer is its decision.
    decisions = [[model.rule.show(answer).cells[0] for answer in pair] for pair in pairs]
    n_changed = len([first for first, second in decisions if first != second])
    return Int8Report(len(pairs), n_changed, n_changed_left_out)
