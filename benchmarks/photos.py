"""A classifier from a few photos, beside logistic regression: python benchmarks/photos.py DATA

DATA holds eurosat-sample, trashnet, tomato, steel and cifar-fs/test, each with a folder per class.
The first 50 images of a class are the test data. With --validation, the next 30 and cifar-fs/val
are used instead. With --tune DOMAIN, it compares tuning with the frozen encoder there.
"""

import argparse
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn

import fewshot
from fewshot import embed
from fewshot.datasets import ImageFolder
from fewshot.encoders import PretrainedEncoder, declare

DOMAINS = ["eurosat-sample", "trashnet", "tomato", "steel", "cifar-fs"]
WIDTH, N_DRAWS = 384, 20


class SideBySide(nn.Module):
    """The layers that kernel ridge takes of the whole picture, to embed it once for all draws."""

    def __init__(self):
        super().__init__()
        self.encoder = PretrainedEncoder("facebook/dinov2-small")
        self.preprocess = replace(self.encoder.preprocess, resize=None, keep_aspect=False)

    def forward(self, images):
        return torch.cat([nn.functional.normalize(x) for x in self.encoder.layers(images)], 1)


def embed_domains(root, validation):
    """Return each domain's (classes, images, D) rows, and the seconds that one image's layers take.

    A row holds those layers, and then the usual embedding of the usual crop, for the baselines.
    """
    encoder, domains, seconds = SideBySide(), {}, 0
    part = slice(50, 80) if validation else slice(50)
    for name in DOMAINS[validation:]:  # the satellite sample has no images to spare
        split = ("val" if validation else "test") if name == "cifar-fs" else ""
        files = ImageFolder(Path(root, name, split), encoder.preprocess)
        paths, targets = np.array(files.paths), np.array(files.targets)
        classes = range(0, len(files.classes), 2 if name == "cifar-fs" else 1)
        chosen = np.stack([paths[targets == c][part] for c in classes])
        started = time.perf_counter()
        rows = embed(encoder, chosen.ravel(), batch_size=16, progress=name)
        seconds += time.perf_counter() - started
        usual = embed(encoder.encoder, chosen.ravel(), batch_size=16, progress=name)
        domains[name] = torch.cat([rows, nn.functional.normalize(usual)], 1).view(*chosen.shape, -1)
    n_images = sum(len(rows.flatten(0, 1)) for rows in domains.values())
    return domains, seconds / n_images


def default(rows, labels, keep=0.95):
    declare(layers := nn.ConstantPad1d((0, -WIDTH), 0), widths=(WIDTH,) * 8)
    return fewshot.fit(rows, labels, encoder=layers, keep=keep)


def prototypes(rows, labels, keep=0.95):
    usual = nn.ConstantPad1d((WIDTH - rows.shape[1], 0), 0)  # the last part alone
    return fewshot.fit(rows, labels, encoder=usual, head="prototypes", keep=keep)


def draws(rows, n_support):
    """Yield examples, their labels, the other images and theirs, with the classes shuffled."""
    rng = np.random.default_rng(n_support)
    labels = torch.arange(len(rows))[:, None].expand(rows.shape[:2])
    for _ in range(N_DRAWS):
        mixed = torch.stack([x[rng.permutation(len(x))] for x in rows[rng.permutation(len(rows))]])
        parts = slice(n_support), slice(n_support, None)
        yield [each[:, part].flatten(0, 1) for part in parts for each in (mixed, labels)]


def accuracies(rows, labels, queries, answers):
    regression = LogisticRegression(C=100, max_iter=1000).fit(rows[:, -WIDTH:], labels)
    return (
        prototypes(rows, labels).score(queries, answers),
        regression.score(queries[:, -WIDTH:], answers),
        default(rows, labels).score(queries, answers),
    )


def rejection(rows, labels, queries, answers):
    """Fit half of the classes; return each head's AUROC, and the default's share kept."""
    known, fitted = answers <= labels.max() // 2, labels <= labels.max() // 2
    classifiers = [fit(rows[fitted], labels[fitted], keep=0.9) for fit in (prototypes, default)]
    kept = [label is not None for label in classifiers[1].predict(queries[known], reject=True)]
    return *(roc_auc_score(known, -c.distances(queries).amin(1)) for c in classifiers), np.mean(
        kept
    )


def planted(rows, labels, *_):
    """Give the first example, of a random class, another label; return whether it is suspected."""
    labels = torch.cat([labels[-1:], labels[1:]])
    return [any(suspect.index == 0 for suspect in default(rows, labels).suspects()[:3])]


def estimates(rows, labels, queries, answers):
    """Return each head's leave-one-out accuracy, and its accuracy on the other images."""
    classifiers = [fit(rows, labels) for fit in (prototypes, default)]
    return [
        figure
        for c in classifiers
        for figure in (np.mean(list(c.leave_one_out().values())), c.score(queries, answers))
    ]


def anomalies(rows, labels, queries, answers):
    """Fit the first class alone; return each head's AUROC against the others."""
    classifiers = [fit(rows[labels == 0], labels[labels == 0]) for fit in (prototypes, default)]
    return [roc_auc_score(answers != 0, c.distances(queries)[:, 0]) for c in classifiers]


def table(columns, measure, domains, shots):
    print(f"\n| Domain | Examples | {' | '.join(columns)} |")
    for n_support in shots:
        means = {
            name: 100 * np.mean([measure(*draw) for draw in draws(rows, n_support)], 0)
            for name, rows in domains.items()
        }
        for name, values in (means | {"Mean": np.mean(list(means.values()), 0)}).items():
            print(
                f"| {name} | {n_support} | {' | '.join(f'{v:.1f}' for v in values)} |", flush=True
            )


def solving(domains, seconds_per_image):
    rows = torch.cat([each[:, :25] for each in domains.values()])[:40]
    started = time.perf_counter()
    default(rows.flatten(0, 1), torch.arange(len(rows)).repeat_interleave(25))
    seconds, n = time.perf_counter() - started, 25 * len(rows)
    print(f"\n{n} examples: {seconds:.1f} s to solve and calibrate, ", end="")
    print(f"{n * seconds_per_image:.0f} s to embed")


def tuning(folder, seed):
    """Fit 20 random images of each class, and test on 60 others."""
    files, rng = ImageFolder(folder, None), np.random.default_rng(seed)
    paths, targets = np.array(files.paths), np.array(files.targets)
    chosen = np.stack([rng.permutation(paths[targets == c])[:80] for c in np.unique(targets)])
    examples, queries = (
        (part.ravel().tolist(), np.arange(len(part)).repeat(part.shape[1]))
        for part in (chosen[:, :20], chosen[:, 20:])
    )
    print("| Encoder | Accuracy | Leave-one-out | Kept of 95 / 90 / 80 | Seconds |")
    for tune in (False, True):
        started = time.perf_counter()
        model = fewshot.fit(*examples, tune=tune, progress=True)
        seconds = time.perf_counter() - started
        nearest, columns = model.distances(queries[0], batch_size=16).min(1)
        limits = [model.calibrate(keep=keep).calibration.threshold for keep in (0.95, 0.9, 0.8)]
        kept = " / ".join(f"{100 * (nearest <= limit).float().mean():.1f}" for limit in limits)
        figures = np.mean(columns.numpy() == queries[1]), np.mean([*model.leave_one_out().values()])
        cells = ["Tuned" if tune else "Frozen", *(f"{100 * x:.1f}" for x in figures), kept]
        print(f"| {' | '.join(cells)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--cache", type=Path, help="a file to keep the embeddings in")
    parser.add_argument("--tune", metavar="DOMAIN")
    parser.add_argument("--seed", type=int, default=0, help="which images --tune draws")
    arguments = parser.parse_args()
    if arguments.tune:
        raise SystemExit(tuning(Path(arguments.data, arguments.tune), arguments.seed))
    if arguments.cache and arguments.cache.exists():
        domains, seconds_per_image = torch.load(arguments.cache)
    else:
        domains, seconds_per_image = embedded = embed_domains(arguments.data, arguments.validation)
        if arguments.cache:
            torch.save(embedded, arguments.cache)
    warnings.filterwarnings("ignore", ".*can only place a threshold")
    columns = ["Prototypes", "Logistic regression", "Default"]
    table(columns, accuracies, domains, (1, 5, 20))
    columns = ["AUROC, prototypes", "AUROC, default", "Known kept of 90"]
    table(columns, rejection, domains, (5, 20))
    columns = ["Prototypes, estimate", "Prototypes, true", "Default, estimate", "Default, true"]
    table(columns, estimates, domains, (2, 3, 5))
    table(["Wrong label among the first three suspects"], planted, domains, (10,))
    table(
        ["One class: AUROC, prototypes", "Default"], anomalies, {"steel": domains["steel"]}, (5, 20)
    )
    solving(domains, seconds_per_image)
