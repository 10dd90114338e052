"""The commands that train and measure encoders."""

import itertools
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from fewshot import recipes as library
from fewshot._storage import RunFolder, is_stored
from fewshot.cli._device import device_named
from fewshot.cli._reports import evaluate_model
from fewshot.cli._text import print_table, printable
from fewshot.encoders import from_scratch
from fewshot.heads import HEADS, is_transductive


def train(arguments: Namespace) -> None:
    """Train a recipe, then test it."""
    name, data = arguments.recipe, arguments.data
    if (
        name
        and data is None
        and name not in library.names()
        and (Path(name).expanduser().is_dir() or name.lower().endswith(".csv"))
    ):
        name, data = None, name
    fine_tuning = arguments.encoder not in (None, *from_scratch())
    name = name or ("glyphs" if data is None else "folder-finetune" if fine_tuning else "folder")
    recipe = library.load(name)
    changes = {
        key: value
        for key in ("n_episodes", "seed")
        if (value := getattr(arguments, key)) is not None
    }
    recipe = replace(recipe, config=replace(recipe.config, **changes))
    if arguments.max_per_class is not None:
        recipe = replace(recipe, max_per_class=arguments.max_per_class)
    if arguments.encoder not in (None, recipe.encoder):
        recipe = replace(recipe, encoder=arguments.encoder, encoder_options={})
    out = arguments.out or _default_folder(Path(name).stem, arguments.resume)
    try:
        with _process_group(device_named(arguments.device)) as device:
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
        print(f"Intervals are 95%, over episodes. The run is in {printable(out)}")


def evaluate(arguments: Namespace) -> None:
    """Test a fitted model, or measure an encoder with one head or several on the same episodes."""
    if is_stored(arguments.encoder, "classifier"):
        evaluate_model(arguments)
        return
    if arguments.encoder.lower().endswith(".onnx"):
        raise ValueError("evaluate takes the model that an ONNX file was exported from; pass that")
    if arguments.sheet:
        raise ValueError("--sheet draws the mistakes of a model from fewshot fit, not an encoder's")
    heads = arguments.head or ["prototypes"]
    options = "data dataset split download max_per_class "
    options += "n_way n_support n_query n_episodes seed dirichlet"
    values = {key: getattr(arguments, key) for key in options.split()}
    device = device_named(arguments.device)
    comparison = library.compare_heads(
        arguments.encoder, heads, device=device, progress=True, **values
    )
    setting, results = comparison.setting, [comparison.results[head] for head in heads]
    gains = [result - results[0] for result in results]
    if arguments.json:
        records = [
            {
                "head": head,
                "accuracy": r.accuracy,
                "ci95": r.ci95,
                "difference": g.accuracy,
                "difference_ci95": g.ci95,
            }
            for head, r, g in zip(heads, results, gains, strict=True)
        ]
        print(
            json.dumps(
                setting
                | {"accuracy": results[0].accuracy, "ci95": results[0].ci95, "heads": records},
                indent=1,
            )
        )
        return
    unbalanced = (
        f" on average (Dirichlet {arguments.dirichlet:g})" if setting.get("dirichlet") else ""
    )
    sizes = "{n_episodes} episodes, {n_way}-way {n_support}-shot, {n_query} queries per class"
    print(f"{printable(setting['data'])}: {sizes.format(**setting)}{unbalanced}")
    rows = [
        [
            head + " (transductive)" * is_transductive(HEADS[head]),
            result,
            f"{100 * gain.accuracy:+.2f} +- {100 * gain.ci95:.2f}" if i else "",
        ]
        for i, (head, result, gain) in enumerate(zip(heads, results, gains, strict=True))
    ]
    print_table(["head", "accuracy", f"paired difference to {heads[0]}" * (len(heads) > 1)], rows)


def recipes(arguments: Namespace) -> None:
    """List the recipes, or print one."""
    if arguments.name:
        print(library.recipe_file(arguments.name).read_text(encoding="utf-8"), end="")
    else:
        print_table(
            ["recipe", "description"], [[n, library.load(n).description] for n in library.names()]
        )


def _default_folder(name: str, resume: bool) -> Path:
    """Return the first free one of ``runs/NAME``, ``runs/NAME-2``, ..., or the last taken one."""
    taken = free = Path("runs", name)
    for number in itertools.count(2):
        if not RunFolder(free).occupied():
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
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise ValueError(
                "there are more processes than GPUs; start fewer, or pass --device cpu"
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()
