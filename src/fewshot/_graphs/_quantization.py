"""Rewriting an exported graph so that it stores the encoder's weights in 8 bits.

A product with a weight matrix becomes a product of integers, which is faster. Its other factor is
rounded to 8 bits while the graph runs. Convolutions are slower with integers in onnxruntime, so
their weights are only stored in 8 bits, and become floats again when the file is opened. So do
the tables of tokens.

All features of a product's input are rounded with one step, so a few large features would leave few
levels for the others. Those features are therefore scaled down first, and their weights are scaled
up to match. This is SmoothQuant (Xiao et al., 2023).

onnxruntime's ``quantize_dynamic`` writes the same products. It is not used, because it has no such
treatment of convolutions, and because it configures the logging of the whole program.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fewshot._graphs._editing import remove_unused
from fewshot._validation import require

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto, TensorProto

# This maps the name of a product's input to the largest absolute value of each of its features.
Peaks = Mapping[str, NDArray[np.float32]]

# For each operator that has weights, their position among its inputs.
_WEIGHT_POSITIONS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0, "Transpose": 0}
_LARGEST_STORED = 127
# A processor without VNNI adds two products in 16 bits, which larger weights would overflow.
_LARGEST_MULTIPLIED = 63

# Under this key, the exporter lists the modules that a node came from.
_MODULES_KEY = "pkg.torch.onnx.name_scopes"
_ENCODER_NAME = re.compile(r"\bencoder\b")


def list_rounded_inputs(graph: "GraphProto") -> list[str]:
    """Name the tensors whose peaks :func:`quantize_encoder` can use."""
    weights = _find_weights(graph)
    products = [node for node in graph.node if _becomes_integer_product(node, weights)]
    n_uses = Counter(node.input[1] for node in products)
    # A weight that several products share cannot be scaled to suit each of their inputs.
    unsuitable = {node.input[0] for node in products if n_uses[node.input[1]] > 1}
    return sorted({node.input[0] for node in products} - unsuitable)


def quantize_encoder(graph: "GraphProto", peaks: Peaks) -> None:
    """Change a graph in place. The encoder is whatever came from a module named ``encoder``.

    An input that has no ``peaks`` is rounded without being scaled.
    """
    rewriter = _Rewriter(graph, peaks)
    for node in graph.node:
        rewriter.rewrite(node)
    if not rewriter.rounded_weights:
        raise ValueError(
            "--int8 (int8=True) stores the weights of the encoder in 8 bits, but this model has no "
            "encoder with weights; export it without that option"
        )
    del graph.node[:]
    graph.node.extend(rewriter.nodes)
    remove_unused(graph)


class _Rewriter:
    """Collects the nodes of the new graph, and adds its constants to the old one.

    Attributes:
        nodes: The new nodes, in the order in which they run.
        rounded_weights: The names of the weights that now have a version in 8 bits.
    """

    def __init__(self, graph: "GraphProto", peaks: Peaks) -> None:
        self.nodes: list[NodeProto] = []
        self.rounded_weights: set[str] = set()
        self._onnx = require("onnx", "onnx")
        self._graph = graph
        self._weights = _find_weights(graph)
        self._defined: set[str] = set()
        self._divisors = {rows: self._choose_divisors(rows, peaks[rows]) for rows in peaks}

    def _choose_divisors(self, rows: str, peaks: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a divisor for each feature of an input. Its weights are multiplied by the same.

        A feature with a large peak gets a large divisor, unless its weights are large too.
        """
        matrices = [
            self._read(node.input[1])
            for node in self._graph.node
            if _becomes_integer_product(node, self._weights) and node.input[0] == rows
        ]
        weight_peaks = np.abs(np.hstack(matrices)).max(1)
        return np.sqrt(_relative_to_median(peaks) / _relative_to_median(weight_peaks))

    def rewrite(self, node: "NodeProto") -> None:
        """Add the nodes that take the place of one node of the old graph."""
        position = _WEIGHT_POSITIONS.get(node.op_type)
        if position is None or node.input[position] not in self._weights or not _in_encoder(node):
            self.nodes.append(node)
            return
        weight = node.input[position]
        self.rounded_weights.add(weight)
        if _becomes_integer_product(node, self._weights):
            self._multiply_integers(node.input[0], weight, node.output[0])
        else:
            node.input[position] = self._restore_floats(weight)
            self.nodes.append(node)

    def _multiply_integers(self, rows: str, weight: str, product: str) -> None:
        """Add the pattern of nodes that onnxruntime runs as one fast operator."""
        integers, steps = f"{weight}.int7", f"{weight}.int7_steps"
        divisors = self._divisors.get(rows)
        if divisors is not None:
            rows = self._divide(rows, divisors)
        if integers not in self._defined:
            columns = self._read(weight).T
            if divisors is not None:
                columns = columns * divisors
            rounded_columns, column_steps = _round_rows(columns, _LARGEST_MULTIPLIED)
            self._add_constant(integers, rounded_columns.T)
            self._add_constant(steps, column_steps.ravel())
        rounded, step, zero = f"{rows}.uint8", f"{rows}.step", f"{rows}.zero"
        if rounded not in self._defined:
            self._add_node("DynamicQuantizeLinear", [rows], [rounded, step, zero])
        self._add_node("MatMulInteger", [rounded, integers, zero], [f"{product}.int32"])
        self._add_cast(f"{product}.int32", f"{product}.unscaled")
        self._add_node("Mul", [step, steps], [f"{product}.steps"])
        self._add_node("Mul", [f"{product}.unscaled", f"{product}.steps"], [product])

    def _divide(self, rows: str, divisors: NDArray[np.float32]) -> str:
        """Divide each feature of a tensor, and return the name of the result."""
        divided = f"{rows}.divided"
        if divided not in self._defined:
            self._add_constant(f"{rows}.factors", 1 / divisors)
            self._add_node("Mul", [rows, f"{rows}.factors"], [divided])
        return divided

    def _restore_floats(self, weight: str) -> str:
        """Store a weight in 8 bits, and return the name of the floats that are made from it."""
        restored = f"{weight}.restored"
        if restored not in self._defined:
            integers, steps = _round_rows(self._read(weight), _LARGEST_STORED)
            self._add_constant(f"{weight}.int8", integers)
            self._add_constant(f"{weight}.steps", steps)
            # onnxruntime computes these two nodes once. It would repeat a DequantizeLinear.
            self._add_cast(f"{weight}.int8", f"{weight}.unscaled")
            self._add_node("Mul", [f"{weight}.unscaled", f"{weight}.steps"], [restored])
        return restored

    def _read(self, weight: str) -> NDArray[np.float32]:
        return self._onnx.numpy_helper.to_array(self._weights[weight])

    def _add_constant(self, name: str, values: NDArray[np.generic]) -> None:
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(values, name))
        self._defined.add(name)

    def _add_cast(self, integers: str, floats: str) -> None:
        self._add_node("Cast", [integers], [floats], to=self._onnx.TensorProto.FLOAT)

    def _add_node(
        self, operator: str, inputs: list[str], outputs: list[str], **options: int
    ) -> None:
        self.nodes.append(self._onnx.helper.make_node(operator, inputs, outputs, **options))
        self._defined.update(outputs)


def _find_weights(graph: "GraphProto") -> dict[str, "TensorProto"]:
    """Return the constants that are floats and have at least two axes, by their names."""
    float_type = require("onnx", "onnx").TensorProto.FLOAT
    return {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == float_type and len(tensor.dims) >= 2
    }


def _becomes_integer_product(node: "NodeProto", weights: Mapping[str, "TensorProto"]) -> bool:
    if node.op_type != "MatMul" or node.input[1] not in weights:
        return False
    return len(weights[node.input[1]].dims) == 2 and _in_encoder(node)


def _relative_to_median(peaks: NDArray[np.float32]) -> NDArray[np.float32]:
    """Divide peaks by their median, and raise the smaller ones to 1.

    A feature that was quiet in the examples may be large in a new input. So its small peak must not
    lead to scaling it up.
    """
    median = np.median(peaks)
    if median == 0:
        return np.ones_like(peaks)
    return np.maximum(peaks / median, 1)


def _in_encoder(node: "NodeProto") -> bool:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    return _ENCODER_NAME.search(metadata.get(_MODULES_KEY, "")) is not None


def _round_rows(
    values: NDArray[np.float32], largest: int
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Return integers up to ``largest``, and a step for each row that turns them into the values.

    Example:
        >>> integers, steps = _round_rows(np.float32([[1.0, -0.3], [0.0, 0.0]]), 10)
        >>> integers.tolist()
        [[10, -3], [0, 0]]
    """
    peaks = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
    steps = np.maximum(peaks / largest, np.finfo(np.float32).tiny)
    return np.round(values / steps).astype(np.int8), steps
