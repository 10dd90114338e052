"""What training minimises: modules that turn a batch's embeddings into a loss."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewshot._core import (
    at_least_float32,
    check_shapes,
    encode,
    in_mode,
    input_column,
    l2_normalize,
    loss_and_accuracy,
    passes_inputs,
)
from fewshot._validation import largest_of
from fewshot.encoders import FeatureMaps, as_maps, embed_grid, flatten_grid, gives_feature_maps
from fewshot.evaluation import embed
from fewshot.heads import Head, learned_parts
from fewshot.training._augment import Augment
from fewshot.training._batches import Batches
from fewshot.training._config import TrainConfig

ExtraLossFunction = Callable[[Tensor, Tensor], Tensor]
Reshape = Callable[[Tensor], Tensor]
MapShape = tuple[int, ...]  # The (C, h, w) of one embedding.

_POOLED_SIDE = 2  # ClassLoss averages feature maps to this height and width.


class Objective(nn.Module):
    """A loss. The loop optimises, saves and synchronises any parameters and buffers that it has.

    An objective must not read a tensor's value in Python, as ``item()`` does. That would keep the
    step from being captured as a CUDA graph.

    Attributes:
        extra_loss: The user's addition to the loss, if any. It is kept here so that its weights
            are treated like those of the objective.
    """

    def __init__(self) -> None:
        super().__init__()
        self.extra_loss: ExtraLoss | None = None

    def forward(
        self, embeddings: Tensor, indices: Tensor, support_counts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Return the loss and the accuracy of a batch.

        Args:
            embeddings: ``(B, C, h, w)`` feature maps. They are ``1 x 1``, unless the encoder is
                a ``FeatureMaps``, or is known to make its embedding by flattening a larger map.
                If the encoder is ``nn.Identity``, they are the inputs, in their own shape.
            indices: ``(B,)`` positions in the data set. An episode has its supports first.
            support_counts: The number of supports of each class, if the episodes differ in size.
        """
        raise NotImplementedError


def build_objective(
    encoder: nn.Module,
    head: Head,
    extra_loss: ExtraLossFunction | None,
    batches: Batches,
    config: TrainConfig,
) -> Objective:
    """Return the objective that ``config`` names, after checking that it can train the weights."""
    head_parameters = _trainable_parameters(learned_parts(head))
    if not head_parameters and not _trainable_parameters(encoder):
        raise ValueError("the encoder has nothing to train; unfreeze some of its parameters")
    if head_parameters and config.objective != "episodes":
        raise ValueError(
            f"objective={config.objective!r} does not use the head, so the head's weights would "
            "stay untrained; use objective='episodes', or a head without weights"
        )

    # Every crop size is tried here, so that an unsuitable size fails before any training.
    map_shapes = []
    if (config.crop_sizes or config.objective == "classes") and not passes_inputs(encoder):
        map_shapes = _measure_map_shapes(encoder, batches, config)

    objective: Objective
    if config.objective == "classes":
        objective = ClassLoss(batches.targets, map_shapes, config)
    elif config.objective == "leave_one_out":
        embeddings = embed(encoder, batches.dataset, batch_size=32, collate_fn=batches.collate_fn)
        if gives_feature_maps(encoder):
            embeddings = embeddings.mT.flatten(1)  # the order of a flattened (B, C, h, w)
        objective = LeaveOneOutLoss(batches.targets, embeddings, map_shapes, config)
    else:
        objective = EpisodeLoss(head, config, _choose_reshaping(encoder))

    if extra_loss is not None:
        objective.extra_loss = ExtraLoss(extra_loss, batches.targets, _choose_reshaping(encoder))
    return objective


def _choose_reshaping(encoder: nn.Module) -> Reshape:
    """Return the function that turns what an objective gets into what the encoder gave."""
    if passes_inputs(encoder):
        return lambda inputs: inputs
    if gives_feature_maps(encoder):
        return flatten_grid
    return _flatten_maps


def _flatten_maps(maps: Tensor) -> Tensor:
    return maps.flatten(1)


def _trainable_parameters(module: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in module.parameters() if parameter.requires_grad}


def _measure_map_shapes(
    encoder: nn.Module, batches: Batches, config: TrainConfig
) -> list[MapShape]:
    """Return the shape of an embedding at each image size that training will use."""
    indices = [0, 0]  # Two items, because some encoders squeeze away a batch axis of length 1.
    inputs = batches.load_inputs(indices)
    samples = [inputs]
    if config.crop_sizes:
        resize = Augment()
        samples = [resize(inputs, size=size) for size in set(config.crop_sizes)]
        if config.finish > 0:
            samples.append(inputs)

    shapes = []
    with in_mode(encoder, training=False):
        for sample in samples:
            if isinstance(encoder, FeatureMaps):
                maps = embed_grid(encoder, input_column(sample))
            else:
                maps = as_maps(encoder, sample, encode(encoder, sample, len(indices)))
            shapes.append(tuple(maps.shape[1:]))
    return shapes


class EpisodeLoss(Objective):
    """The paper's objective: the cross-entropy of a head on the queries of an episode."""

    # These describe the largest episode.
    support_weights: Tensor  # (S, N), the one-hot class of each support.
    answers: Tensor  # (Q,), the class of each query.

    def __init__(self, head: Head, config: TrainConfig, reshape: Reshape = _flatten_maps) -> None:
        super().__init__()
        # This registers the head's weights, which are saved under keys that start with "head.".
        self.head = learned_parts(head)
        # The head itself may be a module. This way of storing it avoids a second registration.
        self._compute_logits: Head
        object.__setattr__(self, "_compute_logits", head)
        self._config = config
        self._reshape = reshape
        self._gradient_is_checked = False
        n_way = largest_of(config.n_way)
        support_weights = torch.eye(n_way).repeat_interleave(largest_of(config.n_support), 0)
        answers = torch.arange(n_way).repeat_interleave(config.n_query)
        self.register_buffer("support_weights", support_weights, persistent=False)
        self.register_buffer("answers", answers, persistent=False)

    def forward(
        self, embeddings: Tensor, indices: Tensor, support_counts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Classify the queries by the supports."""
        rows = self._reshape(embeddings)
        if self._config.normalize:
            rows = l2_normalize(rows)
        weights, answers = self._label_episode(support_counts)
        support, query = rows.split([len(weights), len(answers)])
        if rows.is_floating_point():
            weights = weights.to(rows.dtype)
        logits = self._compute_logits(support, weights, query)
        check_shapes(queries=(answers, "Q"), weights=(weights, "S N"), logits=(logits, "Q N"))
        if not self._gradient_is_checked:
            self._check_gradient(logits, rows)
            self._gradient_is_checked = True
        return loss_and_accuracy(self._config.scale * logits, answers)

    def _label_episode(self, support_counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the supports' weights and the queries' answers, cut to the episode's size."""
        if not support_counts:
            return self.support_weights, self.answers
        n_way = len(support_counts)
        # Slices of what is on the device already need no copy from the CPU.
        by_class = self.support_weights.split(largest_of(self._config.n_support))
        used = [by_class[number][:count, :n_way] for number, count in enumerate(support_counts)]
        return torch.cat(used), self.answers[: n_way * self._config.n_query]

    def _check_gradient(self, logits: Tensor, rows: Tensor) -> None:
        """Refuse a head that cannot be trained through, or whose weights are hidden."""
        if not logits.requires_grad:
            raise ValueError(
                "the head gives no gradient, so nothing can be learned through it; "
                "train with prototypes, matching or ridge"
            )
        registered = set(self.parameters())
        if any(leaf not in registered for leaf in _find_leaves(logits, stop_at=rows)):
            raise ValueError(
                "the head uses weights that train cannot find, so they would not be trained; make "
                "the head an nn.Module, or bind each nn.Parameter to it with functools.partial, or "
                "freeze those weights with requires_grad_(False)"
            )


class ExtraLoss(nn.Module):
    """A user's function of a batch's embeddings and classes, together with its weights."""

    targets: Tensor  # The class of each item of the data set.

    def __init__(self, function: ExtraLossFunction, targets: Tensor, reshape: Reshape) -> None:
        super().__init__()
        self.weights = learned_parts(function)
        # The function may be a module. This way of storing it avoids a second registration.
        self._function: ExtraLossFunction
        object.__setattr__(self, "_function", function)
        self._reshape = reshape
        self._is_checked = False
        self.register_buffer("targets", targets, persistent=False)

    def forward(
        self, embeddings: Tensor, indices: Tensor, list_trained: Callable[[], Iterator[Tensor]]
    ) -> Tensor:
        """Return the function's value. ``list_trained`` gives all parameters of the run."""
        value = self._function(self._reshape(embeddings), self.targets[indices])
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(
                f"extra_loss must return a tensor with one number, got {found}; take the mean or "
                "the sum with torch"
            )
        if not self._is_checked:
            self._is_checked = True
            if set(_find_leaves(value, stop_at=embeddings)) - set(list_trained()):
                raise ValueError(
                    "extra_loss uses weights that train cannot find, so they would not be trained; "
                    "make it an nn.Module that holds them, or freeze them"
                )
        return value.reshape(())


def _find_leaves(output: Tensor, stop_at: Tensor) -> Iterator[Tensor]:
    """Yield the leaves of the autograd graph of ``output``, without going through ``stop_at``."""
    pending = [output.grad_fn]
    visited = {stop_at.grad_fn}
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        if hasattr(node, "variable"):  # The node of a leaf, whose class torch does not publish.
            yield node.variable


class ClassLoss(Objective):
    """The cross-entropy of a cosine classifier over all training classes.

    Feature maps are averaged to 2 x 2, so that one classifier fits crops of any size. They then go
    through a batch norm that has no parameters.
    """

    targets: Tensor  # The class of each item of the data set.

    def __init__(self, targets: Tensor, map_shapes: list[MapShape], config: TrainConfig) -> None:
        super().__init__()
        channels, height, width = max(map_shapes)
        if any(shape[0] != channels for shape in map_shapes):
            raise ValueError(
                "the embedding's width changes with crop_sizes, so one classifier cannot serve "
                "all sizes; end the encoder with adaptive pooling, or leave out crop_sizes"
            )
        self._pooled_size = (min(height, _POOLED_SIDE), min(width, _POOLED_SIDE))
        self._scale = config.scale
        self.register_buffer("targets", targets, persistent=False)

        n_classes = int(targets.max()) + 1
        n_features = channels * self._pooled_size[0] * self._pooled_size[1]
        # The CPU draws them, whatever the default device is, so a seed gives the same everywhere.
        generator = torch.Generator("cpu").manual_seed(config.seed)
        directions = torch.randn(n_classes, n_features, generator=generator, device="cpu")
        self.directions = nn.Parameter(l2_normalize(directions))

    def forward(
        self, embeddings: Tensor, indices: Tensor, support_counts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Classify every item of the batch, whether it is a support or a query."""
        rows = _pool_maps(embeddings, self._pooled_size).flatten(1)
        rows = F.batch_norm(rows, running_mean=None, running_var=None, training=True)
        cosines = l2_normalize(rows) @ l2_normalize(self.directions.to(rows.dtype)).T
        return loss_and_accuracy(self._scale * cosines, self.targets[indices])


def _pool_maps(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Average feature maps to a height and width of 1 or 2, as ``adaptive_avg_pool2d`` does.

    Apple's mps refuses adaptive pooling if the sizes do not divide, as from 3 x 3 to 2 x 2. With
    at most two windows per axis, the windows have equal sizes, so plain pooling can do the work.
    """
    kernel = []
    stride = []
    for side, n_windows in zip(maps.shape[2:], size, strict=True):
        kernel.append(math.ceil(side / n_windows))
        stride.append(max(side // n_windows, 1))
    pooled = F.avg_pool2d(maps, kernel, stride)
    return pooled.expand(-1, -1, *size)  # A side of length 1 gave one window, which is repeated.


class LeaveOneOutLoss(Objective):
    """The prototypical loss in which each item is a query, and all other items are its supports.

    The logits are the item's cosines to the class means, and the mean of its own class is taken
    without the item. The means come from a memory bank with the latest embedding of every item,
    so that any batch is compared with all classes. An item that is alone in its class cannot be
    a query, but its class still competes for the other items.
    """

    targets: Tensor  # The class of each item of the data set.
    has_classmates: Tensor  # Whether each item's class has another item.
    bank: Tensor  # The latest embedding of each item, with length 1.

    def __init__(
        self, targets: Tensor, embeddings: Tensor, map_shapes: list[MapShape], config: TrainConfig
    ) -> None:
        super().__init__()
        if any(math.prod(shape) != embeddings.shape[1] for shape in map_shapes):
            raise ValueError(
                "the embedding's width changes with crop_sizes, so objective='leave_one_out' "
                "cannot compare crops with whole images; end the encoder with adaptive pooling, "
                "or leave out crop_sizes"
            )
        class_sizes = targets.bincount()
        self._n_classes = len(class_sizes)
        self._scale = config.scale
        self.register_buffer("targets", targets, persistent=False)
        self.register_buffer("has_classmates", class_sizes[targets] > 1, persistent=False)
        self.register_buffer("bank", l2_normalize(at_least_float32(embeddings)))

    def forward(
        self, embeddings: Tensor, indices: Tensor, support_counts: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """Put the batch into the bank, and classify its items by the bank."""
        rows = l2_normalize(embeddings.flatten(1))
        answers = self.targets[indices]
        self.bank[indices] = rows.detach()

        # A class's sum has the direction of its mean, and only the direction matters to a cosine.
        zeros = rows.new_zeros(self._n_classes, rows.shape[1])
        class_sums = zeros.index_add(0, self.targets, self.bank)
        classmate_sums = class_sums[answers] - rows.detach()
        own_cosines = (rows * l2_normalize(classmate_sums)).sum(1, keepdim=True)
        cosines = rows @ l2_normalize(class_sums).T
        logits = self._scale * cosines.scatter(1, answers[:, None], own_cosines)

        # Items without classmates get the weight 0. Dropping them would change the shapes from
        # step to step, which a CUDA graph cannot do.
        is_query = self.has_classmates[indices].to(rows.dtype)
        weights = is_query / is_query.sum().clamp_min(1)
        losses = F.cross_entropy(logits, answers, reduction="none")
        is_correct = (logits.detach().argmax(1) == answers).to(rows.dtype)
        return losses @ weights, is_correct @ weights
