"""Suggested labels beside random ones: python benchmarks/suggest.py DATA

pool_data.py describes DATA. Labels are spent in five rounds of one per class, and fewshot.fit
learns from them after each round. With --scale, it instead times suggesting 100 of 100,000
embeddings, and needs no data.
"""

import argparse
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pool_data
import torch
from cached_encoders import CachedTextEncoder, embed_photos
from measure import seconds

import fewshot

POOL_SIZE = 2000
N_ROUNDS = 5
REPORTED_ROUNDS = (1, 2, 5)


def choose_at_random(inputs, n, labelled, classifier, encoder):
    """The pool is in a random order, so its next items are a random choice."""
    return list(range(len(labelled), len(labelled) + n))


def choose_least_sure(inputs, n, labelled, classifier, encoder):
    if classifier is None:
        return list(range(n))
    confidence = classifier.predict_proba(inputs, batch_size=512).amax(1)
    confidence[labelled] = torch.inf
    return confidence.argsort(stable=True)[:n].tolist()


def choose_suggested(inputs, n, labelled, classifier, encoder):
    if classifier is None:
        return fewshot.suggest(inputs, n, encoder=encoder)
    return fewshot.suggest(inputs, n, classifier=classifier)


METHODS = {
    "Random": choose_at_random,
    "Random, then least sure first": choose_least_sure,
    "Suggested": choose_suggested,
}


def label_in_rounds(choose, pool, test, encoder, to_inputs):
    """Yield the accuracy on the test set after each of the reported rounds."""
    items, labels = zip(*pool, strict=True)
    test_items, test_labels = zip(*test, strict=True)
    labelled = []
    classifier = None
    for round_number in range(1, N_ROUNDS + 1):
        labelled += choose(to_inputs(items), len(set(test_labels)), labelled, classifier, encoder)
        examples = to_inputs([items[position] for position in labelled])
        answers = [labels[position] for position in labelled]
        classifier = fewshot.fit(examples, answers, encoder=encoder)
        if round_number in REPORTED_ROUNDS:
            yield classifier.score(to_inputs(test_items), test_labels, batch_size=512)


def compare(name, task, encoder, to_inputs, arguments):
    if arguments.validation:
        task = task.for_validation()
    # Each draw leaves some items out, so that the suggestions differ from draw to draw too.
    size = min(POOL_SIZE, int(0.9 * len(task.pool)))
    pools = []
    for seed in range(arguments.draws):
        drawn = np.random.default_rng(seed).permutation(len(task.pool))[:size]
        pools.append([task.pool[index] for index in drawn])
    for method, choose in METHODS.items():
        scores = [list(label_in_rounds(choose, p, task.test, encoder, to_inputs)) for p in pools]
        cells = " | ".join(f"{100 * mean:.2f}" for mean in np.mean(scores, 0))
        print(f"| {name} | {size} | {method} | {cells} |", flush=True)


def compare_on_texts(cache, arguments):
    encoder = CachedTextEncoder(cache)
    for name in ("banking77", "clinc150"):
        task = pool_data.load_intents(arguments.data, name)
        encoder.embed([text for text, _ in task.pool + task.test])
        compare(name, task, encoder, list, arguments)


def compare_on_photos(cache, arguments):
    row_of = {}
    splits = []
    for split, paths in zip(("pool", "test"), pool_data.list_ucmerced(arguments.data), strict=True):
        rows, encoder = embed_photos(paths, cache / f"ucmerced-{split}.pt")
        row_of.update(zip(paths, rows, strict=True))
        splits.append([(path, path.parent.name) for path in paths])

    def to_rows(paths):
        return torch.stack([row_of[path] for path in paths])

    compare("UC Merced", pool_data.Task(*splits), encoder, to_rows, arguments)


def time_suggesting():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(200, (100_000,), generator=generator)
    rows = torch.randn(100_000, 384, generator=generator)
    rows += torch.randn(200, 384, generator=generator)[labels]
    classifier = fewshot.fit(rows[:500], labels[:500])
    print(f"Without a model: {seconds(lambda: fewshot.suggest(rows, 100)):.1f} s")
    with_model = seconds(lambda: fewshot.suggest(rows, 100, classifier=classifier))
    print(f"With a model of 500 examples: {with_model:.1f} s")
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in kilobytes.
    print(f"Peak memory of the whole process: {kilobytes / 1024:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--validation", action="store_true", help="score a third of the pool")
    parser.add_argument("--cache", type=Path, help="a folder to keep the embeddings in")
    parser.add_argument("--draws", type=int, default=60)
    parser.add_argument("--scale", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # So few labels give many notes on small classes.
    if arguments.scale:
        time_suggesting()
        return
    if arguments.data is None:
        parser.error("pass DATA or --scale")
    print("| Data | Pool | Choice | 1 label per class | 2 | 5 |")
    with tempfile.TemporaryDirectory() as temporary:
        cache = arguments.cache or Path(temporary)
        cache.mkdir(exist_ok=True)
        compare_on_texts(cache, arguments)
        compare_on_photos(cache, arguments)


if __name__ == "__main__":
    main()
