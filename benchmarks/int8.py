"""The 8-bit export beside the float32 one: python benchmarks/int8.py DATA [TASK ...]

DATA holds intents/banking77, eurosat-sample, and ucmerced with train and test. Each model is fitted
on 5 examples per class. Both of its files are served by fewshot.runtime. With --speed, only the
time is measured, from texts or files to answers.

On a small test set, a few lucky or unlucky photos decide the difference. So --redraw embeds all
photos of a task with the encoders in both files, and compares them over many draws of the examples.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from cached_encoders import WIDTH
from measure import compare

import fewshot
from fewshot import runtime
from fewshot.encoders import declare
from fewshot.export import to_onnx

N_EXAMPLES = 5
N_PHOTOS_TESTED = 45  # of each class
N_REDRAWS = 30
N_TIMED = {"text": 512, "path": 24}


def read_texts(root):
    def read(name):
        with open(root / "intents/banking77" / name, newline="", encoding="utf-8") as file:
            return [(row["text"], row["label"]) for row in csv.DictReader(file)]

    return read(f"train_{N_EXAMPLES}.csv"), read("test.csv")


def read_photos(root, pattern):
    photos_by_class = {}
    for path in sorted(root.glob(pattern)):
        photos_by_class.setdefault(path.parent.name, []).append((path, path.parent.name))
    examples = []
    test = []
    for photos in photos_by_class.values():
        order = np.random.default_rng(0).permutation(len(photos))
        examples += [photos[position] for position in order[:N_EXAMPLES]]
        test += [photos[position] for position in order[N_EXAMPLES:][:N_PHOTOS_TESTED]]
    return examples, test


TASKS = {
    "banking77-minilm": (read_texts, "sentence-transformers/all-MiniLM-L6-v2"),
    "banking77-e5": (read_texts, "intfloat/e5-small-v2"),
    "eurosat": (partial(read_photos, pattern="eurosat-sample/*/*"), "facebook/dinov2-small"),
    "ucmerced": (partial(read_photos, pattern="ucmerced/*/*/*"), "facebook/dinov2-small"),
}


def answer(file, items):
    """Return the nearest class of each item, and whether the item is accepted."""
    answers = list(runtime.load(file).answers(items, reject=True))
    nearest = np.array([each.label or each.runner_up for each in answers])
    return nearest, np.array([each.label is not None for each in answers])


def print_accuracy(name, files, items, labels):
    (exact, exact_kept), (rounded, rounded_kept) = (answer(file, items) for file in files)
    differences = (rounded == labels).astype(float) - (exact == labels).astype(float)
    interval = 1.96 * differences.std(ddof=1) / np.sqrt(len(items))
    cells = [
        name,
        len(items),
        " / ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files),
        f"{100 * np.mean(exact == labels):.2f} / {100 * np.mean(rounded == labels):.2f}",
        f"{100 * differences.mean():+.2f} ± {100 * interval:.2f}",
        f"{100 * np.mean(exact != rounded):.1f}",
        f"{100 * exact_kept.mean():.1f} / {100 * rounded_kept.mean():.1f}",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_speed(name, files, items):
    n_timed = N_TIMED["text" if isinstance(items[0], str) else "path"]
    timed = items[:: len(items) // n_timed][:n_timed]
    exact, rounded = (partial(runtime.load(file).predict, timed) for file in files)
    compare(f"{name}: 8 bits, then float32", rounded, exact, per=n_timed, rounds=3, memory=False)


def embed_with_file(file, photos, preprocess):
    """Return what the encoder in a file passes to the file's head."""
    proto = onnx.load(file)
    proto.graph.output.add(name="features")
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    rows = []
    for start in range(0, len(photos), 8):
        batch = np.stack([preprocess(photo) for photo in photos[start : start + 8]])
        rows += session.run(["features"], {"inputs": batch})
    return torch.from_numpy(np.concatenate(rows))


def print_redrawn(name, files, pairs, preprocess):
    """As in an export, each head is fitted in float32, and then gets features in 8 bits."""
    photos, names = zip(*pairs, strict=True)
    labels = np.unique(names, return_inverse=True)[1]
    exact, rounded = (embed_with_file(file, photos, preprocess) for file in files)
    encoder = torch.nn.Identity()
    declare(encoder, widths=(WIDTH,) * (exact.shape[1] // WIDTH), normalize=True)
    differences = []
    for seed in range(N_REDRAWS):
        order = np.random.default_rng(seed).permutation(len(labels))
        by_class = [order[labels[order] == label] for label in set(labels)]
        fitted = np.concatenate([rows[:N_EXAMPLES] for rows in by_class])
        tested = np.setdiff1d(order, fitted)
        model = fewshot.fit(exact[fitted], labels[fitted], encoder=encoder)
        before, after = (model.score(rows[tested], labels[tested]) for rows in (exact, rounded))
        differences.append(100 * (after - before))
    print(
        f"{name}, {N_REDRAWS} draws: the difference has the mean {np.mean(differences):+.2f} "
        f"and the standard deviation {np.std(differences, ddof=1):.2f}"
    )


def run(name, arguments):
    read, encoder = TASKS[name]
    examples, test = read(arguments.data)
    model = fewshot.fit(*map(list, zip(*examples, strict=True)), encoder=encoder, device="cpu")
    items, labels = map(list, zip(*test, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "float32.onnx"), Path(folder, "int8.onnx")]
        to_onnx(model, files[0])
        print(to_onnx(model, files[1], int8=True))
        if arguments.speed:
            print_speed(name, files, items)
        elif arguments.redraw:
            print_redrawn(name, files, examples + test, model.encoder.preprocess)
        else:
            print_accuracy(name, files, items, np.array(labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--speed", action="store_true", help="measure only the time")
    parser.add_argument("--redraw", action="store_true", help="for the tasks with photos")
    arguments = parser.parse_args()
    if not (arguments.speed or arguments.redraw):
        print("Pairs are float32 / 8 bits.")
        print("| Task | Test items | MB | Accuracy | Difference | Answers changed | Accepted |")
    for task in arguments.tasks or TASKS:
        run(task, arguments)
