"""Replaying a training step as one CUDA graph, which spares the launch of each kernel."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_WARM_UP_STEPS = 3


class Replayed:
    """Runs a few steps as they are, then captures one. A step that cannot be captured just runs.

    Warm-up steps are real steps, and capturing executes nothing, so every call makes exactly
    one update.
    """

    def __init__(self, step: Callable[[Any], None]) -> None:
        self._step, self._calls, self._given_up = step, 0, False
        self._stream = torch.cuda.Stream()
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor]] | None = None

    def __call__(self, item: Any) -> None:
        self._calls += 1
        tensors = tree_leaves(item)
        if not self._given_up and not all(isinstance(leaf, Tensor) for leaf in tensors):
            self._give_up("its input is not made of tensors")
        if not self._given_up and self._calls == _WARM_UP_STEPS + 1:
            self._capture(item)
        if self._captured is not None and _shapes(tensors) != _shapes(self._captured[1]):
            self._give_up("its input changes shape")
        if self._captured is not None:
            graph, static = self._captured
            for place, tensor in zip(static, tensors, strict=True):
                place.copy_(tensor)
            graph.replay()
        elif self._given_up:
            self._step(item)
        else:
            self._warm_up(item)

    def _warm_up(self, item: Any) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._calls < _WARM_UP_STEPS:
                self._step(item)
            else:
                self._probe(item)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _probe(self, item: Any) -> None:
        """Run the step and watch for what a capture would fail on, or silently freeze."""
        mode, random_state = torch.cuda.get_sync_debug_mode(), torch.get_rng_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._step(item)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("it reads a value from the GPU")
        elif not torch.equal(random_state, torch.get_rng_state()):
            self._give_up("it draws random numbers on the CPU")

    def _capture(self, item: Any) -> None:
        graph, static = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, item)
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        untouched = generator.clone_state()
        try:
            # The outer context puts the stream back even if ending the capture fails, and
            # "thread_local" lets a DataLoader go on pinning memory meanwhile.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._step(static)
        except RuntimeError as error:
            generator.graphsafe_set_state(untouched)  # up to torch 2.9, it stays in capture mode
            self._give_up(str(error).partition("\n")[0])
        else:
            self._captured = graph, tree_leaves(static)

    def _give_up(self, reason: str) -> None:
        self._given_up, self._captured = True, None
        warnings.warn(
            f"training goes on without a CUDA graph, as the step cannot be captured: {reason}; "
            "cuda_graph=False silences this note",
            stacklevel=2,
        )


def _shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
