"""Removing the steps of an exported attention layer that cannot change its result.

For attention with a mask, torch's exporter writes these steps:

    offsets = Where(mask, 0, a very negative number)
    masked = Add(scores, offsets)
    weights = Softmax(masked)
    guarded = Where(IsNaN(weights), 0, weights)

The last step is needed only if that number is minus infinity. The addition is not needed if the
mask is true everywhere, as it is for pictures. Each of them is a pass over a large tensor.
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fewshot._graphs._editing import remove_unused
from fewshot._validation import require

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


def simplify_attention(graph: "GraphProto") -> None:
    """Change a graph in place. Attention that is written in any other way stays as it is."""
    origins = _Origins(graph)
    for guard in graph.node:
        _simplify_layer(guard, origins)
    remove_unused(graph)


def _simplify_layer(guard: "NodeProto", origins: "_Origins") -> None:
    """If a node is the last of the four steps, bypass the steps that have no effect."""
    softmax = _find_guarded_softmax(guard, origins)
    if softmax is None:
        return
    addition = origins.node("Add", softmax.input[0])
    if addition is None:
        return
    scores, offsets = addition.input
    choice = origins.node("Where", offsets)
    if choice is None:
        return
    mask, where_true, where_false = choice.input
    if not (origins.is_all(where_true, 0) and origins.is_finite(where_false)):
        return

    # With finite offsets, the softmax gives no NaN that the guard would have to replace.
    guard.op_type = "Identity"
    guard.input[:] = softmax.output

    expansion = origins.node("Expand", mask)
    if expansion is not None:
        mask = expansion.input[0]  # Expanding a mask only repeats its values.
    if origins.is_all(mask, True):
        softmax.input[0] = scores


def _find_guarded_softmax(guard: "NodeProto", origins: "_Origins") -> "NodeProto | None":
    """Return the softmax in whose result this node replaces NaN, if that is what the node does."""
    if guard.op_type != "Where":
        return None
    condition, _, weights = guard.input
    check = origins.node("IsNaN", condition)
    if check is None or check.input[0] != weights:
        return None
    return origins.node("Softmax", weights)


class _Origins:
    """Tells where each named tensor of a graph comes from."""

    def __init__(self, graph: "GraphProto") -> None:
        self._nodes = {name: node for node in graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def node(self, operator: str, name: str) -> "NodeProto | None":
        """Return the node that computes a tensor, if that node has this operator."""
        node = self._nodes.get(name)
        return node if node is not None and node.op_type == operator else None

    def is_all(self, name: str, value: float | bool) -> bool:
        """Whether a tensor is a constant that holds only this value."""
        return name in self._constants and bool((self._read(name) == value).all())

    def is_finite(self, name: str) -> bool:
        """Whether a tensor is a constant that holds only finite values."""
        return name in self._constants and bool(np.isfinite(self._read(name)).all())

    def _read(self, name: str) -> NDArray[np.generic]:
        return require("onnx", "onnx").numpy_helper.to_array(self._constants[name])
