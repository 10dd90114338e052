"""The training loop."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fewshot._batches import Device, device_of, in_mode, progress_bar, resolve, unwrap
from fewshot._episodes import Episodes
from fewshot._files import PathLike
from fewshot._geometry import unit, widen
from fewshot._preprocess import preprocess_of
from fewshot.datasets import labels_of
from fewshot.encoders._stored import SEEN_CLASSES
from fewshot.evaluation import embed, evaluate
from fewshot.heads import Head, prototypes
from fewshot.training._config import TrainConfig, learning_rate
from fewshot.training._feed import Feed
from fewshot.training._graph import Replayed
from fewshot.training._processes import (
    any_rank,
    copy_buffers_from_rank_0,
    deferred_ctrl_c,
    processes,
    wrap,
)
from fewshot.training._run import RunFolder, describe_encoder, describe_head, seen_classes
from fewshot.training._step import Step


def train(
    encoder: nn.Module,
    dataset: Any,
    config: TrainConfig,
    *,
    validation: Any = None,
    device: Device = None,
    out: PathLike | None = None,
    head: Head = prototypes,
    resume: bool = False,
    progress: bool = False,
    metadata: Mapping[str, Any] | None = None,
) -> list[dict[str, float]]:
    """Train ``encoder`` in place on episodes of ``dataset``.

    The encoder ends on ``device``, in the mode it came in, with the weights that did best on
    ``validation``, or else the last ones, and takes on the data set's ``preprocess``. If it comes
    in train mode, layers that you froze with ``eval()`` stay frozen.

    In an initialised ``torch.distributed`` group, each process takes its own episodes, gradients
    are averaged, and rank 0 writes. Ctrl-C saves first.

    Args:
        encoder: Any module that maps a batch to ``(B, D)``.
        dataset: Map-style, with ``(input, label)`` items.
        config: The settings.
        validation: A data set of other classes.
        device: By default the encoder's.
        out: The run's folder, for its settings, history and weights. It must be new or empty.
        head: A differentiable head. Its options are not trained.
        resume: Continue the run in ``out``, or start it if there is none.
        progress: Show a progress bar on stderr.
        metadata: JSON values to keep with the settings. They must match on resuming.

    Returns:
        A record per log point: ``episode``, ``learning_rate``, the mean ``loss`` and
        ``accuracy`` since the record before, and ``val_accuracy`` where it was measured.

    Raises:
        FloatingPointError: If the loss stops being finite. The encoder and ``out`` then hold
            the last good checkpoint.

    Example:
        >>> data = torch.utils.data.TensorDataset(torch.randn(60, 8), torch.arange(6).repeat(10))
        >>> config = TrainConfig(n_way=3, n_support=2, n_query=2, n_episodes=100)
        >>> [record["episode"] for record in train(torch.nn.Linear(8, 4), data, config)]
        [50, 100]
    """
    if resume and out is None:
        raise ValueError("resume=True needs out=, the folder of the run to continue")
    if hasattr(encoder, "_orig_mod"):
        config = replace(config, compile=True)
    encoder = unwrap(encoder)
    device = resolve(device_of(encoder) if device is None else device)
    cuda = device.type == "cuda"
    rank, world_size = processes()
    feed = Feed(dataset, config, device, rank, world_size, preprocess_of(encoder))
    validate = None if validation is None else _validator(validation, config, head)
    settings = {
        "config": asdict(config),
        "encoder": describe_encoder(encoder),
        "head": describe_head(head),
        "dataset": {"items": len(dataset), "labels_checksum": feed.episodes.digest()},
        "validation_items": None if validation is None else len(validation),
        "processes": world_size,
        "metadata": dict(metadata or {}),
    }
    classes = seen_classes(encoder, dataset, validation)
    folder = None if out is None else RunFolder(out, settings, classes)
    state = folder.check(resume) if folder else None
    vars(encoder)[SEEN_CLASSES] = classes
    name_is_free = preprocess_of(encoder) or not hasattr(encoder, "preprocess")
    if name_is_free and (preprocess := preprocess_of(dataset)):
        encoder.preprocess = preprocess  # type: ignore[assignment]

    with ExitStack() as stack:
        stack.enter_context(in_mode(encoder.to(device), training=True))
        stack.enter_context(torch.random.fork_rng([device] if cuda else []))
        if state is not None:
            encoder.load_state_dict(state["weights"])
        if cuda:
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(feed.seed(state["episode"] if state else 0))
        # DDP's constructor waits for every rank, so all have checked the folder before 0 writes.
        wrapped = wrap(encoder, config, device)
        captured = cuda and config.cuda_graph and world_size == 1
        step = Step(wrapped, head, feed.inputs, config, device, captured=captured)
        run_step = Replayed(step) if captured else step
        if state is None:
            state = {"episode": 0, "history": [], "best": None, "best_accuracy": -1.0}
        else:
            step.load_optimizer(state["optimizer"])
        history: list[dict[str, float]] = state["history"]

        def checkpoint(episode: int) -> None:
            moments = step.optimizer.state_dict()["state"]
            state.update(episode=episode, weights=_snapshot(encoder), optimizer=moments)
            if history and history[-1].get("val_accuracy", -1.0) > state["best_accuracy"]:
                state.update(best=state["weights"], best_accuracy=history[-1]["val_accuracy"])
            if folder and rank == 0:
                folder.save(state, encoder)

        interrupted = stack.enter_context(deferred_ctrl_c())
        if folder and rank == 0:
            folder.begin()
        checkpoint(logged := state["episode"])
        bar = stack.enter_context(
            progress_bar("training", config.n_episodes, progress and rank == 0, logged)
        )
        for episode, item in enumerate(feed.stream(logged), logged + 1):
            torch.default_generator.manual_seed(feed.seed(episode - 1))
            step.set_learning_rate(rate := learning_rate(config, episode - 1))
            run_step(item)
            bar.update()

            saving = episode % config.checkpoint_every == 0 or episode == config.n_episodes
            logging = saving or episode % config.log_every == 0
            # Ranks must stop at the same step. GPUs agree on it only where they sync anyway.
            may_stop = logging or not cuda or world_size == 1
            stopping = may_stop and any_rank(interrupted(), device)
            if not (logging or stopping):
                continue
            if world_size > 1:
                dist.all_reduce(step.totals)
            loss, accuracy = (step.totals / ((episode - logged) * world_size)).tolist()
            if not (math.isfinite(loss) and _finite(encoder)):
                encoder.load_state_dict(state["weights"])
                raise FloatingPointError(
                    f"the loss or the weights became non-finite by episode {episode}; the last "
                    f"good checkpoint, of episode {state['episode']}, is kept. Lower "
                    "learning_rate or scale, and check the data for NaN"
                )
            record = {"episode": episode, "learning_rate": rate, "loss": loss, "accuracy": accuracy}
            if saving and validate:
                copy_buffers_from_rank_0(encoder)
                record["val_accuracy"] = validate(encoder)
            history.append(record)
            step.totals.zero_()
            logged = episode
            bar.set_postfix(loss=f"{loss:.3f}", accuracy=f"{accuracy:.1%}", refresh=False)
            if saving or stopping:
                checkpoint(episode)
            if stopping:
                any_rank(True, device)  # no rank leaves before rank 0 has saved
                raise KeyboardInterrupt(f"stopped at episode {episode}")

        if state["best"] is not None:
            encoder.load_state_dict(state["best"])
        copy_buffers_from_rank_0(encoder)
        step.optimizer.zero_grad()
    return history


def _validator(dataset: Any, config: TrainConfig, head: Head) -> Callable[[nn.Module], float]:
    labels = labels_of(dataset)
    sizes: dict[str, Any] = {
        name: getattr(config, f"val_{name}") or getattr(config, name)
        for name in ("n_way", "n_support", "n_query")
    }
    try:
        Episodes(labels, **sizes)  # fail now, not after the first stretch of training
    except ValueError as error:
        raise ValueError(
            f"in the validation set, {error} (see val_n_way, val_n_support and val_n_query)"
        ) from None

    def validate(encoder: nn.Module) -> float:
        torch.default_generator.manual_seed(config.seed)  # for random transforms, on all ranks
        rows = widen(embed(encoder, dataset))
        rows = unit(rows) if config.normalize else rows
        return evaluate(
            rows, labels, **sizes, n_episodes=config.val_n_episodes, head=head, seed=config.seed
        ).accuracy

    return validate


def _snapshot(encoder: nn.Module) -> dict[str, Any]:
    return {
        key: value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        for key, value in encoder.state_dict().items()
    }


def _finite(encoder: nn.Module) -> bool:
    return bool(torch.stack([p.isfinite().all() for p in encoder.parameters()]).all())
