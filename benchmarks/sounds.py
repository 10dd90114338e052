"""A classifier from a few sounds, beside logistic regression: python benchmarks/sounds.py DATA

DATA holds these folders of WAV files:

- esc-50: ESC-50, cut into seconds, as FOLD-RECORDING-TAKE-CLASS.wav with the second as last digit
- digits: the Free Spoken Digit Dataset, as DIGIT_SPEAKER_TAKE.wav
- emodb: EmoDB, which serves only for choosing settings

With --validation, other recordings are used than for the test.
"""

import argparse
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile
import torch
from measure import compare
from photo_data import Layers
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import fewshot
from fewshot.encoders import SoundEncoder, declare

WHISPER = "openai/whisper-base"
WIDTHS = (160, *[1024] * 6)
N_EXAMPLES = 5
N_DRAWS = 20


def read_esc50(folder, validation):
    """Join the seconds of one clip from each recording. The fifth fold is for validation."""
    seconds = defaultdict(list)
    for path in sorted(folder.glob("[1-5]-*-A-*.wav")):
        match = re.fullmatch(r"(\d)-(\d+)-A-(\d+)\d", path.stem)
        if match and (match[1] == "5") == validation:
            seconds[match[2], int(match[3])].append(path)
    per_class = defaultdict(list)
    for (_, label), paths in seconds.items():
        if len(per_class[label]) < 15:
            parts = [soundfile.read(path, dtype="float32")[0] for path in paths]
            per_class[label].append(np.concatenate(parts))
    pairs = [(clip, label) for label, clips in per_class.items() for clip in clips]
    return [clip for clip, _ in pairs], [[label for _, label in pairs]]


def read_digits(folder, validation):
    takes = range(40, 45) if validation else range(10)
    paths = [path for take in takes for path in sorted(folder.glob(f"*_{take}.wav"))]
    return paths, [[path.stem.split("_")[part] for path in paths] for part in (0, 1)]


def read_emodb(folder, validation):
    paths = sorted(folder.glob("*.wav"))[::2]
    return paths, [[path.name[5] for path in paths]]


def load(read, folder, arguments):
    """Return the layers of each sound side by side, and its labels."""
    file = arguments.cache / f"{folder.name}-{'val' if arguments.validation else 'test'}.pt"
    if not file.exists():
        sounds, labels = read(folder, arguments.validation)
        rows = fewshot.embed(Layers(SoundEncoder(WHISPER)), sounds, progress=folder.name)
        arguments.cache.mkdir(parents=True, exist_ok=True)
        torch.save((rows, labels), file)
    rows, labels = torch.load(file)
    return rows, *map(np.array, labels)


def draw(labels, is_allowed, n_examples, rng):
    choices = [np.flatnonzero((labels == label) & is_allowed) for label in np.unique(labels)]
    return np.concatenate([rng.permutation(rows)[:n_examples] for rows in choices])


def measure(name, rows, labels, speakers=None, n_examples=N_EXAMPLES):
    """With speakers, the examples come from half of them, and the test from the other half."""
    layers = nn.Identity()
    declare(layers, widths=WIDTHS)
    scores = []
    for seed in range(N_DRAWS):
        rng = np.random.default_rng(seed)
        is_heard = np.ones(len(labels), dtype=bool)
        if speakers is not None:
            is_heard = np.isin(speakers, rng.permutation(np.unique(speakers))[::2])
        chosen = draw(labels, is_heard, n_examples, rng)
        is_tested = is_heard.copy() if speakers is None else ~is_heard
        is_tested[chosen] = False
        examples = rows[chosen], labels[chosen]
        test = rows[is_tested], labels[is_tested]
        baseline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        baseline.fit(examples[0][:, -WIDTHS[-1] :], examples[1])
        ours = fewshot.fit(*examples, encoder=layers)
        scores.append([baseline.score(test[0][:, -WIDTHS[-1] :], test[1]), ours.score(*test)])
    means = 100 * np.mean(scores, 0)
    error = 100 * np.std(scores, 0)[1] / N_DRAWS**0.5
    print(f"| {name} | {len(labels)} | {means[0]:.1f} | {means[1]:.1f} ± {error:.1f} |", flush=True)


def accuracy(arguments):
    print("| Task | Sounds | Logistic regression | fewshot.fit |")
    n_examples = 3 if arguments.validation else N_EXAMPLES  # That fold has few recordings.
    measure("ESC-50", *load(read_esc50, arguments.data / "esc-50", arguments), None, n_examples)
    rows, digits, speakers = load(read_digits, arguments.data / "digits", arguments)
    measure("Spoken digits", rows, digits)
    measure("Their speakers", rows, speakers)
    measure("Digits from unseen speakers", rows, digits, speakers)
    if arguments.validation:
        measure("EmoDB", *load(read_emodb, arguments.data / "emodb", arguments))


def speed(_):
    from transformers import WhisperFeatureExtractor, WhisperModel

    extractor = WhisperFeatureExtractor.from_pretrained(WHISPER)
    padded = WhisperModel.from_pretrained(WHISPER).encoder
    clips = list(np.random.default_rng(0).normal(0, 0.1, (5, 16_000)).astype(np.float32))
    model = fewshot.fit(clips[:4], list("abab"), encoder=WHISPER, keep=0.5)

    @torch.no_grad()
    def usual():
        return padded(**extractor(clips[4], sampling_rate=16_000, return_tensors="pt"))

    compare("One second of sound", lambda: model.predict(clips[4:]), usual, rounds=3, memory=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--speed", action="store_true", help="time one clip instead")
    parser.add_argument("--validation", action="store_true", help="leave the test sets alone")
    parser.add_argument("--cache", type=Path, default=Path("runs/embeddings"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*can only place a threshold")
    (speed if arguments.speed else accuracy)(arguments)
