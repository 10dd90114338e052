"""The training loop, and the function that sets it up.

Each of the other files holds one thing that the loop uses:

- ``_config``: the user's options, and the schedules that follow from them.
- ``_refusals``: the arguments that do not go together.
- ``_batches``: the items that each step sees. ``_own_episodes`` takes them from a user's sampler.
- ``_augment``: random changes to a batch of images.
- ``_objectives``: the losses.
- ``_step``: the forward pass, the backward pass and the update. ``_muon`` is an optimiser for it.
- ``_validator``: the accuracy on held-out classes.
- ``_checkpoints``: saving a run to its folder, and resuming it.
- ``_settings``: the check that a resumed run is the same run.
- ``_contract``: what the encoder remembers about its training data.
- ``_process_state``: signals, random generators and warnings, which the whole process shares.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewshot._core import (
    Device,
    StateDict,
    device_of,
    in_mode,
    passes_inputs,
    progress_bar,
    resolve_device,
    unwrap,
)
from fewshot._data import CollateFn, Labelling
from fewshot._processes import (
    any_rank,
    copy_buffers_from_rank_0,
    rank_and_world_size,
    sum_over_ranks,
)
from fewshot._validation import PathLike
from fewshot.encoders import (
    Standardized,
    contract_of,
    declare,
    gives_feature_maps,
    innermost_encoder,
    snapshot_contract,
)
from fewshot.heads import MAML, Head, learned_parts, prototypes
from fewshot.training._batches import Batches
from fewshot.training._checkpoints import Checkpoint, Record, RunWriter, copy_weights
from fewshot.training._config import TrainConfig, learning_rate_at, list_stages, locate_step
from fewshot.training._contract import update_contract
from fewshot.training._objectives import ExtraLossFunction, Objective, build_objective
from fewshot.training._own_episodes import BatchSampler
from fewshot.training._process_state import defer_interrupts, fork_generators, show_warnings_once
from fewshot.training._refusals import check_arguments, check_head_suits_encoder
from fewshot.training._settings import describe_run, migrate_labels
from fewshot.training._step import Step
from fewshot.training._validator import Validator

Callback = Callable[[Record], object]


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
    callback: Callback | None = None,
    collate_fn: CollateFn | None = None,
    groups: Sized | None = None,
    validation_groups: Sized | None = None,
    sampler: BatchSampler | None = None,
    extra_loss: ExtraLossFunction | None = None,
) -> list[Record]:
    """Train ``encoder`` in place on episodes of ``dataset``.

    The encoder ends with the weights that did best on ``validation``, or with the last weights
    if there is no validation set. It stays on ``device``, returns to the mode that it came in,
    and takes over the data set's ``preprocess``. If the encoder comes in train mode, layers that
    you froze with ``eval()`` stay frozen. A run that fails before its first step is complete
    changes neither the encoder nor ``out``.

    In an initialised ``torch.distributed`` group, each process takes its own episodes, the
    gradients are averaged, and rank 0 writes the files. Ctrl-C and SIGTERM save a checkpoint and
    then raise ``KeyboardInterrupt``.

    Args:
        encoder: Any module that maps a batch to ``(B, D)`` embeddings. For a
            :class:`fewshot.encoders.Standardized`, the inner encoder is trained, and the
            statistics are computed from ``dataset`` at each checkpoint. With a
            :class:`fewshot.encoders.FeatureMaps`, the head gets ``(B, P, D)`` feature maps. With
            ``nn.Identity()``, it gets the inputs, as :class:`fewshot.heads.MAML` needs them.
        dataset: A map-style data set whose items are ``(input, label)`` pairs or dicts. If the
            parts of a ``ConcatDataset`` list their ``classes``, classes are matched by name.
        config: The settings of the run.
        validation: A data set of other classes, which is used to choose the best checkpoint.
        device: Where to train. The default is the device of the encoder, or else of the head.
        out: The folder for the run's settings, history and weights. It must be new or empty,
            unless the run is resumed.
        head: A differentiable head. The head may be a module, or a ``functools.partial`` with
            modules or parameters bound to it. Such weights are trained and saved with the encoder.
        resume: Continue the run in ``out``, or start the run if there is none. A run with the
            ``"halve"`` schedule, one crop size and no finish may be resumed with a larger
            ``n_episodes``.
        progress: Show progress bars on stderr.
        metadata: JSON values to store with the settings. They must be the same on resuming.
        callback: A function that every process calls with each new record. If it returns
            ``True``, the run ends as if it were complete.
        collate_fn: Makes a batch from items of either data set, as in :func:`fewshot.embed`.
        groups: One integer or string per item of ``dataset``, such as its speaker. Within a class
            of an episode, no group then gives both a support and a query.
        validation_groups: The same for ``validation``.
        sampler: A ``batch_sampler`` of your own, whose batches have the sizes in ``config``. The
            last ``n_query`` items of each class are its queries. The sampler is started again
            when it runs out, and several processes share out its batches. A resumed run skips the
            batches that it has seen, so the sampler must be seeded or use torch's generator.
        extra_loss: A function ``f(embeddings, targets)`` whose value is added to the loss. It gets
            the encoder's output for the whole episode. The targets number the data set's classes
            from 0, in the order of their labels. If it is a module, it is trained and stored too.

    Returns:
        The history, as a list of records. A record holds the ``episode``, the ``learning_rate``,
        and the mean ``loss`` and ``accuracy`` since the previous record. It also holds the
        ``val_accuracy`` if the encoder was validated at that episode, and any ``extra_loss``,
        which is a part of ``loss``.

    Raises:
        FloatingPointError: If the loss becomes infinite or NaN. The encoder and ``out`` then hold
            the last good checkpoint.

    Example:
        >>> data = torch.utils.data.TensorDataset(torch.randn(60, 8), torch.arange(6).repeat(10))
        >>> config = TrainConfig(n_way=3, n_support=2, n_query=2, n_episodes=100)
        >>> [record["episode"] for record in train(torch.nn.Linear(8, 4), data, config)]
        [50, 100]
    """
    check_arguments(config, validation, validation_groups, extra_loss, out, resume)
    if hasattr(encoder, "_orig_mod"):  # The caller has wrapped the encoder in torch.compile.
        config = replace(config, compile=True)
    encoder = unwrap(encoder)
    # The module to optimise: the encoder without any Standardized.
    body = encoder if gives_feature_maps(encoder) else innermost_encoder(encoder)
    head_parts = learned_parts(head)
    extra_parts = learned_parts(extra_loss)
    # The module that reads the inputs. Its contract says how they are prepared, and what it saw.
    network = head.encoder if isinstance(head, MAML) and passes_inputs(encoder) else encoder
    if device is None:
        device = device_of(encoder) or device_of(head_parts)
    device = resolve_device(device)
    rank, _ = rank_and_world_size()
    progress = progress and rank == 0
    if config.objective == "episodes" or validation is not None:  # Otherwise no head is called.
        check_head_suits_encoder(head, encoder, config)
    if body is not encoder and _is_trainable(head_parts):
        raise ValueError(
            "a head with weights cannot be trained on a Standardized encoder, because the head "
            "would learn from the inner encoder's embeddings and then be given standardised ones; "
            "train the head with encoder.encoder instead"
        )

    labelling = Labelling.of(dataset)
    labels = labelling.labels
    if resume and out:
        labels = migrate_labels(out, dataset, labels)
    batches = Batches(dataset, labels, config, device, network, collate_fn, groups, sampler)
    class_names = [labelling.names]
    validator = None
    if validation is not None:
        validator = Validator(validation, validation_groups, config, head, collate_fn, progress)
        class_names.append(validator.labelling.names)

    with ExitStack() as stack:
        writer = None
        checkpoint = Checkpoint()
        if out is not None:
            settings = describe_run(
                encoder,
                head,
                batches,
                validation,
                validation_groups,
                extra_loss,
                config,
                metadata or {},
            )
            writer = stack.enter_context(RunWriter(out, settings, writes=rank == 0))
            checkpoint = writer.read_checkpoint(resume)

        backup = _Backup(encoder, network, head_parts, extra_parts)
        loop = None
        try:
            update_contract(network, dataset, class_names, config)
            if network is not encoder:  # The run stores the contract with the encoder.
                declare(encoder, **vars(contract_of(network)))
            stack.enter_context(fork_generators(device, batches.seed_for_step(checkpoint.episode)))
            stack.enter_context(show_warnings_once())
            modules = [module.to(device) for module in (encoder, head_parts, extra_parts)]
            stack.enter_context(_enter_train_mode(*modules))
            objective = build_objective(body, head, extra_loss, batches, config).to(device)
            # On several processes, building the step waits for every rank. So all ranks have
            # read the folder before rank 0 writes to it.
            step = Step(body, objective, batches, config)
            stack.callback(step.release)
            loop = _Loop(
                encoder, head, objective, batches, step, config, checkpoint, validator, writer
            )
            loop.run(callback, progress)
        except Exception as error:
            took_a_step = loop is not None and loop.took_a_step
            _clean_up_after(error, took_a_step, checkpoint, backup, writer)
            raise
    return checkpoint.history


@dataclass
class _Loop:
    """Optimises an encoder and its objective, from ``checkpoint`` to the end of the run."""

    encoder: nn.Module
    head: Head
    objective: Objective
    batches: Batches
    step: Step
    config: TrainConfig
    checkpoint: Checkpoint
    validator: Validator | None
    writer: RunWriter | None
    took_a_step: bool = False

    def run(self, callback: Callback | None, progress: bool) -> None:
        """Take the remaining steps, and then load the best weights."""
        config = self.config
        device = self.batches.device
        start = self.checkpoint.count_steps_done(config.n_episodes)
        if self._is_out_of_patience():  # The run that is resumed has ended already.
            start = config.n_episodes
        # All ranks must stop at the same step. Agreeing on that makes GPUs wait for each other,
        # so several GPUs look for an interrupt only when they log.
        _, world_size = rank_and_world_size()
        can_stop_at_any_step = device.type != "cuda" or world_size == 1

        with (
            defer_interrupts() as was_interrupted,
            closing(self.batches.stream(start)) as batches,
            progress_bar("training", config.n_episodes, progress, start) as bar,
        ):
            self._begin()
            if start < config.n_episodes:
                self._forget_last_stop()

            for step_number, batch in enumerate(batches, start):
                # With a seed for each step, a resumed run draws the same random numbers.
                torch.default_generator.manual_seed(self.batches.seed_for_step(step_number))
                self.step(batch, step_number)
                self.took_a_step = True
                bar.update()

                episode = step_number + 1
                time_to_save = episode % config.checkpoint_every == 0
                time_to_save |= episode == config.n_episodes
                time_to_log = time_to_save or episode % config.log_every == 0
                stopping = False
                if time_to_log or can_stop_at_any_step:
                    stopping = any_rank(was_interrupted(), device)

                if time_to_log or stopping:
                    record = self._log(episode)
                    summary = f"loss {record['loss']:.3f}, {record['accuracy']:.1%}"
                    bar.set_postfix_str(summary, refresh=False)
                if time_to_save or stopping:
                    self._save(episode, validate=time_to_save)
                if time_to_log and self._callback_ends_run(callback):
                    self.checkpoint.ended_within = config.n_episodes
                    self._save(episode, validate=not time_to_save)  # Validate only once.
                    break
                if stopping or (time_to_save and self._is_out_of_patience()):
                    break

            # This call also keeps the other ranks here until rank 0 has saved.
            if any_rank(was_interrupted(), device):
                raise KeyboardInterrupt(f"stopped at episode {self.checkpoint.episode}")
        self._load_weights(*self.checkpoint.choose_weights())

    def _begin(self) -> None:
        """Load the checkpoint of a resumed run, or make the first checkpoint of a new run."""
        checkpoint = self.checkpoint
        if checkpoint.weights or checkpoint.objective is not None:  # An encoder may have none.
            self._load_weights(checkpoint.weights, checkpoint.objective)
            self.step.load_optimizer_states(checkpoint.optimizer, checkpoint.muon)
        else:
            self._update_checkpoint(episode=0)
        # A resumed run is written too. That repairs a folder whose run was killed between two
        # files of one save.
        self._write_checkpoint()

    def _forget_last_stop(self) -> None:
        """Remove from the history what was measured only because the run stopped there.

        The history of a resumed run then equals the history of a run that never stopped.
        """
        checkpoint = self.checkpoint
        if not checkpoint.history:
            return
        if checkpoint.totals is not None:
            checkpoint.history.pop()
            _, world_size = rank_and_world_size()
            self.step.totals += checkpoint.totals.to(self.batches.device) / world_size
        elif checkpoint.episode % self.config.checkpoint_every != 0:
            checkpoint.history[-1].pop("val_accuracy", None)

    def _log(self, episode: int) -> Record:
        """Add a record to the history, with the means since the previous record."""
        config = self.config
        history = self.checkpoint.history
        previous_episode = history[-1]["episode"] if history else 0
        _, world_size = rank_and_world_size()
        n_batches = (episode - previous_episode) * world_size
        totals = sum_over_ranks(self.step.totals)
        means = dict(zip(self.step.logged, (totals / n_batches).tolist(), strict=True))
        self._check_finite(means["loss"], episode)

        is_scheduled = episode % config.log_every == 0 or episode % config.checkpoint_every == 0
        self.checkpoint.totals = None if is_scheduled else totals.cpu()
        self.step.totals.zero_()
        stage, step_in_stage = locate_step(list_stages(config), episode - 1)
        record = {
            "episode": episode,
            "learning_rate": learning_rate_at(stage, step_in_stage),
            **means,
        }
        history.append(record)
        return record

    def _check_finite(self, loss: float, episode: int) -> None:
        """If training has diverged, go back to the last checkpoint and raise an error."""
        weights = [*self.encoder.parameters(), *self.objective.parameters()]
        are_finite = torch.stack([weight.isfinite().all() for weight in weights])
        if math.isfinite(loss) and are_finite.all():
            return
        self._load_weights(self.checkpoint.weights, self.checkpoint.objective)
        raise FloatingPointError(
            f"the loss or the weights became non-finite by episode {episode}; the last "
            f"good checkpoint, of episode {self.checkpoint.episode}, is kept. Lower "
            "learning_rate or scale, and check the data for NaN"
        )

    def _save(self, episode: int, *, validate: bool) -> None:
        """Make a checkpoint of the present weights, and write it to the run's folder."""
        checkpoint = self.checkpoint
        copy_buffers_from_rank_0(self.encoder, self.objective)
        torch.default_generator.manual_seed(self.config.seed)  # Items may have random transforms.
        if isinstance(self.encoder, Standardized):
            self.encoder.fit(self.batches.dataset, collate_fn=self.batches.collate_fn)
        if validate and self.validator is not None:
            accuracy = self.validator.measure(self.encoder, self.batches.device)
            checkpoint.history[-1]["val_accuracy"] = accuracy
        self._update_checkpoint(episode)
        if episode % self.config.checkpoint_every == 0:
            checkpoint.update_best()
        self._write_checkpoint()

    def _is_out_of_patience(self) -> bool:
        patience = self.config.patience
        if patience is None:
            return False
        n_without_gain = self.checkpoint.count_validations_since_best(self.config.checkpoint_every)
        return any_rank(n_without_gain >= patience, self.batches.device)

    def _callback_ends_run(self, callback: Callback | None) -> bool:
        """Give the newest record to the callback. Return whether any rank got ``True`` back."""
        answer = None
        if callback is not None:
            answer = callback(dict(self.checkpoint.history[-1]))
        if isinstance(answer, Tensor | np.generic):
            answer = answer.tolist()
        # Only True counts, because a logging call may return something else, such as a length.
        # A rank without a callback must take part in the vote too.
        return any_rank(answer is True, self.batches.device)

    def _update_checkpoint(self, episode: int) -> None:
        checkpoint = self.checkpoint
        checkpoint.episode = episode
        checkpoint.weights = copy_weights(self.encoder)
        checkpoint.objective = copy_weights(self.objective)
        checkpoint.optimizer, checkpoint.muon = self.step.get_optimizer_states()

    def _write_checkpoint(self) -> None:
        if self.writer is not None:
            self.writer.write(self.checkpoint, self.encoder, self.head)

    def _load_weights(
        self, encoder_weights: StateDict, objective_weights: StateDict | None
    ) -> None:
        self.encoder.load_state_dict(encoder_weights)
        if objective_weights is not None:
            self.objective.load_state_dict(objective_weights)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def _enter_train_mode(
    encoder: nn.Module, head_parts: nn.Module, extra_parts: nn.Module
) -> Iterator[None]:
    """Put all that is trained into train mode, with gradients on, and restore them after."""
    with ExitStack() as stack:
        # When only the head learns, the encoder's running statistics must not change either.
        stack.enter_context(in_mode(encoder, training=_is_trainable(encoder)))
        # A frozen part of the extra loss, such as a teacher, keeps its mode too.
        for module in [*head_parts.children(), *filter(_is_trainable, extra_parts.children())]:
            stack.enter_context(in_mode(module, training=True))
        stack.enter_context(torch.enable_grad())
        yield


class _Backup:
    """The weights, devices and contract that the trained modules had before the run."""

    def __init__(self, encoder: nn.Module, network: nn.Module, *other_parts: nn.Module) -> None:
        self._contracts = [snapshot_contract(encoder), snapshot_contract(network)]
        self._modules = [
            (module, device_of(module), copy_weights(module)) for module in (encoder, *other_parts)
        ]

    def restore(self) -> None:
        """Put everything back as it was."""
        for restore_contract in self._contracts:
            restore_contract()
        for module, device, weights in self._modules:
            module.to(device).load_state_dict(weights)


def _clean_up_after(
    error: Exception,
    took_a_step: bool,
    checkpoint: Checkpoint,
    backup: _Backup,
    writer: RunWriter | None,
) -> None:
    """Undo a run that failed before it achieved anything, so that the user can simply retry."""
    if not took_a_step:
        backup.restore()
    # After divergence the last good checkpoint is promised, even if it is that of episode 0.
    worth_keeping = checkpoint.episode > 0 or isinstance(error, FloatingPointError)
    if writer is not None and not (took_a_step and worth_keeping):
        writer.undo_writes()
