"""Running a recipe from start to end."""

import copy
import importlib.util
import time
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewshot import _files, plots
from fewshot._batches import Device
from fewshot._episodes import Episodes
from fewshot._geometry import unit
from fewshot._images import check_readable
from fewshot._preprocess import preprocess_of
from fewshot.datasets import ImageFolder, Preprocess
from fewshot.encoders import Conv4Encoder, ResNet12Encoder, load_encoder
from fewshot.evaluation import Evaluation, embed, evaluate
from fewshot.recipes._parts import HEADS, for_encoder, open_benchmark
from fewshot.recipes._recipe import Recipe, Task
from fewshot.training import train
from fewshot.training._processes import processes

_SCRATCH = {"conv4": Conv4Encoder, "resnet12": ResNet12Encoder}


@dataclass(frozen=True)
class Result:
    """A recipe's test, with the encoder's accuracy after and before training."""

    task: Task
    trained: Evaluation
    untrained: Evaluation


def run(
    recipe: Recipe,
    out: _files.PathLike,
    *,
    data: _files.PathLike | None = None,
    download: bool = False,
    device: Device = None,
    resume: bool = False,
    progress: bool = False,
) -> list[Result]:
    """Train and test a recipe, and store the run and its results in ``out``.

    With the ``plot`` extra it also saves learning curves and a picture of one test episode.
    On several processes, rank 0 tests and the others return an empty list.

    Args:
        recipe: The experiment. For ``"folder"`` data, its ways and queries are lowered to what
            the images allow.
        out: The run's folder.
        data: Where the data set is; by default ``data``.
        download: Fetch the data set if it is missing.
        device: By default the CPU.
        resume: Continue the run in ``out``.
        progress: Show progress bars on stderr.
    """
    started = time.perf_counter()
    rank, world_size = processes()
    encoder = None if recipe.encoder in _SCRATCH else load_encoder(recipe.encoder)
    if rank > 0:  # let rank 0 download and decode first
        torch.distributed.barrier()
    training, validation, test = _open(recipe, encoder, data, download)
    if rank == 0 and world_size > 1:
        torch.distributed.barrier()
    if recipe.dataset == "folder":
        recipe = _fitted_to(recipe, training, validation, test)
    for task in recipe.tests:  # fail now, not after training
        Episodes(test.targets, task.n_way, task.n_support, task.n_query)
    if encoder is None:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.config.seed)
            encoder = _SCRATCH[recipe.encoder](
                training.preprocess.channels, **recipe.encoder_options
            )
    untrained, head = copy.deepcopy(encoder), HEADS[recipe.head]

    metadata = {
        "recipe": {key: value for key, value in asdict(recipe).items() if key != "config"},
        "data": None if recipe.dataset == "glyphs" else str(Path(data or "data").resolve()),
    }
    history = train(
        encoder,
        training,
        recipe.config,
        validation=validation,
        device=device,
        out=out,
        head=head,
        resume=resume,
        progress=progress,
        metadata=metadata,
    )
    if rank > 0:
        return []

    after, before = (embed(e, test, device=device, progress=progress) for e in (encoder, untrained))
    if recipe.config.normalize:
        after, before = unit(after), unit(before)
    results = []
    for task in recipe.tests:
        sizes = {key: value for key, value in asdict(task).items() if key != "published"}
        scores = [evaluate(rows, test.targets, head=head, **sizes) for rows in (after, before)]
        results.append(Result(task, *scores))
    rows = [
        asdict(r.task)
        | {
            "accuracy": r.trained.accuracy,
            "ci95": r.trained.ci95,
            "untrained": r.untrained.accuracy,
        }
        for r in results
    ]
    folder = Path(out).expanduser()
    seconds = round(time.perf_counter() - started, 1)
    _files.save_json(folder / "results.json", "results", {"tests": rows, "seconds": seconds})
    if importlib.util.find_spec("matplotlib"):
        plots.learning_curves(history).savefig(folder / "curves.png")
        _draw_episode(recipe, test, after).savefig(folder / "episode.png")
    return results


def _open(
    recipe: Recipe, encoder: nn.Module | None, data: _files.PathLike | None, download: bool
) -> tuple[Any, Any, Any]:
    """Open the training, validation and test sets."""
    if recipe.dataset == "folder":
        if data is None:
            raise ValueError(
                "this recipe trains on your own images; say where they are with --data"
            )
        preprocess = preprocess_of(encoder) or Preprocess(size=recipe.size or 84)
        folder = ImageFolder(data, preprocess)
        training, validation, test = folder.split(seed=recipe.config.seed)
        check_readable(folder.paths)
        return training, validation if recipe.val_split else None, test
    if recipe.dataset == "glyphs" and data is not None:
        raise ValueError(
            "the glyphs data set reads no --data; `fewshot recipes` lists those that do"
        )

    def split(name: str, mirror: bool = False) -> Any:
        opened = open_benchmark(
            recipe.dataset, data, name, recipe.size, download=download, mirror=mirror
        )
        return for_encoder(opened, encoder)

    held_out = split(recipe.val_split) if recipe.val_split else None
    return split(recipe.train_split, recipe.mirror), held_out, split(recipe.test_split)


def _fitted_to(recipe: Recipe, training: Any, validation: Any, test: Any) -> Recipe:
    """Lower ways and queries to what a user's images allow, dropping tests they cannot supply."""
    config = recipe.config
    sizes = Counter(
        part.classes[target]
        for part in (training, validation, test)
        if part
        for target in part.targets
    )
    name, smallest = sizes.most_common()[-1]
    if smallest <= config.n_support:
        raise ValueError(
            f"class {name!r} has {smallest} images, but training with n_support="
            f"{config.n_support} needs {config.n_support + 1}; add images or remove the class"
        )
    config = replace(
        config,
        n_way=min(config.n_way, len(training.classes)),
        n_query=min(config.n_query, smallest - config.n_support),
        val_n_way=min(config.val_n_way or config.n_way, len(test.classes)),
    )
    tests = tuple(
        replace(
            t, n_way=min(t.n_way, len(test.classes)), n_query=min(t.n_query, smallest - t.n_support)
        )
        for t in recipe.tests
        if t.n_support < smallest
    )
    return replace(recipe, config=config, tests=tests)


def _draw_episode(recipe: Recipe, test: Any, embeddings: Tensor) -> Any:
    task = recipe.tests[0]
    n_way, n_support, n_query = min(task.n_way, 20), min(task.n_support, 5), min(task.n_query, 5)
    indices = Episodes(test.targets, n_way, n_support, n_query).episode(0, 0, 0).tolist()
    support, query = embeddings[indices].cpu().split([n_way * n_support, n_way * n_query])
    weights = torch.eye(n_way).repeat_interleave(n_support, 0)
    labels = [test.classes[test.targets[i]] for i in indices]
    columns = HEADS[recipe.head](support, weights, query).argmax(1).tolist()
    images = torch.stack([test[i][0] for i in indices])
    return plots.episode(
        images, labels, n_support, predictions=[labels[c * n_support] for c in columns]
    )
