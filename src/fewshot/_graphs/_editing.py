"""Small changes to a graph, which do not depend on what the graph computes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from fewshot._validation import require

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


def list_nodes(graph: "GraphProto") -> Iterator["NodeProto"]:
    """Yield the nodes of a graph, also those inside its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from list_nodes(attribute.g)


def scale_output(graph: "GraphProto", name: str, factor: float) -> None:
    """Multiply one output of a graph by a factor. The other outputs stay as they are."""
    onnx = require("onnx", "onnx")
    unscaled = f"{name}.unscaled"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [unscaled if each == name else each for each in names]
    constant = onnx.numpy_helper.from_array(np.array(factor, np.float32), f"{name}.factor")
    graph.initializer.append(constant)
    graph.node.append(onnx.helper.make_node("Mul", [unscaled, constant.name], [name]))


def remove_unused(graph: "GraphProto") -> None:
    """Remove the nodes and the weights on which no output of the graph depends."""
    used = {output.name for output in graph.output}
    # A node comes after those whose results it reads, so one pass from the end finds them all.
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if used.isdisjoint(node.output):
            del graph.node[position]
            continue
        used.update(node.input)
        for attribute in node.attribute:
            used.update(name for inner in list_nodes(attribute.g) for name in inner.input)
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name not in used:
            del graph.initializer[position]
