"""Measuring a stored encoder with several heads, and finding the data to measure it on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn
from torch.utils.data import Dataset, Subset
from typing_extensions import Self

from fewshot._core import Device
from fewshot._data import labels_of, named_labels_of
from fewshot._media import TEXTS, Preparation, kind_of
from fewshot._sources import Table, read_table, subfolders
from fewshot._storage import find_run
from fewshot._validation import PathLike, Size, largest_of, read_size, warn
from fewshot.datasets import BENCHMARKS, ImageFolder, check_split, first_per_class
from fewshot.encoders import contract_of
from fewshot.evaluation import Evaluation, evaluate
from fewshot.heads import Head
from fewshot.recipes._heads import (
    MAML_NAME,
    Source,
    embed_for_heads,
    has_learned_frn,
    has_learned_maml,
    name_source,
    open_encoder,
    place_items,
    read_run_encoder,
    restore_learned_frn,
    restore_maml,
)
from fewshot.recipes._lake import LAKE_SETTING, score_lake_runs
from fewshot.recipes._recipe import FOLDER, check_choice, dataset_takes, look_up_head
from fewshot.training import describe_head

_DEFAULT_N_WAY = 5
_DEFAULT_N_QUERY = 15
_FEW_IMAGES = 10  # With fewer images in a class, the confidence interval is misleading.
_FOLDER_SPLITS = ("train", "val", "test")  # This is the order of ImageFolder.split.

_Heads = str | Head | Sequence[str | Head] | Mapping[str, str | Head]


@dataclass(frozen=True)
class Comparison:
    """What :func:`compare_heads` found.

    Attributes:
        setting: The name of the test data under the key ``data``, and the sizes of the episodes.
        results: The accuracy of each head, by the head's name. Subtract one result from another
            to get their paired difference.
    """

    setting: dict[str, Any]
    results: dict[str, Evaluation]


class _EpisodeOptions(TypedDict):
    """The arguments of ``evaluate`` that decide which episodes are drawn."""

    n_way: Size
    n_support: Size
    n_query: int
    n_episodes: int
    seed: int
    dirichlet: float | None


def compare_heads(
    source: Source,
    heads: _Heads | None = None,
    *,
    data: PathLike | None = None,
    dataset: str | None = None,
    split: str | None = None,
    download: bool = False,
    max_per_class: int | None = None,
    n_way: Size | None = None,
    n_support: Size = 1,
    n_query: int | None = None,
    n_episodes: int = 2000,
    seed: int = 0,
    dirichlet: float | None = None,
    device: Device = None,
    progress: bool = False,
) -> Comparison:
    """Embed a data set once and score heads on the same episodes, as ``fewshot evaluate`` does.

    For the run of a recipe, ``data``, ``dataset`` and ``split`` default to the recipe's test data.
    The arguments that are not described here are those of :func:`fewshot.evaluate` and
    :func:`fewshot.embed`.

    Each built-in head gets what it takes from the encoder, which is flat embeddings or feature
    maps. A head of your own gets feature maps if the run trained a
    :class:`fewshot.encoders.FeatureMaps`. If the run learned the three options of ``frn``, as a
    recipe does, then ``frn`` is scored with the learned values. If the run trained a
    :class:`fewshot.heads.MAML`, the name ``"maml"`` stands for that head, and the built-in
    functions get the embeddings of the network inside it. A head of your own then gets the inputs,
    as a MAML always does.

    Args:
        source: A run's folder, a Hugging Face model id, a local model folder, or an encoder as a
            module. To read your own images, that module needs a ``preprocess``.
        heads: One head or a list of heads, each of which is a built-in head's name, a function or a
            module. A result has the name of its function or class. To choose the names, pass a
            mapping from names to heads. If the run trained a head with weights, load them with
            :func:`fewshot.training.load_head` and pass that head here. The default is the run's
            learned ``frn`` or MAML, and ``"prototypes"`` for a run without a learned head.
        data: A folder with one subfolder per class, a CSV file, or a built-in data set's folder.
        dataset: How to read ``data``. This is one of the names that a :class:`Recipe` takes, or
            ``"lake-runs"``, whose episodes are fixed.
        split: The split to measure on. The default is the test split. Classes on which the encoder
            was trained are refused unless you name a split. ``"all"`` is the whole of a folder.
        download: Download the data set if it is missing.
        max_per_class: Use only this many images of each class.
        n_way: The number of classes in an episode, or a range. The default is 5, or all classes if
            there are fewer.
        n_query: The number of queries per class. The default is 15, or as many as the smallest
            class allows.
    """
    heads = _look_up_heads(source, heads, device)
    if dataset == "lake-runs":
        root = data or _RunData.read(source).data or "data"
        results = score_lake_runs(source, root, heads, device)
        return Comparison(dict(LAKE_SETTING), results)

    encoder = open_encoder(source)
    contract = contract_of(encoder)
    test = _open_test_data(source, contract.preprocess, data, dataset, split, download)
    images = Subset(test.images, first_per_class(labels_of(test.images), max_per_class))
    labels = named_labels_of(images)
    class_sizes = Counter(labels).values()

    if n_way is None:
        n_way = max(2, min(_DEFAULT_N_WAY, len(class_sizes)))
    n_way = read_size("n_way", n_way, minimum=2)
    n_support = read_size("n_support", n_support, minimum=1)
    if n_query is None:
        n_query = _choose_n_query(min(class_sizes), n_way, n_support, dirichlet)
    options = _EpisodeOptions(
        n_way=n_way,
        n_support=n_support,
        n_query=n_query,
        n_episodes=n_episodes,
        seed=seed,
        dirichlet=dirichlet,
    )
    # A trial with dummy embeddings finds any mistake in the options before the long embedding.
    evaluate(torch.zeros(len(labels), 1), labels, **options)
    if split is None:
        _refuse_seen_classes(contract.classes, test.classes)
    _warn_of_few_images(min(class_sizes))

    title = "testing" if progress else False
    embeddings = embed_for_heads(
        source, encoder, images, heads, batch_size=32, device=device, progress=title
    )
    results = {
        name: evaluate(place_items(embeddings[name], head), labels, head=head, **options)
        for name, head in heads.items()
    }
    setting = {"data": test.name, "n_classes": len(class_sizes), "n_images": len(images), **options}
    return Comparison(setting, results)


def _look_up_heads(source: Source, heads: _Heads | None, device: Device) -> dict[str, Head]:
    """Return the heads by the names that their results will have."""
    if heads is None:
        heads = _name_default_head(source)
    named = heads if isinstance(heads, Mapping) else _name_heads(heads)
    found: dict[str, Head] = {}
    for name, head in named.items():
        if head == MAML_NAME:
            found[name] = restore_maml(source).to(device)
        else:
            found[name] = restore_learned_frn(source, look_up_head(head))
    return found


def _name_heads(heads: str | Head | Sequence[str | Head]) -> dict[str, str | Head]:
    listed = [heads] if isinstance(heads, str) or callable(heads) else heads
    by_name: dict[str, str | Head] = {}
    for entry in listed:
        head = MAML_NAME if entry == MAML_NAME else look_up_head(entry)
        name = head if isinstance(head, str) else describe_head(head)
        if name in by_name and by_name[name] is not head:
            raise ValueError(
                f"two of the heads have the name {name!r}, so their results could not be told "
                "apart; pass a dict that gives each head its own name"
            )
        by_name[name] = head
    return by_name


def _choose_n_query(
    fewest_images: int, n_way: Size, n_support: Size, dirichlet: float | None
) -> int:
    available = fewest_images - largest_of(n_support)
    if dirichlet is not None:  # One class may then have to supply the queries of all classes.
        available //= largest_of(n_way)
    return max(1, min(_DEFAULT_N_QUERY, available))


def _name_default_head(source: Source) -> str:
    if has_learned_maml(source):
        return MAML_NAME
    if has_learned_frn(source):
        return "frn"
    stored = read_run_encoder(source)
    if stored is not None and stored.get("head"):
        raise ValueError(
            f"{source} was trained with a learned head, whose code a run does not store; build the "
            "head in Python, load its weights with fewshot.training.load_head, and pass it to "
            "fewshot.recipes.compare_heads, or name a built-in head with --head"
        )
    return "prototypes"


def _refuse_seen_classes(seen_classes: Sequence[str] | None, test_classes: Sequence[str]) -> None:
    overlap = set(seen_classes or ()).intersection(test_classes)
    if overlap:
        raise ValueError(
            f"the encoder was trained or validated on {len(overlap)} of these classes, such as "
            f"{min(overlap)!r}, so the result would not be its accuracy on new classes; leave them "
            "out, or name the split with --split, which is 'all' for a whole folder"
        )


def _warn_of_few_images(fewest_images: int) -> None:
    if fewest_images < _FEW_IMAGES:
        warn(
            f"a class has only {fewest_images} images, and the confidence interval covers only "
            "episodes from the given images; other images of these classes may give a quite "
            "different accuracy"
        )


# Finding the test data, when the user has left some of the choices to the run.


@dataclass(frozen=True)
class _RunData:
    """What a run's recipe says about its data. An encoder without a recipe has the defaults."""

    dataset: str | None = None
    data: str | None = None
    columns: dict[str, Any] | None = None  # The arguments of read_table, if the data is a table.
    size: int | None = None
    frame_ink: bool = False
    test_split: str = "test"
    seed: int = 0

    @classmethod
    def read(cls, source: Source) -> Self:
        """Read the settings of a run, if ``source`` is one."""
        if isinstance(source, nn.Module):
            return cls()
        folder = find_run(source)
        if not folder.has("settings"):
            return cls()
        settings = folder.read("settings")
        recipe = settings["metadata"].get("recipe", {})
        keys = ("dataset", "size", "frame_ink", "test_split")
        from_recipe = {key: recipe[key] for key in keys if key in recipe}
        data = settings["metadata"].get("data")
        columns = settings["metadata"].get("columns")
        return cls(data=data, columns=columns, seed=settings["config"]["seed"], **from_recipe)


@dataclass(frozen=True)
class _TestData:
    """Images that are prepared for the encoder, with the name that a report gives them."""

    name: str
    images: Dataset[object]
    classes: Sequence[str]


def _open_test_data(
    source: Source,
    preprocess: Preparation | None,
    data: PathLike | None,
    dataset: str | None,
    split: str | None,
    download: bool,
) -> _TestData:
    """Open the data set that the user named, or else the one on which the run was trained."""
    if kind_of(preprocess) is TEXTS:
        raise ValueError(
            f"{name_source(source)} reads texts, but encoders are measured on files; fit a model "
            "with this encoder and evaluate the model, or use embed and evaluate in Python"
        )
    run = _RunData.read(source)

    if dataset is not None and dataset != FOLDER:
        check_choice("dataset", dataset, BENCHMARKS)
        return _open_benchmark(dataset, run, preprocess, data, split, download)
    if dataset is None and run.dataset is not None and run.dataset in BENCHMARKS:
        if data is None:
            return _open_benchmark(run.dataset, run, preprocess, data, split, download)
        if dataset_takes(run.dataset, "root"):
            # If `data` does not hold the run's data set, it holds the user's own images.
            with suppress(FileNotFoundError):
                return _open_benchmark(run.dataset, run, preprocess, data, split, download)

    if preprocess is None:
        raise ValueError(
            f"{name_source(source)} has no preprocess, so it cannot read images; set its "
            "preprocess, or use embed and evaluate in Python"
        )
    return _open_own_images(run, preprocess, data, split)


def _open_benchmark(
    name: str,
    run: _RunData,
    preprocess: Preparation | None,
    data: PathLike | None,
    split: str | None,
    download: bool,
) -> _TestData:
    if name != run.dataset:
        run = _RunData()  # The run's folder, size and split belong to another data set.
    split = split or run.test_split
    images = BENCHMARKS[name].open(
        data or run.data,
        split,
        size=run.size,
        frame_ink=run.frame_ink,
        download=download,
        preprocess=preprocess,
    )
    return _TestData(f"{name} {split}", images, images.classes)


def _open_own_images(
    run: _RunData, preprocess: Preparation, data: PathLike | None, split: str | None
) -> _TestData:
    folder = None if data is None else Path(data).expanduser()
    split_name = split or "test"

    # The images on which the run was trained are split as they were then, with the run's seed.
    means_run_data = folder is None or str(folder.resolve()) == run.data
    if run.dataset == FOLDER and run.data and means_run_data and split != "all":
        run_data = run.data if run.columns is None else read_table(run.data, **run.columns)
        parts = ImageFolder(run_data, preprocess).split(seed=run.seed)
        check_split(split_name, _FOLDER_SPLITS)
        images = parts[_FOLDER_SPLITS.index(split_name)]
        return _TestData(f"{run.data} {split_name}", images, images.classes)

    if folder is None:
        raise ValueError(
            "there is no data to evaluate on; give --data with a folder per class or a CSV file, "
            "or name a built-in data set with --dataset"
        )
    split_folder = folder / split_name
    if split_folder.is_dir() and subfolders(split_folder):
        folder = split_folder
    elif split not in (None, "all"):
        raise ValueError(f"{folder} has no split {split!r} with class folders; leave out --split")
    images = ImageFolder(data if isinstance(data, Table) else folder, preprocess)
    return _TestData(str(folder), images, images.classes)
