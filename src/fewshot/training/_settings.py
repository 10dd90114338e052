"""The settings that identify a run, so that a run is never resumed as a different one."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping, Sized
from dataclasses import MISSING, asdict, fields
from typing import Any

from torch import nn

from fewshot._core import encode_labels
from fewshot._data import labels_of, unwrap_datasets
from fewshot._episodes import Episodes
from fewshot._processes import rank_and_world_size
from fewshot._storage import RunFolder
from fewshot._validation import Label, PathLike, warn
from fewshot.datasets import content_checksum
from fewshot.encoders import FeatureMaps, Standardized, pools_by_mean
from fewshot.heads import MAML, Head, learned_parts, options_of
from fewshot.training._batches import Batches, MapStyleDataset
from fewshot.training._config import TrainConfig

Settings = dict[str, Any]  # The content of settings.json, or an object inside it.

# These options change only how fast a run goes, so they may differ when the run is resumed.
_SPEED_OPTIONS = ("preload", "num_workers", "cuda_graph", "compile", "bfloat16", "cpu_bfloat16")


# Describing a run. Resuming compares these descriptions as text, so their wording must not change.


def describe_run(
    encoder: nn.Module,
    head: Head,
    batches: Batches,
    validation: MapStyleDataset | None,
    validation_groups: Sized | None,
    extra_loss: object,
    config: TrainConfig,
    metadata: Mapping[str, object],
) -> Settings:
    """Return the content of ``settings.json``."""
    head_parts = learned_parts(head)
    _, world_size = rank_and_world_size()
    settings = {
        "config": asdict(config),
        "encoder": _describe_encoder(encoder),
        "head": describe_head(head),
        "head_options": _describe_maml(head) if isinstance(head, MAML) else None,
        "head_weights": _describe_weights(head_parts) if head_parts.state_dict() else None,
        "dataset": {
            "items": len(batches.dataset),
            "labels_checksum": batches.sampler.digest(),
            "content_checksum": content_checksum(batches.dataset),
        },
        "validation_items": None if validation is None else len(validation),
        "validation_checksum": None if validation is None else content_checksum(validation),
        "validation_groups_checksum": _checksum_groups(validation_groups),
        "sampler": batches.describe_own_sampler(),
        "extra_loss": _describe_extra_loss(extra_loss),
        "processes": world_size,
        "metadata": dict(metadata),
    }
    return _copy_through_json(settings)


def _copy_through_json(settings: Settings) -> Settings:
    """Return the settings as they would be read back from a file, with lists for tuples."""
    return json.loads(json.dumps(settings))


def _checksum_groups(groups: Sized | None) -> int | None:
    if groups is None:
        return None
    _, codes = encode_labels(groups)
    return zlib.crc32(codes.tobytes())


def _describe_extra_loss(extra_loss: object) -> str | None:
    if extra_loss is None:
        return None
    return f"{describe_head(extra_loss)}, {_describe_weights(learned_parts(extra_loss))}"


def _describe_encoder(encoder: nn.Module) -> str:
    if pools_by_mean(encoder):
        return f"{type(encoder).__name__}, {_describe_weights(encoder)}, pooled by the mean"
    if isinstance(encoder, FeatureMaps):
        return f"{_describe_encoder(encoder.encoder)}, as feature maps"
    if not isinstance(encoder, Standardized):
        return f"{type(encoder).__name__}, {_describe_weights(encoder)}"
    options = [f"smooth={encoder.smooth}"]
    if encoder.add_mirror:
        options.append("add_mirror")
    if encoder.join_turns:
        options.append("join_turns")
    return f"{_describe_encoder(encoder.encoder)}, standardized with {' and '.join(options)}"


def _describe_maml(head: MAML) -> Settings:
    return options_of(head) | {"encoder": _describe_encoder(head.encoder)}


def _describe_weights(module: nn.Module) -> str:
    """Give the number of weights, and a checksum of their names, shapes and frozen state."""
    layout = [
        (name, tuple(parameter.shape), parameter.requires_grad)
        for name, parameter in module.named_parameters()
    ]
    n_weights = sum(parameter.numel() for parameter in module.parameters())
    return f"{n_weights} weights, layout {zlib.crc32(repr(layout).encode()):08x}"


def describe_head(head: object) -> str:
    """Name a head and the options that are bound to it. Learned values are left out."""
    if not isinstance(head, functools.partial):
        # A function has a name of its own, and any other head is named after its class.
        return str(getattr(head, "__name__", type(head).__name__))
    options = []
    for name, value in sorted(head.keywords.items()):
        is_learned = bool(learned_parts(value).state_dict())
        options.append(f"{name}=learned" if is_learned else f"{name}={value}")
    return f"{describe_head(head.func)}({', '.join(options)})"


# Comparing a stored run with the run that is about to resume it.


def find_conflicts(stored: Settings, new: Settings) -> list[str]:
    """Describe each difference that keeps a run with ``new`` settings from resuming a stored run.

    Only the keys of the stored settings are compared. So a setting that may differ is deleted
    from a copy of the stored settings.
    """
    old = _migrate_settings(stored, new)
    for name in _SPEED_OPTIONS:
        del old["config"][name]
    del old["config"]["patience"]  # It decides only where the run ends.
    if _identifies_data_by_content(old):
        old["metadata"].pop("data", None)  # The data may have been moved to another folder.
    _drop_unknown_checksum(old, new, "validation_checksum")
    _drop_unknown_checksum(old["dataset"], new["dataset"], "content_checksum")

    conflicts = []
    old_length = old["config"]["n_episodes"]
    new_length = new["config"]["n_episodes"]
    if new_length > old_length:
        del old["config"]["n_episodes"]
        if not _can_be_extended(old["config"]):
            conflicts.append(
                f"n_episodes was {old_length}, now {new_length}, but only a run with "
                "the 'halve' schedule, one crop size and no finish can be extended"
            )
    conflicts.extend(_describe_differences(old, new))
    return conflicts


def _drop_unknown_checksum(old: Settings, new: Settings, key: str) -> None:
    """Leave a checksum out of the comparison if either run could not compute it."""
    if old[key] is None or new[key] is None:
        del old[key]


def _can_be_extended(config: Settings) -> bool:
    """Return whether the steps so far would have been the same in a longer run."""
    has_one_size = len(set(config["crop_sizes"])) <= 1
    return config["schedule"] == "halve" and has_one_size and config["finish"] == 0


def _describe_differences(old: Settings, new: Settings) -> Iterator[str]:
    for key, old_value in old.items():
        new_value = new.get(key)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            yield from _describe_differences(old_value, new_value)
        elif old_value != new_value:
            hint = " (the data differs)" if key.endswith("_checksum") else ""
            yield f"{key} was {old_value!r}, now {new_value!r}{hint}"


# Migrating runs that were started by earlier releases.


def _migrate_settings(stored: Settings, new: Settings) -> Settings:
    """Return a copy of stored settings in the present form, so that they can be compared."""
    # An option that did not exist when the run was started had the effect of its default.
    defaults = {
        option.name: option.default
        for option in fields(TrainConfig)
        if option.default is not MISSING
    }
    settings = _copy_through_json(stored | {"config": defaults | stored["config"]})

    for option in ("head_options", "validation_groups_checksum", "sampler", "extra_loss"):
        settings.setdefault(option, None)

    # 0.1.0 computed no checksums of the inputs.
    settings.setdefault("validation_checksum", None)
    settings["dataset"].setdefault("content_checksum", None)

    # 0.1.0 had no "head_weights". It printed a head's weights into "head", and that text cannot
    # be compared with the present description of such a head.
    if "head_weights" not in settings and new["head_weights"]:
        del settings["head"]
    return settings


def _identifies_data_by_content(settings: Settings) -> bool:
    """Return whether this is the run of a recipe that stored a checksum of its data.

    A recipe of 0.1.0, which has no ``test_split``, identifies its data by the path alone.
    """
    recipe = settings["metadata"].get("recipe")
    return isinstance(recipe, dict) and "test_split" in recipe


def migrate_labels(run: PathLike, dataset: MapStyleDataset, labels: list[Label]) -> list[Label]:
    """Return the labels with which a stored run goes on.

    ``labels`` match the classes in the parts of a ``ConcatDataset`` by name, but 0.1.0 matched them
    by number. A run that was started in that way keeps the numbers.
    """
    folder = RunFolder(run)
    if len(unwrap_datasets(dataset)) == 1 or not folder.has("settings"):
        return labels
    stored_checksum = folder.read("settings")["dataset"]["labels_checksum"]
    numbers = labels_of(dataset)
    if stored_checksum == _checksum_labels(labels) or stored_checksum != _checksum_labels(numbers):
        return labels
    warn(
        f"{run} was started with the classes of the data set's parts merged by number, and it "
        "continues in that way; start a new run to match the classes by name"
    )
    return numbers


def _checksum_labels(labels: list[Label]) -> int:
    # The checksum does not depend on the size of the episodes, so the smallest size serves.
    return Episodes(labels, n_way=1, n_support=1, n_query=0).digest()
