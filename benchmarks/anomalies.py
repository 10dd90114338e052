"""Finding defects from good pictures: python benchmarks/anomalies.py DATA [SECTION ...]

DATA/tiles holds the magnetic tiles of Huang, Qiu and Yuan (2018): MT_Free and one folder for each
kind of defect, each with photos and masks in Imgs. Most tiles were photographed under six
exposures. Every third tile is for choosing settings, and is used with --validation. The others are
the test. The pictures of a draw show different tiles, and no other photo of those tiles is tested.

DATA/bottle holds the bottle of MVTec AD (Bergmann et al., 2019), in its own layout.
"""

import argparse
import copy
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
from scipy.stats import sem
from sklearn.metrics import roc_auc_score

import fewshot
from fewshot.encoders import PretrainedEncoder

DINOV2 = "facebook/dinov2-small"
N_DRAWS = 8
N_BOTTLE_DRAWS = 5
N_KNOWN_DEFECTS = 5
N_DEFECT_DRAWS = 4  # for each draw of the good pictures
N_GOOD_TESTED = 200
HIT_DISTANCE = 0.06  # as a share of the picture's sides
KNOWN_GRIDS = {}


class Pictures(NamedTuple):
    good: list[list[Path]]  # the photos of each good tile
    defective: list[list[Path]]
    bottle: Path

    @property
    def defects(self):
        return [photo for tile in self.defective for photo in tile]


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

    folders = [folder for folder in sorted(root.glob("tiles/MT_*")) if folder.name != "MT_Free"]
    defective = [tile for folder in folders for tile in part_of(folder)]
    return Pictures(part_of(root / "tiles/MT_Free"), defective, root / "bottle")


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
    """A draw whose known defects show every kind has NaN for the other kinds, and is left out."""
    shares = [share for share in shares if not np.isnan(share)]
    return f"{100 * np.mean(shares):.1f} ({100 * min(shares):.1f} to {100 * max(shares):.1f})"


def kind_of(photo):
    return Path(photo).parts[-3].removeprefix("MT_")


def measure_auroc(good, defects):
    truth = [False] * len(good) + [True] * len(defects)
    return roc_auc_score(truth, [answer.score for answer in good + defects])


def share_failed(answers):
    return np.mean([answer.is_defect for answer in answers])


def print_row(title, rows):
    cells = " | ".join(describe(column) for column in np.transpose(rows))
    print(f"| {title} | {cells} |", flush=True)


def compare_with_known_defects(detector, tiles, tested, good, defects, seed):
    """Add one photo of each of five defective tiles, and test the other tiles again."""
    rng = np.random.default_rng(seed)
    chosen = [tiles.defective[i] for i in rng.permutation(len(tiles.defective))[:N_KNOWN_DEFECTS]]
    shown = {str(photo) for tile in chosen for photo in tile}
    kinds = set(map(kind_of, shown))
    detector = copy.deepcopy(detector).add(defects=[rng.choice(tile) for tile in chosen])
    before = [answer for answer in defects if answer.path not in shown]
    after = list(detector.answers([answer.path for answer in before]))
    good_after = list(detector.answers(tested))
    row = []
    for ignored in (set(), kinds):
        for goods, answers in ((good, before), (good_after, after)):
            counted = [answer for answer in answers if kind_of(answer.path) not in ignored]
            row.append(measure_auroc(goods, counted) if counted else np.nan)
    return [*row, row[1] - row[0], share_failed(after), share_failed(good_after)]


def accuracy(tiles, n_good):
    encoder = CachedEncoder(DINOV2)
    rows = []
    rows_with_defects = []
    for seed in range(N_DRAWS):
        fitted, tested = draw(tiles, n_good, N_GOOD_TESTED, seed)
        detector = fewshot.anomalies.fit(fitted, encoder=encoder)
        good = list(detector.answers(tested))
        defects = list(detector.answers(tiles.defects))
        hits = np.mean([is_hit(answer.heatmap, Path(answer.path)) for answer in defects])
        rows.append([measure_auroc(good, defects), hits, share_failed(defects), share_failed(good)])
        if n_good == 20:
            for defect_seed in range(seed, N_DRAWS * N_DEFECT_DRAWS, N_DRAWS):
                row = compare_with_known_defects(
                    detector, tiles, tested, good, defects, defect_seed
                )
                rows_with_defects.append(row)
    print(f"{len(tiles.defects)} defects and {N_GOOD_TESTED} good pictures; mean (range) in %")
    print("| Good pictures | AUROC | Peak at the defect | Caught | False alarms |")
    print_row(n_good, rows)
    if rows_with_defects:
        print("| | AUROC | after | Kinds not shown | after | Gain | Caught | False alarms |")
        print_row(f"{N_KNOWN_DEFECTS} known defects", rows_with_defects)
        gains = [after - before for before, after, *_ in rows_with_defects]
        print(f"The standard error of the gain is {100 * sem(gains):.2f}.")


def bottle(pictures):
    """Defects that replace good pictures come from the test, and are left out of it."""
    encoder = CachedEncoder(DINOV2)
    good = sorted(pictures.bottle.glob("train/good/*.png"))
    test = sorted(pictures.bottle.glob("test/*/*.png"))
    defects = [path for path in test if path.parent.name != "good"]
    print("| Good and defective pictures | AUROC | Pixel AUROC | Caught | False alarms |")
    for n_good, n_defective in ((1, 0), (4, 0), (20, 0), (18, 2)):
        rows = []
        for seed in range(N_BOTTLE_DRAWS):
            rng = np.random.default_rng([n_good, seed])
            fitted = [*rng.permutation(good)[:n_good], *rng.permutation(defects)[:n_defective]]
            tested = [path for path in test if path not in fitted]
            detector = fewshot.anomalies.fit(fitted, encoder=encoder)
            report = detector.report(tested, [path.parent.name for path in tested])
            caught = 1 - len(report.missed) / (len(defects) - n_defective)
            rows.append([report.auroc, report.pixel_auroc, caught, report.false_alarms])
        print_row(f"{n_good} and {n_defective}", rows)


def copies(pictures):
    """Print how many other good parts fail after one picture. No test bottle is used."""
    bottles = [[path] for path in sorted(pictures.bottle.glob("train/good/*.png"))[:30]]
    for name, good in (("Tiles", pictures.good), ("Bottles", bottles)):
        ratios = []
        for seed in range(N_DRAWS):
            fitted, tested = draw(pictures._replace(good=good), 1, 30, seed)
            detector = fewshot.anomalies.fit(fitted, encoder=CachedEncoder(DINOV2))
            ratios += (detector.anomaly_scores(tested) / detector.threshold).tolist()
        quantiles = np.quantile(ratios, [0.5, 0.8, 0.95]).round(2)
        print(f"{name}: {np.mean(np.array(ratios) > 1):.0%} fail; score / threshold {quantiles}")


def alarms(tiles):
    encoder = CachedEncoder(DINOV2)
    for n_good, asked in ((40, 0.05), (80, 0.1)):
        rates = []
        for seed in range(N_DRAWS):
            fitted, tested = draw(tiles, n_good, 40, seed)
            detector = fewshot.anomalies.fit(fitted, encoder=encoder, false_alarms=asked)
            rates.append(float(detector.predict(tested).float().mean()))
        title = f"False alarms in % with {n_good} good pictures and {asked:.0%} asked"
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
        photos_by_kind.setdefault(kind_of(photo), []).append(photo)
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
    "twenty": partial(accuracy, n_good=20),
    "four": partial(accuracy, n_good=4),
    "bottle": bottle,
    "copies": copies,
    "alarms": alarms,
    "size": size,
    "speed": speed,
    "figure": figure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--validation", action="store_true", help="use the validation tiles")
    parser.add_argument("--cache", type=Path, help="a file that keeps the embedded pictures")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(can only place a threshold|groups of near copies)")
    if arguments.cache and arguments.cache.exists():
        KNOWN_GRIDS.update(torch.load(arguments.cache))
    n_cached = len(KNOWN_GRIDS)
    for section in arguments.sections or ["twenty", "four", "bottle", "alarms", "size", "speed"]:
        SECTIONS[section](read_part(arguments.data, arguments.validation))
    if arguments.cache and len(KNOWN_GRIDS) > n_cached:
        torch.save(KNOWN_GRIDS, arguments.cache)
