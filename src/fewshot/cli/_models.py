"""The commands that make, use and export a classifier."""

import json
import os
import sys
from argparse import Namespace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fewshot import plots
from fewshot._batches import progress_bar
from fewshot._checks import require
from fewshot._images import check_readable, find_images, read_all, report
from fewshot._preprocess import preprocess_of
from fewshot.classifiers import PrototypicalClassifier
from fewshot.cli._text import print_table, printable
from fewshot.datasets import ImageFolder, Preprocess
from fewshot.encoders._stored import open_encoder
from fewshot.export import to_onnx

DEFAULT_ENCODER = "facebook/dinov2-small"
_BATCH_SIZE = 16
_SHEET_IMAGES = 100


def fit(arguments: Namespace) -> None:
    """Make a classifier from a few labelled images, or add to one."""
    out, keep = Path(arguments.out).expanduser(), arguments.keep
    check_readable(ImageFolder(arguments.examples, Preprocess(size=1)).paths)
    if arguments.add:
        if arguments.encoder:
            raise ValueError("--add uses the encoder that is in the model; leave out --encoder")
        classifier = PrototypicalClassifier.load(out)
    else:
        if out.exists() and not arguments.overwrite:
            raise FileExistsError(
                f"{out} exists; pass --add to add to it, or --overwrite to replace it"
            )
        encoder, scale, normalize = open_encoder(arguments.encoder or DEFAULT_ENCODER)
        classifier = PrototypicalClassifier(encoder, scale=scale, normalize=normalize)
    classifier.to(arguments.device).partial_fit(
        arguments.examples, batch_size=_BATCH_SIZE, progress=True
    )
    if classifier.counts.max() > 1:
        classifier.calibrate(
            keep=keep or (classifier.calibration.keep if classifier.calibration else 0.95)
        )
    classifier.save(out)

    accuracies = classifier.leave_one_out().items()
    rows = [
        [label, count, "needs a second example" if accuracy is None else f"{accuracy:.0%}"]
        for (label, accuracy), count in zip(accuracies, classifier.counts.tolist(), strict=True)
    ]
    print_table(["class", "examples", "leave-one-out accuracy"], rows)
    if classifier.calibration:
        share = classifier.calibration.keep
        print(f"Calibrated: predict --reject aims to keep {share:.0%} of known images.")
    else:
        print("Not calibrated: that needs more than one example per class.")
    print(f"Saved {out}")


def predict(arguments: Namespace) -> None:
    """Classify images."""
    paths = [path for source in arguments.images for path in _images_in(source)]
    if arguments.sheet:
        require("matplotlib", "plot")
    classifier = PrototypicalClassifier.load(arguments.model).to(arguments.device)
    if (preprocess := preprocess_of(classifier.encoder)) is None:
        raise ValueError(
            f"{arguments.model} was fitted on tensors and cannot read images; predict in Python"
        )

    # A broken file is reported at the end, so that it does not cost the answers for the others.
    failures: list[str] = []
    inputs = ((path, preprocess(image)) for path, image in read_all(paths, failures))
    answers: list[tuple[str, Any, float]] = []
    with progress_bar("predicting", len(paths), shown=True) as bar:
        while batch := list(islice(inputs, _BATCH_SIZE)):
            found = classifier._answers(torch.stack([x for _, x in batch]), arguments.reject)
            answers += [(path, *answer) for (path, _), answer in zip(batch, found, strict=True)]
            bar.update(len(batch))

    if arguments.json:
        records = [
            {"path": path, "label": label, "probability": None if label is None else probability}
            for path, label, probability in answers
        ]
        print(json.dumps(records, indent=1))
    else:
        for path, label, probability in answers:
            answer = (
                "\tnone of these" if label is None else f"{printable(label)}\t{probability:.3f}"
            )
            print(f"{printable(path)}\t{answer}")
    if arguments.sheet and (shown := answers[:_SHEET_IMAGES]):
        captions = [
            printable(Path(path).name)
            + "\n"
            + ("(none of these)" if label is None else f"{printable(label)} {p:.0%}")
            for path, label, p in shown
        ]
        plots.contact_sheet([path for path, _, _ in shown], captions).savefig(arguments.sheet)
        print(
            f"Saved {arguments.sheet} with {len(shown)} of {len(answers)} images", file=sys.stderr
        )
    report(failures)


def export(arguments: Namespace) -> None:
    """Write a classifier as ONNX."""
    classifier = PrototypicalClassifier.load(arguments.model)
    if len({Path(p).expanduser().resolve() for p in (arguments.out, arguments.model)}) == 1:
        raise ValueError("the ONNX file would replace the model; give it another name")
    to_onnx(classifier, arguments.out)
    print(f"Saved {arguments.out}")


def _images_in(source: str) -> list[str]:
    if not os.path.exists(source):
        raise FileNotFoundError(f"there is no image or folder at {source}")
    found = find_images(source) if os.path.isdir(source) else [source]
    if not found:
        raise ValueError(f"there are no images in {source}")
    return found
