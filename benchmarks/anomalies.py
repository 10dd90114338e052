"""Finding defects from good pictures: python benchmarks/anomalies.py TILES [SECTION ...]

TILES holds the magnetic tiles of Huang, Qiu and Yuan (2018): MT_Free and one folder for each kind
of defect, each with photos and masks in Imgs. Most tiles were photographed under six exposures.
Every third tile is for choosing settings, and is used with --validation. The others are the test.

The good pictures of a draw show different tiles, and no other photo of those tiles is tested.
"""

import argparse
import hashlib
import re
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from measure import compare
from PIL import Image
from sklearn.metrics import roc_auc_score

import fewshot
from fewshot.encoders import PretrainedEncoder

DINOV2 = "facebook/dinov2-small"
N_DRAWS = 20
N_GOOD_TESTED = 200
HIT_DISTANCE = 0.06  # as a share of the picture's sides
KNOWN_GRIDS = {}


class Tiles(NamedTuple):
    good: list[list[Path]]  # the photos of each good tile
    defects: list[Path]


class CachedEncoder(PretrainedEncoder, kind="cached image"):
    """DINOv2-S, which embeds a picture only once for all draws, and keeps it in 16 bits."""

    def _embed_grids(self, images):
        keys = [hashlib.sha256(image.numpy().tobytes()).hexdigest() for image in images]
        new = [row for row, key in enumerate(keys) if key not in KNOWN_GRIDS]
        if new:
            grids = torch.stack(super()._embed_grids(images[new]), 1).half()
            KNOWN_GRIDS.update(zip([keys[row] for row in new], grids, strict=True))
        return list(torch.stack([KNOWN_GRIDS[key] for key in keys]).float().unbind(1))


def list_tiles(folder):
    """Group the photos by tile. In the order of their numbers, a tile's exposures rise."""
    photos = []
    for path in folder.glob("Imgs/*.jpg"):
        exposure, number = map(int, re.findall(r"\d+", path.stem))
        photos.append((number, exposure, path))
    tiles = []
    last_exposure = np.inf
    for _, exposure, path in sorted(photos):
        if exposure <= last_exposure:
            tiles.append([])
        tiles[-1].append(path)
        last_exposure = exposure
    return tiles


def read_part(root, validation):
    def part_of(folder):
        tiles = enumerate(list_tiles(folder))
        return [tile for number, tile in tiles if (number % 3 == 0) == validation]

    folders = [folder for folder in sorted(root.glob("MT_*")) if folder.name != "MT_Free"]
    defects = [photo for folder in folders for tile in part_of(folder) for photo in tile]
    return Tiles(part_of(root / "MT_Free"), defects)


def draw(tiles, n_fitted, n_tested, seed):
    """Return one photo of each of some good tiles, and some photos of the other good tiles."""
    rng = np.random.default_rng([n_fitted, seed])
    order = rng.permutation(len(tiles.good))
    fitted = [rng.choice(tiles.good[number]) for number in order[:n_fitted]]
    others = [photo for number in order[n_fitted:] for photo in tiles.good[number]]
    return fitted, list(rng.permutation(others)[:n_tested])


def is_hit(heatmap, photo):
    """Whether the map's peak is on or near the defect. A photo with an empty mask is a miss."""
    mask = np.asarray(Image.open(photo.with_suffix(".png")).convert("L")) > 127
    peak = np.array(np.unravel_index(heatmap.argmax(), heatmap.shape))
    offsets = (np.argwhere(mask) + 0.5) / mask.shape - (peak + 0.5) / heatmap.shape
    return bool((np.linalg.norm(offsets, axis=1) <= HIT_DISTANCE).any())


def describe(shares):
    return f"{100 * np.mean(shares):.1f} ({100 * min(shares):.1f} to {100 * max(shares):.1f})"


def accuracy(tiles, image_size=None):
    encoder = CachedEncoder(DINOV2)
    print(f"{len(tiles.defects)} defects and {N_GOOD_TESTED} good pictures; mean (range) in %")
    print("| Good pictures | Draws | AUROC | Peak at the defect | Caught | False alarms |")
    for n_good in (20, 4):
        rows = []
        for seed in range(N_DRAWS):
            fitted, tested = draw(tiles, n_good, N_GOOD_TESTED, seed)
            detector = fewshot.anomalies.fit(fitted, encoder=encoder, image_size=image_size)
            good = list(detector.answers(tested))
            defects = list(detector.answers(tiles.defects))
            truth = [False] * len(good) + [True] * len(defects)
            rows.append(
                [
                    roc_auc_score(truth, [answer.score for answer in good + defects]),
                    np.mean([is_hit(answer.heatmap, Path(answer.path)) for answer in defects]),
                    np.mean([answer.is_defect for answer in defects]),
                    np.mean([answer.is_defect for answer in good]),
                ]
            )
        cells = " | ".join(describe(column) for column in np.transpose(rows))
        print(f"| {n_good} | {N_DRAWS} | {cells} |", flush=True)


def alarms(tiles):
    encoder = CachedEncoder(DINOV2)
    for n_good, asked in ((40, 0.05), (80, 0.1)):
        rates = []
        for seed in range(20):
            fitted, tested = draw(tiles, n_good, 40, seed)
            detector = fewshot.anomalies.fit(fitted, encoder=encoder, false_alarms=asked)
            rates.append(float(detector.predict(tested).float().mean()))
        title = f"False alarms in % with {n_good} good pictures and {asked:.0%} asked, 20 draws"
        print(f"{title}: {describe(rates)}", flush=True)


def fit_20_and_500(tiles):
    """Yield detectors with the real encoder. There are too few tiles for one photo of each."""
    photos = [photo for tile in tiles.good for photo in tile]
    for good in (draw(tiles, 20, 0, seed=0)[0], photos[:500]):
        detector = fewshot.anomalies.fit(good, encoder=CachedEncoder(DINOV2))
        detector.encoder.encoder = PretrainedEncoder(DINOV2)
        preprocess = detector.encoder.preprocess
        detector.encoder.preprocess = replace(preprocess, resize=None, keep_aspect=False)
        yield len(good), detector


def size(tiles):
    for n_good, detector in fit_20_and_500(tiles):
        with tempfile.TemporaryDirectory() as folder:
            detector.save(Path(folder, "model.pt"))
            megabytes = Path(folder, "model.pt").stat().st_size / 1e6
        weights = sum(tensor.nbytes for tensor in detector.encoder.state_dict().values()) / 1e6
        extra = megabytes - weights
        print(f"{n_good} good pictures: {megabytes:.1f} MB, {extra:.1f} MB more than the encoder")


def speed(tiles):
    photos = tiles.defects[:16]
    print("The time per picture from its file, the bare encoder's time, and the speed-up:")
    for n_good, detector in fit_20_and_500(tiles):
        encoder = detector.encoder.encoder
        prepared = torch.stack([encoder.preprocess(photo) for photo in photos])

        @torch.no_grad()
        def bare(encoder=encoder, prepared=prepared):
            return [encoder(batch) for batch in prepared.split(8)]

        ours = partial(detector.predict, photos)
        compare(f"{n_good} good pictures", ours, bare, per=len(photos), rounds=3, memory=False)


def figure(tiles):
    """Draw docs/heatmaps.jpg, with the median of the correctly judged photos of each kind."""
    fitted, tested = draw(tiles, 40, 30, seed=0)
    detector = fewshot.anomalies.fit(fitted, encoder=CachedEncoder(DINOV2))
    photos_by_kind = {"Good": tested}
    for photo in tiles.defects:
        photos_by_kind.setdefault(photo.parts[-3].removeprefix("MT_"), []).append(photo)
    drawing = Figure((9, 3.3), layout="constrained")
    columns = drawing.subplots(2, len(photos_by_kind)).T
    for (above, below), (kind, photos) in zip(columns, photos_by_kind.items(), strict=True):
        right = [each for each in detector.answers(photos) if each.is_defect == (kind != "Good")]
        answer = sorted(right, key=lambda each: each.score)[len(right) // 2]
        drawn = fewshot.anomalies.draw_heatmap(answer.path, answer.heatmap, detector.threshold)
        above.imshow(Image.open(answer.path).convert("RGB"))
        above.set_title(f"{kind}: {'fail' if answer.is_defect else 'pass'}", size=10)
        below.imshow(drawn)
        above.set_axis_off()
        below.set_axis_off()
    drawing.savefig(Path(__file__).parent.parent / "docs/heatmaps.jpg", dpi=100)


SECTIONS = {
    "accuracy": accuracy,
    "larger": partial(accuracy, image_size=308),
    "alarms": alarms,
    "size": size,
    "speed": speed,
    "figure": figure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiles", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--validation", action="store_true", help="use the validation tiles")
    parser.add_argument("--cache", type=Path, help="a file that keeps the embedded pictures")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*can only place a threshold")
    if arguments.cache and arguments.cache.exists():
        KNOWN_GRIDS.update(torch.load(arguments.cache))
    n_cached = len(KNOWN_GRIDS)
    for section in arguments.sections or ["accuracy", "alarms", "size", "speed"]:
        SECTIONS[section](read_part(arguments.tiles, arguments.validation))
    if arguments.cache and len(KNOWN_GRIDS) > n_cached:
        torch.save(KNOWN_GRIDS, arguments.cache)
