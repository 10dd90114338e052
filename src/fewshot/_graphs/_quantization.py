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
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

# For each operator that has weights, their position among its inputs.
_WEIGHT_POSITIONS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0, "Transpose": 0}
_LARGEST_STORED = 127
# A processor without VNNI adds two products in 16 bits, which larger weights would overflow.
_LARGEST_MULTIPLIED = 63

# Under this key, the exporter lists the modules that a node came from.
_MODULES_KEY = "pkg.torch.onnx.name_scopes"
_ENCODER_NAME = re.compile(r"\bencoder\b")
_SPECTROGRAM_NAME = "log_mel"  # Its values span 80 decibels, which 8 bits cannot hold.


def list_rounded_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs of products whose peaks :func:`quantize_encoder` can use."""
    factors = [_list_inputs(node) for node in graph if _becomes_integer_product(node)]
    n_uses = Counter(weight for _, weight in factors)
    # A weight that several products share cannot be scaled to suit each of their inputs.
    unsuitable = {rows for rows, weight in factors if n_uses[weight] > 1}
    return list(dict.fromkeys(rows for rows, _ in factors if rows not in unsuitable))


def quantize_encoder(graph: ir.Graph, peaks: Mapping[ir.Value, NDArray[np.float32]]) -> None:
    """Change a graph in place. The encoder is whatever came from a module named ``encoder``.

    ``peaks`` holds the largest absolute value of each feature of some products' inputs. Any other
    input is rounded without being scaled.
    """
    nodes = [node for node in graph if _find_weight(node) is not None]
    if not nodes:
        raise ValueError(
            "--int8 (int8=True) stores the weights of the encoder in 8 bits, but this model has no "
            "encoder with weights; export it without that option"
        )
    divisors = {rows: _choose_divisors(rows, peaks[rows]) for rows in peaks}
    # Each input and each weight is rounded once, however many nodes use it.
    rounded_rows: dict[ir.Value, list[ir.Value]] = {}
    rounded_weights: dict[ir.Value, list[ir.Value]] = {}
    restored: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        position = _WEIGHT_POSITIONS[node.op_type]
        weight = _list_inputs(node)[position]
        if not _becomes_integer_product(node):
            if weight not in restored:
                restored[weight] = _restore_floats(node, weight)
            node.replace_input_with(position, restored[weight])
            continue
        rows, _ = _list_inputs(node)
        if rows not in rounded_rows:
            rounded_rows[rows] = _round_input(node, rows, divisors.get(rows))
        if weight not in rounded_weights:
            rounded_weights[weight] = _round_matrix(node, weight, divisors.get(rows))
        _multiply_integers(node, rounded_rows[rows], rounded_weights[weight])


def scale_output(graph: ir.Graph, name: str, factor: float) -> None:
    """Multiply one output of a graph by a factor. The other outputs stay as they are."""
    position = [output.name for output in graph.outputs].index(name)
    unscaled = graph.outputs[position]
    unscaled.name = f"{name}.unscaled"
    constant = _add_constant(graph, f"{name}.factor", np.array(factor, np.float32))
    scaled = ir.Value(name=name, shape=unscaled.shape, type=unscaled.type)
    graph.append(ir.node("Mul", [unscaled, constant], outputs=[scaled]))
    graph.outputs[position] = scaled


def _choose_divisors(rows: ir.Value, peaks: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return a divisor for each feature of an input. Its weights are multiplied by the same.

    A feature with a large peak gets a large divisor, unless its weights are large too.
    """
    products = filter(_becomes_integer_product, rows.consumers())
    matrices = [_read(_list_inputs(node)[1]) for node in products]
    weight_peaks = np.abs(np.hstack(matrices)).max(1)
    return np.sqrt(_relative_to_median(peaks) / _relative_to_median(weight_peaks))


def _round_input(
    node: ir.Node, rows: ir.Value, divisors: NDArray[np.float32] | None
) -> list[ir.Value]:
    """Return the integers, the step and the zero point of a product's input."""
    if divisors is not None:
        factors = _add_constant(node.graph, f"{rows.name}.factors", 1 / divisors)
        (rows,) = _insert(node, "Mul", [rows, factors])
    return _insert(node, "DynamicQuantizeLinear", [rows], n_outputs=3)


def _round_matrix(
    node: ir.Node, weight: ir.Value, divisors: NDArray[np.float32] | None
) -> list[ir.Value]:
    """Return the integers of a product's weights, and the step of each column."""
    columns = _read(weight).T
    if divisors is not None:
        columns = columns * divisors
    integers, steps = _round_rows(columns, _LARGEST_MULTIPLIED)
    return [
        _add_constant(node.graph, f"{weight.name}.int7", np.ascontiguousarray(integers.T)),
        _add_constant(node.graph, f"{weight.name}.int7_steps", steps.ravel()),
    ]


def _multiply_integers(node: ir.Node, rows: list[ir.Value], weights: list[ir.Value]) -> None:
    """Turn a product into the pattern of nodes that onnxruntime runs as one fast operator."""
    row_integers, row_step, zero = rows
    weight_integers, weight_steps = weights
    product = _insert(node, "MatMulInteger", [row_integers, weight_integers, zero])
    (unscaled,) = _insert(node, "Cast", product, to=ir.DataType.FLOAT)
    (steps,) = _insert(node, "Mul", [row_step, weight_steps])
    node.op_type = "Mul"
    node.replace_input_with(0, unscaled)
    node.replace_input_with(1, steps)


def _restore_floats(node: ir.Node, weight: ir.Value) -> ir.Value:
    """Store a weight in 8 bits, and return the floats that are made from it."""
    integers, steps = _round_rows(_read(weight), _LARGEST_STORED)
    stored = _add_constant(node.graph, f"{weight.name}.int8", integers)
    # onnxruntime computes these two nodes once. It would repeat a DequantizeLinear.
    (unscaled,) = _insert(node, "Cast", [stored], to=ir.DataType.FLOAT)
    factors = _add_constant(node.graph, f"{weight.name}.steps", steps)
    (floats,) = _insert(node, "Mul", [unscaled, factors])
    return floats


def _insert(
    before: ir.Node, operator: str, inputs: list[ir.Value], n_outputs: int = 1, **attributes: Any
) -> list[ir.Value]:
    node = ir.node(operator, inputs, attributes, num_outputs=n_outputs)
    before.prepend(node)
    return list(node.outputs)


def _add_constant(graph: ir.Graph | None, name: str, values: NDArray[Any]) -> ir.Value:
    assert graph is not None
    constant = ir.val(name, const_value=ir.tensor(values, name=name))
    graph.register_initializer(constant)
    return constant


def _list_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _read(weight: ir.Value) -> NDArray[np.float32]:
    assert weight.const_value is not None
    return weight.const_value.numpy()


def _find_weight(node: ir.Node) -> ir.TensorProtocol | None:
    """Return the weight of one of the encoder's nodes: constant floats with at least two axes."""
    position = _WEIGHT_POSITIONS.get(node.op_type)
    modules = node.metadata_props.get(_MODULES_KEY, "")
    if position is None or not _ENCODER_NAME.search(modules) or _SPECTROGRAM_NAME in modules:
        return None
    weight = _list_inputs(node)[position].const_value
    if weight is None or weight.dtype != ir.DataType.FLOAT or len(weight.shape.dims) < 2:
        return None
    return weight


def _becomes_integer_product(node: ir.Node) -> bool:
    weight = _find_weight(node)
    return node.op_type == "MatMul" and weight is not None and len(weight.shape.dims) == 2


def _relative_to_median(peaks: NDArray[np.float32]) -> NDArray[np.float32]:
    """Divide peaks by their median, and raise the smaller ones to 1.

    A feature that was quiet in the examples may be large in a new input. So its small peak must not
    lead to scaling it up.
    """
    median = np.median(peaks)
    if median == 0:
        return np.ones_like(peaks)
    return np.maximum(peaks / median, 1)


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
