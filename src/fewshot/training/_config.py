"""The options of a training run, and the schedules that follow from them."""

import math
from dataclasses import dataclass, replace

from fewshot._core import MAX_EPISODES, check_scale
from fewshot._validation import Size, check_integers, check_side, largest_of, read_size
from fewshot.training._augment import Augment

_CHOICES = {
    "schedule": ("halve", "cosine", "triangle"),
    "objective": ("leave_one_out", "classes", "episodes"),
    "optimizer": ("adamw", "muon", "sgd"),
}
_SIZE_MINIMUMS = {"n_way": 2, "val_n_way": 2, "n_support": 1, "val_n_support": 1}
_INTEGER_MINIMUMS = {
    "n_query": 1,
    "n_episodes": 1,
    "halve_every": 1,
    "val_n_query": 1,
    "val_n_episodes": 1,
    "checkpoint_every": 1,
    "log_every": 1,
    "patience": 1,
    "seed": 0,
    "num_workers": 0,
}
_MAY_BE_NONE = ("val_n_way", "val_n_support", "val_n_query", "patience")
_WARM_UP_SHARE = 0.03  # The share of a run during which the "triangle" schedule rises.
_FINISH_RATE_SHARE = 0.25  # The share of the learning rate with which the finish starts again.


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How to train. The defaults are the paper's: Adam at 0.001, halved every 2,000 episodes.

    Args:
        n_way: The number of classes in an episode. With a pair ``(lowest, highest)``, which
            includes both ends, the number is drawn for each episode.
        n_support: The number of support items per class. With a pair, the number is drawn for
            each class.
        n_query: The number of query items per class.
        n_episodes: The number of optimiser steps. Each process takes one episode per step.
        learning_rate: The highest learning rate of the schedule.
        schedule: How the learning rate changes. ``"halve"`` halves it at fixed intervals.
            ``"cosine"`` lowers it to zero along a cosine. ``"triangle"`` raises it for the first
            3% of the run, and then lowers it to zero along a straight line.
        halve_every: The number of episodes between two halvings of the ``"halve"`` schedule.
        weight_decay: Decoupled weight decay, as in AdamW. SGD adds it to the gradient instead.
        scale: The factor on the head's logits, or on the cosines of the other objectives.
        normalize: Scale each embedding to length 1 before the head gets it. In a feature map, each
            position is scaled.
        augment: Random changes to the training images, which are made on the device.
        seed: The seed of the episodes, the augmentation and dropout.
        val_n_way: The classes in a validation episode, or a range. The default is ``n_way``.
        val_n_support: The supports per class in validation, or a range. The default is
            ``n_support``.
        val_n_query: The queries per class in validation. The default is ``n_query``.
        val_n_episodes: The number of validation episodes. Every validation uses the same ones.
        checkpoint_every: The run validates and saves once in this many episodes.
        log_every: The run adds a record to the history once in this many episodes. Between
            records, the CPU never waits for a GPU.
        preload: Keep a ``TensorDataset`` or a built-in data set on the device.
        num_workers: The number of processes that load a data set which is not preloaded.
        bfloat16: On CUDA, run the encoder in bfloat16 if the GPU supports that type.
        cuda_graph: On CUDA, capture the step once as a graph, and then replay the graph. A graph
            has fixed shapes, so none is used if ``n_way`` or ``n_support`` is a range.
        compile: Run the encoder through ``torch.compile``, which takes a while to start.
        objective: The loss. ``"episodes"`` classifies an episode's queries by its supports.
            ``"classes"`` learns one direction for each training class, and classifies all items
            of an episode by their cosines to these directions. The head then serves only for
            validation. ``"leave_one_out"`` draws batches of an episode's size from any classes,
            and classifies each item by its cosines to the class means of all other items.
        optimizer: ``"adamw"``, ``"sgd"`` or ``"muon"``. SGD has a momentum of 0.9. Muon updates
            the weights of the encoder's linear and convolution layers after the first one, and
            leaves all other parameters to AdamW.
        muon_factor: Muon's learning rate, as a multiple of ``learning_rate``.
        crop_sizes: Image sizes in pixels. The run is divided into equal parts, one for each size,
            and each part trains on images whose shorter side has that size. Starting with small
            images saves time. Validation uses the images as they are.
        finish: The share of the run, at its end, that trains on images which are not resampled.
            Resampling blurs an image, so an encoder that has seen nothing else does worse on sharp
            ones. The finish leaves out ``crop_sizes`` and the ``zoom`` and ``affine`` of
            ``augment``. It runs the schedule once more, at a quarter of the learning rate.
        cpu_bfloat16: On a CPU, run the encoder in bfloat16. This is faster only on a processor
            with instructions for that type, and much slower on any other.
        patience: End the run after this many validations in a row that do not beat the best one.

    Example:
        >>> TrainConfig(n_way=60, n_support=1, n_query=5, n_episodes=10_000).learning_rate
        0.001
    """

    n_way: Size
    n_support: Size
    n_query: int
    n_episodes: int
    learning_rate: float = 1e-3
    schedule: str = "halve"
    halve_every: int = 2000
    weight_decay: float = 0.0
    scale: float = 1.0
    normalize: bool = False
    augment: Augment | None = None
    seed: int = 0
    val_n_way: Size | None = None
    val_n_support: Size | None = None
    val_n_query: int | None = None
    val_n_episodes: int = 500
    checkpoint_every: int = 500
    log_every: int = 50
    preload: bool = True
    num_workers: int = 0
    bfloat16: bool = True
    cuda_graph: bool = True
    compile: bool = False
    objective: str = "episodes"
    optimizer: str = "adamw"
    muon_factor: float = 10.0
    crop_sizes: tuple[int, ...] = ()
    finish: float = 0.0
    cpu_bfloat16: bool = False
    patience: int | None = None

    def __post_init__(self) -> None:
        # Numbers are converted to Python's own types, because JSON cannot store those of NumPy.
        self._convert_sizes()
        self._convert_integers()
        self._convert_floats()
        self._convert_crop_sizes()
        self._check_ranges()
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
        if not isinstance(self.augment, Augment | None):
            raise TypeError("augment must be an Augment; put other transforms in the data set")
        if self.objective == "leave_one_out" and has_variable_episodes(self):
            raise ValueError(
                "objective='leave_one_out' draws batches of one size and no episodes, so n_way and "
                "n_support cannot be ranges; give numbers, or use objective='episodes'"
            )

    def _convert_sizes(self) -> None:
        for name, minimum in _SIZE_MINIMUMS.items():
            value = getattr(self, name)
            if value is None and name in _MAY_BE_NONE:
                continue
            object.__setattr__(self, name, read_size(name, value, minimum))

    def _convert_integers(self) -> None:
        for name, minimum in _INTEGER_MINIMUMS.items():
            value = getattr(self, name)
            if value is None and name in _MAY_BE_NONE:
                continue
            check_integers(minimum, **{name: value})
            object.__setattr__(self, name, int(value))

    def _convert_floats(self) -> None:
        for name in ("learning_rate", "weight_decay", "scale", "muon_factor", "finish"):
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, float(value))
            except (TypeError, ValueError):
                raise TypeError(f"{name} must be a number, got {value!r}") from None

    def _convert_crop_sizes(self) -> None:
        if not isinstance(self.crop_sizes, list | tuple):
            raise TypeError(f"crop_sizes must be a list of image sizes, got {self.crop_sizes!r}")
        for size in self.crop_sizes:
            check_side(crop_sizes=size)
        object.__setattr__(self, "crop_sizes", tuple(map(int, self.crop_sizes)))

    def _check_ranges(self) -> None:
        if self.val_n_episodes > MAX_EPISODES:
            raise ValueError(f"val_n_episodes must be at most {MAX_EPISODES:,}")
        if not 0 < self.muon_factor < math.inf:
            raise ValueError(f"muon_factor must be positive, got {self.muon_factor}")
        if not 0 <= self.finish < 1:
            raise ValueError(f"finish must be at least 0 and less than 1, got {self.finish}")
        check_scale(self.scale)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be at least 0, got {self.weight_decay}")


def has_variable_episodes(config: TrainConfig) -> bool:
    """Return whether the training episodes differ in size."""
    return isinstance(config.n_way, tuple) or isinstance(config.n_support, tuple)


def count_largest_batch(config: TrainConfig) -> int:
    """Return the number of items in the largest training episode."""
    return largest_of(config.n_way) * (largest_of(config.n_support) + config.n_query)


def list_stages(config: TrainConfig) -> list[TrainConfig]:
    """Describe the main part of a run, and its finish if it has one, as runs of their own."""
    n_finishing_steps = math.floor(config.finish * config.n_episodes)
    main = replace(config, n_episodes=config.n_episodes - n_finishing_steps, finish=0.0)
    if n_finishing_steps == 0:
        return [main]
    finish = replace(
        main,
        n_episodes=n_finishing_steps,
        learning_rate=_FINISH_RATE_SHARE * config.learning_rate,
        crop_sizes=(),
        augment=None if config.augment is None else replace(config.augment, zoom=1.0, affine=0.0),
    )
    return [main, finish]


def locate_step(stages: list[TrainConfig], step: int) -> tuple[TrainConfig, int]:
    """Return the stage that a step of the run belongs to, and the step's number in that stage."""
    if step < stages[0].n_episodes:
        return stages[0], step
    return stages[1], step - stages[0].n_episodes


def learning_rate_at(config: TrainConfig, step: int) -> float:
    """Return the learning rate of a step. Steps are counted from 0."""
    if config.schedule == "cosine":
        return config.learning_rate * (1 + math.cos(math.pi * step / config.n_episodes)) / 2
    if config.schedule == "triangle":
        n_warm_up_steps = math.ceil(_WARM_UP_SHARE * config.n_episodes)
        rising = (step + 1) / n_warm_up_steps
        falling = (config.n_episodes - step) / (config.n_episodes - n_warm_up_steps + 1)
        return config.learning_rate * min(rising, falling)
    n_halvings = step // config.halve_every
    return config.learning_rate * 0.5**n_halvings


def crop_size_at(config: TrainConfig, step: int) -> int | None:
    """Return the size of a step's images, or ``None`` if the images keep their own size."""
    if not config.crop_sizes:
        return None
    part = step * len(config.crop_sizes) // config.n_episodes
    return config.crop_sizes[part]
