"""A classifier from a few photos, beside logistic regression: python benchmarks/photos.py DATA

photo_data.py lists what DATA holds, and which images are used for the test and with --validation.
With --tune DOMAIN, it compares tuning with the frozen encoder there.
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from photo_data import BIRDS, FIVE_DOMAINS, VALIDATION, WIDTH, Embedded, load_codes, load_domains
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fewshot
from fewshot.datasets import ImageFolder

N_DRAWS = 20
DINOV2 = "facebook/dinov2-small"  # Tuning is measured with this smaller encoder.


class Draw(NamedTuple):
    rows: torch.Tensor
    labels: list[str]
    queries: torch.Tensor
    answers: list[str]
    encoder: Embedded

    def fit(self, **options):
        return fewshot.fit(self.rows, self.labels, encoder=self.encoder, **options)

    def score(self, **options):
        return self.fit(**options).score(self.queries, self.answers)

    def fit_only(self, taught, **options):
        """Fit the examples of some classes."""
        chosen = np.isin(self.labels, taught)
        labels = np.array(self.labels)[chosen].tolist()
        return self._replace(rows=self.rows[chosen], labels=labels).fit(**options)

    @property
    def classes(self):
        return list(dict.fromkeys(self.labels))


def draws(domain, n_support):
    """Yield examples and the other images, with the classes shuffled."""
    rng = np.random.default_rng(n_support)
    n_classes, n_images, _ = domain.rows.shape
    for _ in range(N_DRAWS):
        order = rng.permutation(n_classes)
        mixed = torch.stack([x[rng.permutation(n_images)] for x in domain.rows[order]])
        labels = np.array(domain.classes)[order, None].repeat(n_images, 1)
        parts = []
        for part in (slice(n_support), slice(n_support, None)):
            parts += [mixed[:, part].flatten(0, 1), labels[:, part].ravel().tolist()]
        yield Draw(*parts, Embedded(domain.names))


def accuracies(draw):
    """The codes are words without a meaning, which the text tower does embed."""
    regression = LogisticRegression(C=100, max_iter=1000).fit(draw.rows[:, -WIDTH:], draw.labels)
    cosines = draw.queries[:, -WIDTH:] @ torch.stack(list(draw.encoder.names.values())).T
    by_names = np.array(sorted(draw.classes))[cosines.argmax(1)]
    codes = dict(zip(draw.classes, CODES, strict=False))
    coded = draw._replace(
        labels=[codes[label] for label in draw.labels],
        answers=[codes[label] for label in draw.answers],
        encoder=Embedded(CODES),
    )
    return (
        np.mean(by_names == draw.answers),
        regression.score(draw.queries[:, -WIDTH:], draw.answers),
        draw._replace(encoder=Embedded({})).score(),
        coded.score(),
        draw.score(),
    )


def partly_taught(draw):
    """Only half of the classes have examples."""
    taught = draw.classes[::2]
    return [draw.fit_only(taught, classes=draw.classes).score(draw.queries, draw.answers)]


def rejection(draw):
    """Fit half of the classes; return each head's AUROC, and the default's share kept."""
    fitted = draw.classes[: (len(draw.classes) + 1) // 2]
    known = np.isin(draw.answers, fitted)
    classifiers = [draw.fit_only(fitted, head=head, keep=0.9) for head in ("prototypes", None)]
    aurocs = [roc_auc_score(known, -each.distances(draw.queries).amin(1)) for each in classifiers]
    answers = classifiers[1].predict(draw.queries[known], reject=True)
    return *aurocs, np.mean([answer is not None for answer in answers])


def planted(draw):
    """Give the first example, of a random class, another label; return whether it is suspected."""
    suspects = draw._replace(labels=[draw.labels[-1], *draw.labels[1:]]).fit().suspects()
    return [any(suspect.index == 0 for suspect in suspects[:3])]


def estimates(draw):
    """Return how far each head's leave-one-out accuracy is above that on the other images."""
    classifiers = [draw.fit(head=head) for head in ("prototypes", None)]
    return [
        np.mean(list(each.leave_one_out().values())) - each.score(draw.queries, draw.answers)
        for each in classifiers
    ]


def anomalies(draw):
    """Fit the first class alone; return each head's AUROC against the others."""
    is_other = np.array(draw.answers) != draw.classes[0]
    classifiers = [draw.fit_only(draw.classes[:1], head=head) for head in ("prototypes", None)]
    return [roc_auc_score(is_other, each.distances(draw.queries)[:, 0]) for each in classifiers]


def table(columns, measure, domains, shots):
    print(f"\n| Domain | Examples | {' | '.join(columns)} |")
    for n_support in shots:
        means = {
            name: 100 * np.mean([measure(draw) for draw in draws(domain, n_support)], 0)
            for name, domain in domains.items()
        }
        for name, values in (means | {"Mean": np.mean(list(means.values()), 0)}).items():
            print(
                f"| {name} | {n_support} | {' | '.join(f'{v:.1f}' for v in values)} |", flush=True
            )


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
        model = fewshot.fit(*examples, encoder=DINOV2, tune=tune, progress=True)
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
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"))
    parser.add_argument("--checks", action="store_true", help="measure rejection and suspects")
    parser.add_argument("--tune", metavar="DOMAIN")
    parser.add_argument("--seed", type=int, default=0, help="which images --tune draws")
    arguments = parser.parse_args()
    if arguments.tune:
        raise SystemExit(tuning(Path(arguments.data, arguments.tune), arguments.seed))
    warnings.filterwarnings("ignore", ".*can only place a threshold")
    parts = VALIDATION if arguments.validation else FIVE_DOMAINS
    domains = load_domains(arguments.data, parts, arguments.cache)
    if arguments.checks:
        table(["AUROC, prototypes", "AUROC, default", "Known kept of 90"], rejection, domains, (5,))
        table(["Estimate minus truth, prototypes", "Default"], estimates, domains, (2, 5))
        table(["Wrong label among the first three suspects"], planted, domains, (10,))
        steel = {"steel": domains["steel"]}
        table(["One class: AUROC, prototypes", "Default"], anomalies, steel, (5,))
        raise SystemExit
    CODES = load_codes(arguments.cache)
    columns = ["Names alone", "Logistic regression", "No names", "Codes", "Default"]
    table(columns, accuracies, domains, (1, 5))
    table(["Half of the classes by name"], partly_taught, domains, (1, 5))
    if not arguments.validation:
        table(columns, accuracies, load_domains(arguments.data, BIRDS, arguments.cache), (1, 5))
