"""Serving an exported model without torch.

This module needs NumPy, Pillow and onnxruntime, tokenizers for texts, and soundfile and soxr for
sounds. It reads files with the same code as the original model does, so both give the same answers.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from fewshot._inspection import draw_heatmap
from fewshot._media import (
    Batching,
    Preprocess,
    TextNotes,
    UnreadableFile,
    are_paths,
    combine_unreadable,
    is_frame,
    kind_of,
    name_media,
    read_ahead,
    read_measurements,
    rebuild_preparation,
    refuse_bare_text,
    tile_of,
)
from fewshot._rules import (
    ONNX_VERSION,
    RULES,
    Answer,
    ClassRule,
    DefectRule,
    MultiLabelRule,
    Outputs,
    Rule,
)
from fewshot._sources import expand_paths, holds_items, items_in, with_default_text_columns
from fewshot._tiles import batch_tiles, join_heatmaps, stack_heatmaps
from fewshot._validation import MAX_MAGNITUDE, Label, PathLike, require

__all__ = ["AnomalyDetector", "Model", "MultiLabelModel", "draw_heatmap", "load"]

_ARRAY_BATCH_SIZE = 64  # This is for a model that was fitted on tensors.

R = TypeVar("R", bound=Rule)


def load(path: PathLike) -> Any:
    """Open a file that ``fewshot export`` or :func:`fewshot.export.to_onnx` wrote.

    A classifier gives a :class:`Model`, or a :class:`MultiLabelModel` if it gives several labels.
    A detector of defects gives an :class:`AnomalyDetector`.
    """
    file = _OnnxFile(path)
    for model_class in (Model, MultiLabelModel, AnomalyDetector):
        if isinstance(file.rule, model_class._rule_type):
            return model_class(file)
    return _ExportedModel(file)


class _ExportedModel(Generic[R]):
    """What all kinds of exported model share."""

    _rule_type: ClassVar[type[Any]] = Rule

    def __init__(self, path: "PathLike | _OnnxFile") -> None:
        self._file = path if isinstance(path, _OnnxFile) else _OnnxFile(path)
        self.rule: R = self._file.rule
        if not isinstance(self.rule, self._rule_type):
            raise ValueError(
                f"{path} holds another kind of model, {self.rule.kind!r}; open it with runtime.load"
            )
        self.preprocess = self._file.preprocess
        self.text_columns = self._file.text_columns
        self.media = name_media(self._file.kind)
        self.contents = self._file.contents

    def answers(self, inputs: Any) -> Iterator[Any]:
        """Yield an answer for each input, as the original model's ``answers`` does.

        A file that cannot be read gets an answer with an ``error``, and does not stop the others.
        A list of paths may also name folders and tables.
        """
        return self._answer_all(self.rule, inputs)

    def _answer_all(self, rule: Rule, inputs: Any) -> Iterator[Any]:
        items = self._file.list_items(inputs)
        kind = self._file.kind
        if kind is not None and kind.are_files and are_paths(items):
            items = expand_paths(items, kind)

        def yield_answers() -> Iterator[Any]:
            for item, outputs in zip(items, self._file.run_each(items), strict=True):
                if isinstance(outputs, UnreadableFile):
                    yield rule.answer_with_error(outputs)
                else:
                    name = os.fspath(item) if isinstance(item, str | os.PathLike) else None
                    yield from rule.answer(outputs, [name], kind)

        return yield_answers()


class Model(_ExportedModel[ClassRule]):
    """An exported classifier, which runs on the CPU.

    In every method, ``inputs`` is a list of files, Pillow images, waveforms or texts. In place of
    a file, the list may hold the file's content as ``bytes``. ``inputs`` may also be the path
    of a folder, a table, or a file with one text on each line. A model that was fitted on
    tensors takes an array with one row for each input.

    Attributes:
        preprocess: How the model prepares its inputs, or ``None`` if it takes only arrays.
        media: What it reads, which is ``"images"``, ``"texts"``, ``"sounds"`` or ``"tensors"``.
        text_columns: The columns that it reads from a table, if they were named when it was fitted.
    """

    _rule_type = ClassRule

    @property
    def classes(self) -> list[Label]:
        """The sorted labels. The columns of :meth:`predict_proba` are in this order."""
        return list(self.rule.classes)

    def predict(self, inputs: Any, *, reject: bool = False) -> list[Label | None]:
        """Return a label for each input.

        With ``reject=True``, an input gets ``None`` if it is far from every class, or too unsure
        for the model's precision target.
        """
        rule = self.rule.with_rejection(reject)
        return rule.predict(self._file.run_all(inputs, "distances", "probabilities"))

    def predict_proba(self, inputs: Any) -> NDArray[np.float32]:
        """Return ``(B, N)`` probabilities. They assume that each input is of a known class."""
        return self._file.run_all(inputs, "probabilities")["probabilities"]

    def answers(self, inputs: Any, *, reject: bool = False) -> Iterator[Answer]:
        """Yield an :class:`fewshot.classifiers.Answer` for each input.

        A file that cannot be read gets an answer with an ``error``, and does not stop the others.
        A list of paths may also name folders and tables. No answer has a ``nearest_example``.
        """
        return self._answer_all(self.rule.with_rejection(reject), inputs)


class MultiLabelModel(_ExportedModel[MultiLabelRule]):
    """An exported multi-label classifier. It takes the same ``inputs`` as a :class:`Model`."""

    _rule_type = MultiLabelRule

    @property
    def classes(self) -> list[Label]:
        """The sorted labels. The columns of :meth:`predict_proba` are in this order."""
        return list(self.rule.classes)

    @property
    def threshold(self) -> float:
        """A label is given if its probability is at least this."""
        return self.rule.threshold

    def predict(self, inputs: Any) -> list[list[Label]]:
        """Return a sorted list of labels for each input. It is empty if no label applies."""
        return self.rule.predict(self._file.run_all(inputs, "probabilities"))

    def predict_proba(self, inputs: Any) -> NDArray[np.float32]:
        """Return the ``(B, N)`` probability of each label. A row need not add up to 1."""
        return self._file.run_all(inputs, "probabilities")["probabilities"]


class AnomalyDetector(_ExportedModel[DefectRule]):
    """An exported detector of defects. It takes the same ``inputs`` as a :class:`Model`."""

    _rule_type = DefectRule

    @property
    def threshold(self) -> float:
        """The score above which a picture fails."""
        return self.rule.threshold

    def predict(self, inputs: Any) -> NDArray[np.bool_]:
        """Return ``(B,)`` booleans, which are true for the pictures with a defect."""
        return self.rule.decide(self._file.run_all(inputs, "scores"))

    def anomaly_scores(self, inputs: Any) -> NDArray[np.float32]:
        """Return ``(B,)`` scores. A higher score means a more unusual picture."""
        return self._file.run_all(inputs, "scores")["scores"]

    def heatmaps(self, inputs: Any) -> NDArray[np.float32]:
        """Return ``(B, H, W)`` maps of how unusual each place is. Each covers a whole picture."""
        return self._file.run_all(inputs, "heatmaps")["heatmaps"]


class _OnnxFile:
    """An exported graph with its metadata. It reads inputs, and runs the graph on them.

    Attributes:
        rule: The rule that turns the outputs into answers.
        preprocess: How the inputs are prepared, or ``None`` if the graph takes only arrays.
        kind: The kind of input that ``preprocess`` reads.
        text_columns: The columns to read from a table that has them.
        feature_columns: The columns to read from a data frame of measurements.
        contents: The encoder's name and the numbers of examples, if the file records them.
    """

    def __init__(self, path: PathLike) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        path = Path(path).expanduser()
        if not path.is_file():
            raise FileNotFoundError(
                f"there is no file at {path}; pass an ONNX file from fewshot export"
            )
        try:
            # A graph that is loaded from bytes cannot make onnxruntime read other files.
            self._session = onnxruntime.InferenceSession(
                path.read_bytes(), providers=["CPUExecutionProvider"]
            )
            stored = self._session.get_modelmeta().custom_metadata_map
            version = json.loads(stored["format_version"])
        except Exception as error:  # The errors of onnxruntime have no other common base class.
            raise ValueError(
                f"{path} is damaged, or is not an ONNX file from fewshot export; "
                "export the model again"
            ) from error
        model_kind = json.loads(stored.get("kind", '"classifier"'))
        if version > ONNX_VERSION or model_kind not in RULES:
            raise ValueError(
                f"{path} is a {model_kind} file of format version {version}, which is newer than "
                "this release reads; upgrade fewshot"
            )
        rule_type = RULES[model_kind]
        keys = [each.name for each in fields(rule_type) if each.name in stored]
        self.rule: Any = rule_type(**{key: json.loads(stored[key]) for key in keys})
        preprocess = json.loads(stored["preprocess"])
        self.preprocess = None if preprocess is None else rebuild_preparation(preprocess)
        self.kind = kind_of(self.preprocess)
        self.text_columns: list[str] = json.loads(stored.get("text_columns", "[]"))
        self.feature_columns: list[str] = json.loads(stored.get("feature_columns", "[]"))
        self.contents: dict[str, Any] = json.loads(stored.get("contents", "{}"))
        self._runs_singly: bool = json.loads(stored.get("one_at_a_time", "false"))
        self._graph_inputs = self._session.get_inputs()
        # For each output, the shape of one item's part of it.
        self._output_shapes = {each.name: each.shape[1:] for each in self._session.get_outputs()}

    def list_items(self, inputs: Any) -> Sequence[Any]:
        """Return the items of a list, an array, a folder or a table file."""
        refuse_bare_text(inputs, self.kind)
        if self.feature_columns and is_frame(inputs):
            return list(read_measurements(inputs, self.feature_columns))
        if self.kind is not None and holds_items(inputs):
            return items_in(with_default_text_columns(inputs, self.text_columns), self.kind)
        if isinstance(inputs, str | os.PathLike | bytes) or not isinstance(inputs, Iterable):
            raise TypeError(
                f"expected a list or an existing folder, got {str(inputs)[:200]!r}; "
                "put a single item in a list"
            )
        is_data_frame = is_frame(inputs)
        if isinstance(inputs, Mapping) or (is_data_frame and self.kind is not None):
            raise TypeError("expected a list, got a table; pass its column of texts or files")
        if is_data_frame:
            return list(np.asarray(inputs))  # A data frame itself would yield its columns.
        return list(inputs)

    def run_all(self, inputs: object, *names: str) -> Outputs:
        """Return some outputs for all inputs, or raise one error for all the unreadable files."""
        rows = {name: [np.empty((0, *self._output_shapes[name]), np.float32)] for name in names}
        errors = []
        for result in self.run_each(self.list_items(inputs)):
            if isinstance(result, UnreadableFile):
                errors.append(result)
                continue
            for name in names:
                rows[name].append(result[name])
        if errors:
            raise combine_unreadable(errors)
        if len(rows.get("heatmaps", [])) > 1:
            rows["heatmaps"] = [stack_heatmaps([each[0] for each in rows["heatmaps"][1:]])]
        return {name: np.concatenate(rows[name]) for name in names}

    def run_each(self, items: Sequence[object]) -> Iterator[Outputs | UnreadableFile]:
        """Yield each item's outputs as a batch of one, or else the error from reading the item."""
        text_notes = TextNotes(self.preprocess)
        for batch in self._prepare_batches(items):
            readable = [item for item in batch if not isinstance(item, UnreadableFile)]
            text_notes.count(readable)
            outputs = iter(self._run_batch(readable))
            for item in batch:
                yield item if isinstance(item, UnreadableFile) else next(outputs)
        text_notes.warn()

    def _prepare_batches(self, items: Sequence[object]) -> Iterator[list[object]]:
        size = _ARRAY_BATCH_SIZE if self.kind is None else self.kind.batch_size
        batches = (items[start : start + size] for start in range(0, len(items), size))
        if self.kind is not None and self.kind.are_files:
            # Decoding files is slow, so threads read the next batch while the graph runs.
            return read_ahead(self._prepare, batches, os.cpu_count() or 1)
        return ([self._prepare(item) for item in batch] for batch in batches)

    def _prepare(self, item: object) -> object:
        """Return one item of a batch, or the ``UnreadableFile`` error that reading it raised."""
        if self.kind is not None:
            item = self.kind.from_array(item)
        # An array counts as prepared already. But one array cannot fill several graph inputs.
        if len(self._graph_inputs) == 1 and _is_array_like(item):
            return self._check_array(np.asarray(item))
        if self.kind is None:
            raise TypeError("the model was fitted on tensors and cannot read files; pass an array")
        try:
            return self.kind.read(item, self.preprocess)
        except UnreadableFile as error:
            return error.with_traceback(None)  # The traceback would keep the file's data in memory.

    def _check_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return an array in the type that the graph takes, if it has the right shape."""
        (graph_input,) = self._graph_inputs
        item_shape = tuple(graph_input.shape[1:])
        is_whole_picture = (
            isinstance(self.preprocess, Preprocess)
            and self.preprocess.tile is not None
            and array.shape[:-2] == item_shape[:1]
            and min(array.shape[1:]) == self.preprocess.size
        )
        if array.shape != item_shape and not is_whole_picture:
            raise ValueError(
                f"an array must be a prepared input of shape {item_shape}, got {array.shape}; "
                "pass a batch of such arrays, or pass Pillow images or files"
            )
        if graph_input.type == "tensor(float)":
            array = array.astype(np.float32)
        if not (np.abs(array) < MAX_MAGNITUDE).all():  # Some operators would hide such values.
            raise ValueError("an input has NaN, infinite or huge values; check the inputs")
        return array

    def _run_batch(self, items: Sequence[object]) -> Sequence[Outputs]:
        """Run the graph on prepared items, and return their outputs in the order of the items."""
        if not items:
            return []
        if (tile := tile_of(self.preprocess)) is not None:
            return [self._run_tiles(np.asarray(item), tile) for item in items]
        batching = Batching() if self.kind is None else self.kind.batching
        outputs: list[dict[str, NDArray[Any]]] = [{} for _ in items]
        singles = [[position] for position in range(len(items))]
        for positions in singles if self._runs_singly else batching.group(items):
            group = [items[position] for position in positions]
            for name, array in self._run(batching.stack(group, self.preprocess)).items():
                for position, row in zip(positions, batching.find_rows(group), strict=True):
                    outputs[position][name] = array[row : row + 1]
        return outputs

    def _run_tiles(self, picture: NDArray[np.float32], tile: int) -> Outputs:
        runs = [self._run(inputs) for inputs in batch_tiles(picture, tile)]
        scores = np.concatenate([outputs["scores"] for outputs in runs])
        maps = np.concatenate([outputs["heatmaps"] for outputs in runs])
        heatmap = join_heatmaps(maps, (picture.shape[1], picture.shape[2]))
        return {"scores": scores.max(keepdims=True), "heatmaps": heatmap[None]}

    def _run(self, inputs: Mapping[str, NDArray[Any]]) -> Outputs:
        outputs = dict(zip(self._output_shapes, self._session.run(None, inputs), strict=True))
        for name, array in outputs.items():
            if not np.isfinite(array).all():
                raise ValueError(f"the {name} have NaN or infinite values; check the inputs")
        return outputs


def _is_array_like(item: object) -> bool:
    """Whether an item is a list, a NumPy array, or another library's array that NumPy converts."""
    return isinstance(item, list) or hasattr(item, "__array__")
