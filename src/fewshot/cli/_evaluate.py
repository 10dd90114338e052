"""``fewshot evaluate``, which tests a fitted model or measures an encoder."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import fewshot
from fewshot._display import Table
from fewshot._loading import find_model_class, is_onnx
from fewshot.cli._columns import (
    add_columns,
    note_columns,
    open_image_data,
    read_if_table,
    require_input_kind,
)
from fewshot.cli._flags import (
    ENCODER_SOURCES,
    add_device,
    add_download,
    add_max_per_class,
    open_model,
    parse_count,
    parse_device,
    select_flags,
    spell_flag,
)
from fewshot.cli._terminal import print_report, print_table, printable

if TYPE_CHECKING:
    from fewshot.recipes import Comparison

_FLAGS_FOR_ENCODERS = ("dataset", "split", "max_per_class", "n_way", "n_query", "head", "dirichlet")
_FLAGS_FOR_MODELS = ("sheet", "reject")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of this command."""
    add_device(parser)
    parser.add_argument(
        "encoder",
        metavar="MODEL_OR_ENCODER",
        help=f"A model is a file from fewshot fit. An encoder is {ENCODER_SOURCES}.",
    )
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="The test data: a folder with one subfolder per class, a table, or the folder of a "
        "built-in data set. For an encoder from fewshot train, the default is the data of its run.",
    )
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        help="How to read --data for an encoder: folder, lake-runs, or a built-in data set such "
        "as omniglot. The default is what the encoder's run used, or else folder.",
    )
    parser.add_argument(
        "--split",
        help="The split of the data set to measure an encoder on, or all for a whole folder. The "
        "default is test.",
    )
    add_download(parser)
    add_max_per_class(parser)
    parser.add_argument(
        "--n-way",
        type=parse_count,
        metavar="N",
        help="The number of classes in an episode. The default is 5, or all classes if there are "
        "fewer.",
    )
    parser.add_argument(
        "--n-support",
        type=parse_count,
        default=1,
        metavar="K",
        help="The number of labelled examples of each class in an episode. The default is 1.",
    )
    parser.add_argument(
        "--n-query",
        type=parse_count,
        metavar="N",
        help="The number of queries of each class in an episode. The default is 15, or as many as "
        "the smallest class allows.",
    )
    parser.add_argument(
        "--n-episodes",
        type=partial(parse_count, minimum=2),
        default=2000,
        metavar="N",
        help="The number of episodes. The default is 2000.",
    )
    parser.add_argument(
        "--head",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="The method that classifies the queries, such as ridge, kernel_ridge or tim. Name "
        "several to compare them on the same episodes. The name maml stands for the MAML that the "
        "run trained. The default is the run's learned maml or frn, and otherwise prototypes.",
    )
    parser.add_argument(
        "--dirichlet",
        type=float,
        metavar="ALPHA",
        help="Give the classes of an episode unequal numbers of queries, drawn from a Dirichlet "
        "distribution. The usual value is 2.",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="The random seed for the episodes. The default is 0."
    )
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    parser.add_argument(
        "--reject",
        action="store_true",
        default=None,
        help="Let a model withhold answers as predict --reject does, and test the other answers.",
    )
    parser.add_argument(
        "--sheet",
        metavar="PNG",
        help="Save a picture of a model's mistakes, which shows each beside its nearest example.",
    )
    add_columns(parser, with_separator=True)


def run(arguments: Namespace) -> None:
    """Test a model or measure an encoder, depending on what the first argument names."""
    if is_onnx(arguments.encoder) or find_model_class(arguments.encoder):
        _refuse_flags(arguments, _FLAGS_FOR_ENCODERS, "measuring an encoder", "a fitted model")
        _test_model(arguments)
    else:
        _refuse_flags(arguments, _FLAGS_FOR_MODELS, "a model from fewshot fit", "an encoder")
        _measure_encoder(arguments)


def _refuse_flags(arguments: Namespace, names: tuple[str, ...], purpose: str, found: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            flag = spell_flag(name)
            raise ValueError(
                f"{flag} is for {purpose}, but {arguments.encoder} is {found}; leave out {flag}"
            )


def _test_model(arguments: Namespace) -> None:
    """Compare a model's answers with the labels of a folder or a table."""
    from fewshot.cli._sheets import check_sheet, save_mistakes

    model = open_model(arguments.encoder, arguments.device)
    options = select_flags(model.report, model.rule.kind, arguments, "reject")
    kind = require_input_kind(model.preprocess)
    if arguments.data is None:
        raise ValueError(
            "testing a model needs labelled data; pass --data with a table, "
            "or with a folder that has one subfolder per class"
        )
    splits = fewshot._sources.splits_in(Path(arguments.data).expanduser())
    if splits is not None and not model.needs_labels:  # This is a product in MVTec's layout.
        arguments.data = str(splits.held_out[-1])
    elif splits is not None:
        raise ValueError(
            f"{arguments.data} holds splits, not classes; pass one of the splits as --data, "
            f"such as {splits.held_out[-1]}"
        )
    data = read_if_table(arguments.data, arguments, model, labelled=True)
    note_columns(data, kind, labelled=True)
    if arguments.sheet:
        test_files = [row.item for row in fewshot._sources.labelled_rows(data, kind)]
        files_in_use = [arguments.encoder, *test_files, *model.examples.names]
        check_sheet(arguments.sheet, kind, files_in_use, [arguments.data])

    scorecard = model.report(data, progress=True, **options).show(kind)
    if arguments.json:
        print(json.dumps(scorecard.record, indent=1))
    else:
        print_report([scorecard.headline, *scorecard.details])
    if arguments.sheet:
        save_mistakes(scorecard.mistakes, arguments.sheet)


def _measure_encoder(arguments: Namespace) -> None:
    """Score an encoder with one head, or with several heads on the same episodes."""
    comparison = fewshot.recipes.compare_heads(
        arguments.encoder,
        arguments.head,
        data=open_image_data(arguments.data, arguments),
        dataset=arguments.dataset,
        split=arguments.split,
        download=arguments.download,
        max_per_class=arguments.max_per_class,
        n_way=arguments.n_way,
        n_support=arguments.n_support,
        n_query=arguments.n_query,
        n_episodes=arguments.n_episodes,
        seed=arguments.seed,
        dirichlet=arguments.dirichlet,
        device=parse_device(arguments.device),
        progress=True,
    )
    heads = arguments.head or list(comparison.results)
    if arguments.json:
        print(json.dumps(_to_record(comparison, heads), indent=1))
    else:
        print(_describe_episodes(comparison))
        print_table(_tabulate_heads(comparison, heads))


def _to_record(comparison: Comparison, heads: list[str]) -> dict[str, object]:
    """Return the results for JSON. Each head is compared with the first one."""
    baseline = comparison.results[heads[0]]
    head_records = []
    for head in heads:
        result = comparison.results[head]
        difference = result - baseline
        head_records.append(
            {
                "head": head,
                "accuracy": result.accuracy,
                "ci95": result.ci95,
                "difference": difference.accuracy,
                "difference_ci95": difference.ci95,
            }
        )
    return {
        **comparison.setting,
        "accuracy": baseline.accuracy,
        "ci95": baseline.ci95,
        "heads": head_records,
    }


def _describe_episodes(comparison: Comparison) -> str:
    setting = comparison.setting
    line = (
        f"{printable(setting['data'])}: {setting['n_episodes']} episodes, "
        f"{setting['n_way']}-way {setting['n_support']}-shot, "
        f"{setting['n_query']} queries per class"
    )
    if setting.get("dirichlet"):
        line += f" on average (Dirichlet {setting['dirichlet']:g})"
    return line


def _tabulate_heads(comparison: Comparison, heads: list[str]) -> Table:
    """Return each head's accuracy, and for all but the first head its difference from the first."""
    first_head, *other_heads = heads
    baseline = comparison.results[first_head]
    if not other_heads:
        return Table(["head", "accuracy"], [[_name_head(first_head), baseline]])
    rows = [[_name_head(first_head), baseline, ""]]
    for head in other_heads:
        result = comparison.results[head]
        difference = result - baseline
        points = f"{100 * difference.accuracy:+.2f} +- {100 * difference.ci95:.2f}"
        rows.append([_name_head(head), result, points])
    return Table(["head", "accuracy", f"paired difference to {first_head}"], rows)


def _name_head(head: str) -> str:
    built_in = fewshot.heads.HEADS.get(head)
    is_transductive = built_in is not None and fewshot.heads.is_transductive(built_in)
    return f"{head} (transductive)" if is_transductive else head
