"""One training step on any device, and replaying that step as a CUDA graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from fewshot._core import at_least_float32, check_items, encode, input_column, passes_inputs
from fewshot._processes import rank_and_world_size, wrap_in_ddp
from fewshot._validation import warn
from fewshot.encoders import FeatureMaps, as_maps, embed_grid
from fewshot.training._augment import Augment
from fewshot.training._batches import Batch, Batches, Inputs
from fewshot.training._checkpoints import OptimizerState
from fewshot.training._config import (
    TrainConfig,
    crop_size_at,
    has_variable_episodes,
    learning_rate_at,
    list_stages,
    locate_step,
)
from fewshot.training._muon import Muon
from fewshot.training._objectives import Objective

Update = Callable[[Batch], None]

_SGD_MOMENTUM = 0.9
_WARM_UP_STEPS = 3  # The steps that run in the ordinary way before a CUDA graph is captured.


def can_use_graph(config: TrainConfig, device: torch.device) -> bool:
    """Return whether to try a CUDA graph. Warn if only the sizes of the episodes prevent one."""
    _, world_size = rank_and_world_size()
    if device.type != "cuda" or not config.cuda_graph or world_size > 1:
        return False
    if has_variable_episodes(config):
        # Trying would not be safe: two episodes with equally many items can differ in their way.
        _warn_of_no_graph("n_way or n_support is a range, so the step's input changes shape")
        return False
    return True


class Step:
    """Computes a batch's loss and updates the weights, without ever waiting for the device.

    Attributes:
        logged: The names of the values that a step measures.
        totals: The sums of those values, since the loop last set them to zero. They stay on the
            device, and must be changed in place for a CUDA graph to see them.
    """

    def __init__(
        self, encoder: nn.Module, objective: Objective, batches: Batches, config: TrainConfig
    ) -> None:
        device = batches.device
        self._batches = batches
        self._config = config
        self._on_cuda = device.type == "cuda"
        self._uses_graph = can_use_graph(config, device)
        model = _Model(encoder, objective, config, device)

        # A CUDA graph sees a new learning rate only if the rate is in a tensor. A fused optimiser
        # reads that tensor as float32, whatever torch's default type is.
        self._rate = torch.zeros((), dtype=torch.float32, device=device)
        self._muon_rate = torch.zeros((), dtype=torch.float32, device=device)
        self._muon = None
        muon_parameters = set()
        if config.optimizer == "muon":
            self._muon = Muon(encoder, config.weight_decay)
            for group in self._muon.param_groups:
                muon_parameters.update(group["params"])
        parameters = [
            parameter
            for parameter in model.parameters()
            if parameter.requires_grad and parameter not in muon_parameters
        ]
        self._optimizer = self._build_optimizer(parameters)

        self._model = wrap_in_ddp(model, device)
        self._stages = list_stages(config)
        self._augmentation = config.augment
        self._crop_size: int | None = None
        self._graph: GraphedUpdate | None = None
        self.logged = ["loss", "accuracy"]
        if objective.extra_loss is not None:
            self.logged.append("extra_loss")
        self.totals = torch.zeros(len(self.logged), device=device)

    def _build_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        """Return the optimiser of all parameters that Muon does not update."""
        groups = [{"params": parameters}]  # Unlike a plain list, a group may be empty.
        options: dict[str, Any] = {
            "lr": self._rate if self._on_cuda else self._config.learning_rate,
            "weight_decay": self._config.weight_decay,
            "fused": True if self._on_cuda else None,  # None lets torch choose.
        }
        if self._config.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, **options)
        return torch.optim.AdamW(groups, capturable=self._uses_graph, **options)

    def __call__(self, batch: Batch, step_number: int) -> None:
        """Take one step. Steps are counted from 0."""
        stage, step_in_stage = locate_step(self._stages, step_number)
        rate = learning_rate_at(stage, step_in_stage)
        self._set_learning_rate(self._optimizer, self._rate, rate)
        if self._muon is not None:
            self._set_learning_rate(self._muon, self._muon_rate, rate * self._config.muon_factor)

        crop_size = crop_size_at(stage, step_in_stage)
        if (crop_size, stage.augment) != (self._crop_size, self._augmentation):
            self._crop_size = crop_size
            self._augmentation = stage.augment
            self._graph = None  # A graph has fixed shapes and operations, so it is captured again.

        if not self._uses_graph:
            self._update(batch)
            return
        if self._graph is None:
            self._graph = GraphedUpdate(self._update)
        self._graph(batch)

    def _update(self, batch: Batch) -> None:
        """Do the part of a step that a CUDA graph can replay."""
        self._model.zero_grad()
        inputs = self._augment(self._batches.get_inputs(batch))
        loss, *other_values = self._model(inputs, batch.indices, batch.support_counts)
        loss.backward()
        self._optimizer.step()
        if self._muon is not None:
            self._muon.step()
        self.totals += torch.stack([loss, *other_values]).detach()

    def _augment(self, inputs: Inputs) -> Inputs:
        augment = self._augmentation
        if self._crop_size is None:
            return inputs if augment is None else augment(inputs)
        if augment is None:
            augment = Augment()  # With its defaults, it only resizes.
        return augment(inputs, size=self._crop_size)

    def _set_learning_rate(self, optimizer: Optimizer, rate_tensor: Tensor, rate: float) -> None:
        if self._on_cuda:
            rate_tensor.fill_(rate)
        for group in optimizer.param_groups:
            group["lr"] = rate_tensor if self._on_cuda else rate

    def get_optimizer_states(self) -> tuple[OptimizerState, OptimizerState]:
        """Return the main optimiser's state, and that of Muon, which is empty if it is not used."""
        muon_state = {} if self._muon is None else self._muon.state_dict()["state"]
        return self._optimizer.state_dict()["state"], muon_state

    def load_optimizer_states(self, state: OptimizerState, muon_state: OptimizerState) -> None:
        """Load stored states. The optimisers keep their options, which suit the present device."""
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        if self._muon is not None:
            self._muon.load_state_dict(self._muon.state_dict() | {"state": muon_state})

    def release(self) -> None:
        """Free the gradients and any CUDA graph, without waiting for the garbage collector."""
        self._model.zero_grad()
        self._graph = None


class _Model(nn.Module):
    """The encoder and the objective as one module, which DistributedDataParallel can wrap."""

    def __init__(
        self, encoder: nn.Module, objective: Objective, config: TrainConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.objective = objective
        self._encode = _make_encode_function(encoder, config)
        self._device_type = device.type
        self._uses_bfloat16 = _uses_bfloat16(config, device)

    def forward(
        self, inputs: Inputs, indices: Tensor, support_counts: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """Return the loss and the accuracy of a batch, and then any extra loss."""
        embeddings = self._embed(inputs, len(indices))
        loss, accuracy = self.objective(embeddings, indices, support_counts)
        if self.objective.extra_loss is None:
            return loss, accuracy
        extra_loss = self.objective.extra_loss(embeddings, indices, self.parameters)
        return loss + extra_loss, accuracy, extra_loss.detach()

    def _embed(self, inputs: Inputs, n_items: int) -> Tensor:
        """Return the batch in the form that :class:`Objective` takes."""
        if passes_inputs(self.encoder):
            items = check_items(input_column(inputs), n_items)
            return at_least_float32(items) if items.is_floating_point() else items
        # Supports and queries are embedded together, because DistributedDataParallel fails when
        # a batch norm runs twice before one backward pass.
        if self._uses_bfloat16:
            # CUDA graphs do not support autocast's cache of converted weights.
            with torch.autocast(self._device_type, torch.bfloat16, cache_enabled=False):
                embeddings = self._encode(inputs, n_items)
        else:
            embeddings = self._encode(inputs, n_items)
        maps = at_least_float32(embeddings)
        if isinstance(self.encoder, FeatureMaps):
            return maps
        return as_maps(self.encoder, inputs, maps)


def _uses_bfloat16(config: TrainConfig, device: torch.device) -> bool:
    if device.type == "cuda":
        return config.bfloat16 and torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and config.cpu_bfloat16


def _make_encode_function(
    encoder: nn.Module, config: TrainConfig
) -> Callable[[Inputs, int], Tensor]:
    """Return a function from a batch and its size to ``(B, D)`` rows, or to ``(B, C, h, w)`` maps.

    Inside a function, a compiled encoder is not registered as one more submodule of the model.
    """
    if isinstance(encoder, FeatureMaps):
        embed = torch.compile(embed_grid) if config.compile else embed_grid
        return lambda inputs, _: embed(encoder, input_column(inputs))
    if config.compile:
        return partial(encode, cast(nn.Module, torch.compile(encoder)))
    return partial(encode, encoder)


class GraphedUpdate:
    """Replays an update as one CUDA graph, which saves the time of launching each kernel.

    The first few calls run the update in the ordinary way, as a warm-up. The next call captures
    it. Warm-up steps are real steps, and capturing executes nothing, so every call makes exactly
    one update. An update that cannot be captured keeps running in the ordinary way.
    """

    def __init__(self, update: Update) -> None:
        self._update = update
        self._n_calls = 0
        self._has_given_up = False
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_inputs: list[Tensor] = []  # A graph always reads from the same memory.

    def __call__(self, batch: Batch) -> None:
        """Make one update."""
        self._n_calls += 1
        leaves = tree_leaves(batch)
        if not self._has_given_up and not all(isinstance(leaf, Tensor) for leaf in leaves):
            self._give_up("the step's input is not made of tensors")
        if not self._has_given_up and self._n_calls == _WARM_UP_STEPS + 1:
            self._capture(batch)
        if self._graph is not None and _list_shapes(leaves) != _list_shapes(self._graph_inputs):
            self._give_up("the step's input changes shape")

        if self._graph is not None:
            for graph_input, tensor in zip(self._graph_inputs, leaves, strict=True):
                graph_input.copy_(tensor)
            self._graph.replay()
        elif self._has_given_up:
            self._update(batch)
        else:
            self._warm_up(batch)

    def _warm_up(self, batch: Batch) -> None:
        """Run the update on the side stream on which it will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._n_calls < _WARM_UP_STEPS:
                self._update(batch)
            else:
                self._update_and_inspect(batch)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _update_and_inspect(self, batch: Batch) -> None:
        """Run the update, and give up if a capture would fail or would freeze a random number."""
        debug_mode = torch.cuda.get_sync_debug_mode()
        cpu_random_state = torch.get_rng_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._update(batch)
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("the step reads a value from the GPU")
        elif not torch.equal(cpu_random_state, torch.get_rng_state()):
            self._give_up("the step draws random numbers on the CPU")

    def _capture(self, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        graph_batch = tree_map_only(Tensor, Tensor.clone, batch)
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            # The outer context restores the current stream even if ending the capture fails.
            # "thread_local" lets a DataLoader's thread go on pinning memory during the capture.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._update(graph_batch)
        except RuntimeError as error:
            # Up to torch 2.9, a failed capture leaves the generator in capture mode.
            generator.graphsafe_set_state(generator_state)
            first_line, _, _ = str(error).partition("\n")
            self._give_up(first_line)
        else:
            self._graph = graph
            self._graph_inputs = tree_leaves(graph_batch)

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._graph = None
        self._graph_inputs = []
        _warn_of_no_graph(reason)


def _warn_of_no_graph(reason: str) -> None:
    warn(
        f"training goes on without a CUDA graph, because none can be captured: {reason}; "
        "set cuda_graph=False to silence this note"
    )


def _list_shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
