"""``fewshot train``, which runs a recipe."""

from __future__ import annotations

import json
import math
import os
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import fewshot
from fewshot._display import Table
from fewshot._validation import Size, bounds_of
from fewshot.cli._columns import add_columns, open_image_data
from fewshot.cli._flags import (
    ENCODER_SOURCES,
    add_device,
    add_download,
    add_max_per_class,
    parse_count,
    parse_device,
)
from fewshot.cli._terminal import print_message, print_table, printable

if TYPE_CHECKING:
    import torch

    from fewshot.recipes import Recipe, Result, Task


class _Run(NamedTuple):
    """A finished run of a recipe."""

    seed: int
    folder: str
    results: list[Result]


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument(
        "recipe",
        nargs="?",
        metavar="RECIPE",
        help="The name of a built-in recipe, or a JSON file. The default is glyphs, or folder if "
        "you pass --data.",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="The folder that holds the recipe's data set, or your own images with one subfolder "
        "per class. The default is a folder named data.",
    )
    add_download(parser)
    parser.add_argument(
        "--out",
        metavar="RUN",
        help="The folder in which to store the run. The default is a new folder under runs/.",
    )
    parser.add_argument(
        "--n-episodes",
        type=int,
        metavar="N",
        help="Train for this many episodes, instead of the number in the recipe.",
    )
    parser.add_argument(
        "--cpu-bfloat16",
        action="store_true",
        help="On a CPU, train in bfloat16. This is faster only if the processor supports it.",
    )
    seed_flags = parser.add_mutually_exclusive_group()
    seed_flags.add_argument(
        "--seed",
        type=int,
        help="The random seed for the initial weights, the episodes, and the way in which your "
        "own classes are split for training and testing.",
    )
    seed_flags.add_argument(
        "--seeds",
        type=partial(parse_count, minimum=0),
        action="extend",
        nargs="+",
        metavar="SEED",
        help="Train once with each of these seeds, and print the mean and the standard deviation "
        "of the results. Each run is stored in the subfolder seed-SEED of --out, whose default is "
        "runs/RECIPE-seeds. A run that is already there is resumed.",
    )
    parser.add_argument(
        "--encoder",
        help="Pass conv4 or resnet12 to train from scratch. To fine-tune an encoder, pass "
        f"{ENCODER_SOURCES}.",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="Continue the run in --out. Without --out, continue the recipe's latest run.",
    )
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    add_max_per_class(parser)
    add_columns(parser)


def run(arguments: Namespace) -> None:
    """Train an encoder by a recipe, once or with several seeds, test it, and print the results."""
    name, data = _choose_recipe_and_data(arguments)
    recipe = _apply_flags(fewshot.recipes.load(name), arguments)
    if arguments.seeds:
        out = arguments.out or Path("runs", f"{Path(name).stem}-seeds")
        folders = _choose_seed_folders(out, arguments.seeds)
        how_to_continue = "repeat the command"
    else:
        out = arguments.out or _choose_run_folder(Path(name).stem, arguments.resume)
        folders = {recipe.config.seed: str(out)}
        how_to_continue = "repeat the command with --resume"

    try:
        runs = _run_each_seed(recipe, folders, data, arguments)
    except KeyboardInterrupt as interrupt:
        reason = str(interrupt) or "stopped"
        raise KeyboardInterrupt(f"{reason}; {how_to_continue} to continue {out}") from None

    if not runs[0].results:  # If there are several processes, only the first one has results.
        return
    if arguments.json:
        print(json.dumps(_to_record(runs), indent=1))
    elif len(runs) > 1:
        print_table(_tabulate_seeds(runs, recipe))
        print(
            f"Each +- is the standard deviation over the {len(runs)} seeds. "
            f"The runs are in {printable(out)}"
        )
    else:
        print_table(_tabulate_results(runs[0].results, recipe))
        print(
            "Each +- is a 95% confidence interval over the episodes. "
            f"The run is in {printable(runs[0].folder)}"
        )


def _run_each_seed(
    recipe: Recipe, folders: dict[int, str], data: str | None, arguments: Namespace
) -> list[_Run]:
    """Run the recipe with each seed, in that seed's folder."""
    from fewshot._processes import rank_and_world_size
    from fewshot._storage import RunFolder

    runs = []
    with _join_process_group(parse_device(arguments.device)) as device:
        rank, _ = rank_and_world_size()
        for seed, folder in folders.items():
            if arguments.seeds and rank == 0:
                action = "resuming" if RunFolder(folder).has("settings") else "starting"
                print_message("note", f"{action} the run with seed {seed} in {folder}")
            results = fewshot.recipes.run(
                replace(recipe, config=replace(recipe.config, seed=seed)),
                folder,
                data=open_image_data(data, arguments),
                download=arguments.download,
                device=device,
                resume=arguments.resume or bool(arguments.seeds),
                progress=True,
            )
            runs.append(_Run(seed, folder, results))
    return runs


def _choose_recipe_and_data(arguments: Namespace) -> tuple[str, str | None]:
    """Return the name or the file of the recipe, and the path of the data if the user gave one."""
    name = arguments.recipe
    data = arguments.data
    if name and data is None and _names_data(name):
        # "fewshot train photos" is short for "fewshot train --data photos".
        data = name
    elif name:
        return name, data

    if data is None:
        return "glyphs", None
    if arguments.encoder is None or arguments.encoder in fewshot.encoders.list_architectures():
        return "folder", data
    return "folder-finetune", data


def _names_data(argument: str) -> bool:
    """Whether the RECIPE argument is a folder or a table of images, and not a recipe."""
    if argument in fewshot.recipes.names():
        return False
    if Path(argument).expanduser().is_dir():
        return True
    is_recipe_file = argument.lower().endswith(".json")
    return fewshot._sources.is_table_file(argument) and not is_recipe_file


def _apply_flags(recipe: Recipe, arguments: Namespace) -> Recipe:
    """Return the recipe with the settings that the flags override."""
    config = recipe.config
    if arguments.n_episodes is not None:
        config = replace(config, n_episodes=arguments.n_episodes)
    if arguments.cpu_bfloat16:
        config = replace(config, cpu_bfloat16=True)
    if arguments.seed is not None:
        config = replace(config, seed=arguments.seed)
    recipe = replace(recipe, config=config)
    if arguments.max_per_class is not None:
        recipe = replace(recipe, max_per_class=arguments.max_per_class)
    if arguments.encoder is not None and arguments.encoder != recipe.encoder:
        # The recipe's options are for its own encoder, and would not suit another one.
        recipe = replace(recipe, encoder=arguments.encoder, encoder_options={})
    return recipe


def _choose_run_folder(name: str, resume: bool) -> Path:
    """Return the first free folder of ``runs/NAME``, ``runs/NAME-2`` and so on.

    To resume a run, return the folder before that one, which holds the latest run.
    """
    from fewshot._storage import RunFolder

    candidate = Path("runs", name)
    latest = candidate
    number = 1
    while RunFolder(candidate).is_occupied():
        latest = candidate
        number += 1
        candidate = Path("runs", f"{name}-{number}")
    return latest if resume else candidate


def _choose_seed_folders(out: str | Path, seeds: list[int]) -> dict[int, str]:
    """Return each seed's folder inside ``out``. All are checked before the first run starts."""
    from fewshot._storage import RunFolder

    if RunFolder(out).has("settings"):
        raise FileExistsError(
            f"{out} holds a single run, but --seeds stores one run per seed in subfolders; "
            "choose another folder with --out"
        )
    folders = {}
    for seed in seeds:
        if seed in folders:
            raise ValueError(f"--seeds has {seed} twice; give each seed once")
        folders[seed] = str(Path(out, f"seed-{seed}"))
        RunFolder(folders[seed]).check_start(resume=True)
    return folders


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[torch.device]:
    """Join any other processes that ``torchrun`` started, and yield the device of this process."""
    import torch
    import torch.distributed as dist

    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device
        return
    # torch imports this module during training. If the group exists by then, the module keeps it
    # alive for good, and the group's threads can abort the process while Python exits.
    import torch.distributed.nn

    if device.type == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise ValueError(
                "there are more processes than GPUs; start fewer processes, or pass --device cpu"
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        # torch 2.6 hangs here if the group's threads have not yet released their last tensors.
        time.sleep(0.1)
        dist.destroy_process_group()


# Reporting the results.


def _tabulate_results(results: Sequence[Result], recipe: Recipe) -> Table:
    rows = []
    for result in results:
        task = result.task
        rows.append([_name_task(task), result.trained, result.untrained, _format_published(task)])
    return Table(_make_header(recipe), rows)


def _tabulate_seeds(runs: list[_Run], recipe: Recipe) -> Table:
    """Return each test's mean and spread over the seeds, followed by each seed's own accuracy."""
    rows = []
    for task, by_seed in _group_by_task(runs).items():
        trained = _format_spread([result.trained.accuracy for result in by_seed.values()])
        untrained = _format_spread([result.untrained.accuracy for result in by_seed.values()])
        row = [_name_task(task), trained, untrained, _format_published(task)]
        for run in runs:
            result = by_seed.get(run.seed)
            row.append("-" if result is None else f"{result.trained.accuracy:.2%}")
        rows.append(row)
    return Table([*_make_header(recipe), *(f"seed {run.seed}" for run in runs)], rows)


def _to_record(runs: list[_Run]) -> dict[str, object]:
    """Return the results for JSON. Accuracies are fractions."""
    tests = []
    for task, by_seed in _group_by_task(runs).items():
        trained = [result.trained.accuracy for result in by_seed.values()]
        untrained = [result.untrained.accuracy for result in by_seed.values()]
        tests.append(
            {
                **fewshot.recipes.describe_task(task),
                "mean": statistics.fmean(trained),
                "std": _measure_spread(trained),
                "untrained_mean": statistics.fmean(untrained),
                "untrained_std": _measure_spread(untrained),
                "per_seed": [_describe_result(seed, result) for seed, result in by_seed.items()],
            }
        )
    return {
        "seeds": [run.seed for run in runs],
        "runs": [run.folder for run in runs],
        "tests": tests,
    }


def _describe_result(seed: int, result: Result) -> dict[str, object]:
    ci95 = result.trained.ci95
    return {
        "seed": seed,
        "accuracy": result.trained.accuracy,
        "ci95": ci95 if math.isfinite(ci95) else None,  # JSON has no infinity.
        "untrained": result.untrained.accuracy,
    }


def _group_by_task(runs: list[_Run]) -> dict[Task, dict[int, Result]]:
    """Return each test's results by seed.

    A seed decides how a user's own classes are split, and the tests are adapted to the split. So
    the runs may have different tests, which must not be averaged with each other.
    """
    by_task: dict[Task, dict[int, Result]] = {}
    for run in runs:
        for result in run.results:
            by_task.setdefault(result.task, {})[run.seed] = result
    return by_task


def _measure_spread(accuracies: list[float]) -> float | None:
    """Return the sample standard deviation, which a single value does not have."""
    return statistics.stdev(accuracies) if len(accuracies) > 1 else None


def _format_spread(accuracies: list[float]) -> str:
    mean = f"{statistics.fmean(accuracies):.2%}"
    spread = _measure_spread(accuracies)
    return mean if spread is None else f"{mean} +- {100 * spread:.2f}"


def _make_header(recipe: Recipe) -> list[str]:
    starting_point = (
        "untrained"
        if recipe.encoder in fewshot.encoders.list_architectures()
        else "before training"
    )
    return ["test accuracy", "trained", starting_point, "published"]


def _name_task(task: Task) -> str:
    name = f"{_format_size(task.n_way)}-way {_format_size(task.n_support)}-shot"
    if task.dirichlet is not None:
        name += f", Dirichlet {task.dirichlet:g}"
    return name


def _format_size(size: Size) -> str:
    lowest, highest = bounds_of(size)
    return str(lowest) if lowest == highest else f"{lowest}-to-{highest}"


def _format_published(task: Task) -> str:
    return "-" if task.published is None else f"{100 * task.published:.4g}%"
