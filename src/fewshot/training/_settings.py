"""What makes a run the run it is, so that resuming can refuse another."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

from torch import nn

from fewshot._core import processes
from fewshot.datasets import content_checksum
from fewshot.encoders import Standardized
from fewshot.heads import Head, learned_parts
from fewshot.training._config import TrainConfig
from fewshot.training._feed import Feed

Settings = dict[str, Any]

# These change how fast a run goes, not what it is, so they may differ on resuming.
_SPEED = ("preload", "num_workers", "cuda_graph", "compile", "bfloat16")


def describe_run(
    encoder: nn.Module,
    head: Head,
    feed: Feed,
    validation: Any,
    config: TrainConfig,
    metadata: Mapping[str, Any],
) -> Settings:
    """Return the content of ``settings.json``."""
    parts = learned_parts(head)
    settings = {
        "config": asdict(config),
        "encoder": _describe_module(encoder),
        "head": _describe_head(head),
        "head_weights": _describe_weights(parts) if parts.state_dict() else None,
        "dataset": {
            "items": len(feed.dataset),
            "labels_checksum": feed.episodes.digest(),
            "content_checksum": content_checksum(feed.dataset),
        },
        "validation_items": None if validation is None else len(validation),
        "validation_checksum": None if validation is None else content_checksum(validation),
        "processes": processes()[1],
        "metadata": dict(metadata),
    }
    return json.loads(json.dumps(settings))


def conflicts(stored: Settings, new: Settings) -> list[str]:
    """Describe each difference that keeps ``new`` from resuming the ``stored`` run."""
    # A setting that a file lacks had its default. Any other key that it lacks goes unchecked.
    defaults = {f.name: f.default for f in fields(TrainConfig) if f.default is not MISSING}
    old = json.loads(json.dumps(stored | {"config": defaults | stored["config"]}))
    config = old["config"]
    for key in _SPEED:
        del config[key]
    recipe = old["metadata"].get("recipe")
    if isinstance(recipe, dict) and "test_split" in recipe:  # its data is known by its content
        old["metadata"].pop("data", None)
    if "head_weights" not in old and new["head_weights"]:  # then "head" holds their values
        del old["head"]
    for holder, now, key in (
        (old, new, "validation_checksum"),
        (old["dataset"], new["dataset"], "content_checksum"),
    ):
        if None in (holder.get(key), now[key]):
            holder.pop(key, None)
    found = []
    if new["config"]["n_episodes"] > config["n_episodes"]:
        before = config.pop("n_episodes")
        if config["schedule"] != "halve" or len(set(config["crop_sizes"])) > 1:
            found.append(
                f"n_episodes was {before}, now {new['config']['n_episodes']}, but only a run with "
                "the 'halve' schedule and one size of crop can be extended"
            )
    return found + list(_differences(old, new))


def _differences(old: Settings, new: Settings) -> Iterator[str]:
    for key, before in old.items():
        now = new.get(key)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now)
        elif before != now:
            hint = " (the data differs)" if key.endswith("_checksum") else ""
            yield f"{key} was {before!r}, now {now!r}{hint}"


def _describe_module(module: nn.Module) -> str:
    if isinstance(module, Standardized):
        options = f"smooth={module.smooth}" + (" and add_mirror" if module.add_mirror else "")
        options += " and join_turns" if module.join_turns else ""
        return f"{_describe_module(module.encoder)}, standardized with {options}"
    return f"{type(module).__name__}, {_describe_weights(module)}"


def _describe_weights(module: nn.Module) -> str:
    shapes = [(name, tuple(p.shape), p.requires_grad) for name, p in module.named_parameters()]
    size = sum(p.numel() for p in module.parameters())
    return f"{size} weights, layout {zlib.crc32(repr(shapes).encode()):08x}"


def _describe_head(head: Any) -> str:
    """Name a head and its bound options, without the values of those that are learned."""
    if isinstance(head, functools.partial):
        options = ", ".join(
            f"{key}={'learned' if learned_parts(value).state_dict() else value}"
            for key, value in sorted(head.keywords.items())
        )
        return f"{_describe_head(head.func)}({options})"
    return str(getattr(head, "__name__", type(head).__name__))
