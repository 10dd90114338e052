"""The commands that train and measure encoders."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from fewshot import recipes as library
from fewshot.cli._text import print_table
from fewshot.recipes._recipe import recipe_file
from fewshot.training._run import occupied


def train(arguments: Namespace) -> None:
    """Train a recipe, then test it."""
    name, data = arguments.recipe, arguments.data
    if (
        name
        and data is None
        and name not in library.names()
        and (Path(name).is_dir() or name.lower().endswith(".csv"))
    ):
        name, data = None, name
    fine_tuning = arguments.encoder not in (None, "conv4", "resnet12")
    name = name or ("glyphs" if data is None else "folder-finetune" if fine_tuning else "folder")
    recipe = library.load(name)
    changes = {
        key: value
        for key in ("n_episodes", "seed")
        if (value := getattr(arguments, key)) is not None
    }
    recipe = replace(recipe, config=replace(recipe.config, **changes))
    if arguments.encoder not in (None, recipe.encoder):
        recipe = replace(recipe, encoder=arguments.encoder, encoder_options={})
    out = arguments.out or _default_folder(Path(name).stem, arguments.resume)
    try:
        with _process_group(arguments.device) as device:
            results = library.run(
                recipe,
                out,
                data=data,
                download=arguments.download,
                device=device,
                resume=arguments.resume,
                progress=True,
            )
    except KeyboardInterrupt as interrupt:
        raise KeyboardInterrupt(
            f"{str(interrupt) or 'stopped'}; repeat the command with --resume to continue {out}"
        ) from None
    if results:
        rows = [
            [
                f"{r.task.n_way}-way {r.task.n_support}-shot",
                r.trained,
                r.untrained,
                "-" if r.task.published is None else f"{100 * r.task.published:.4g}%",
            ]
            for r in results
        ]
        print_table(["test accuracy", "trained", "untrained", "published"], rows)
        print(f"Intervals are 95%, over episodes. The run is in {out}")


def recipes(arguments: Namespace) -> None:
    """List the recipes, or print one."""
    if arguments.name:
        print(recipe_file(arguments.name).read_text(encoding="utf-8"), end="")
    else:
        print_table(
            ["recipe", "description"], [[n, library.load(n).description] for n in library.names()]
        )


def _default_folder(name: str, resume: bool) -> Path:
    """Return the first free one of ``runs/NAME``, ``runs/NAME-2``, ..., or the last taken one."""
    taken = free = Path("runs", name)
    for number in itertools.count(2):
        if not occupied(free):
            break
        taken, free = free, Path("runs", f"{name}-{number}")
    return taken if resume else free


@contextmanager
def _process_group(device: torch.device) -> Iterator[torch.device]:
    """Join the other processes that ``torchrun`` started, if any; yield this one's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()
