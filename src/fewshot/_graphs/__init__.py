"""Rewriting an exported ONNX graph, so that it is smaller or faster."""

from fewshot._graphs._attention import simplify_attention
from fewshot._graphs._editing import list_nodes, scale_output
from fewshot._graphs._quantization import Peaks, list_rounded_inputs, quantize_encoder

__all__ = [
    "Peaks",
    "list_nodes",
    "list_rounded_inputs",
    "quantize_encoder",
    "scale_output",
    "simplify_attention",
]
