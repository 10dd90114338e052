"""The photos of photos.py, embedded once by the default encoder.

The folder of the data holds eurosat-sample, trashnet, tomato, steel, birds, cifar-fs/{val,test} and
ucmerced/train, each with a folder per class.
"""

import random
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import fewshot
from fewshot.classifiers._label_names import label_phrases
from fewshot.encoders import PretrainedEncoder, declare
from fewshot.encoders._built_in import BuiltIn

SIGLIP = "google/siglip2-base-patch16-224"
WIDTH = 768
EVERY = slice(None)
# For each folder, which classes and which images of each class are used.
FIVE_DOMAINS = {
    "eurosat-sample": (EVERY, slice(50)),
    "trashnet": (EVERY, slice(50)),
    "tomato": (EVERY, slice(50)),
    "steel": (EVERY, slice(50)),
    "cifar-fs/test": (slice(0, None, 2), slice(50)),
}
BIRDS = {"birds": (slice(0, None, 5), slice(20))}
VALIDATION = {
    "trashnet": (EVERY, slice(50, 65)),
    "tomato": (EVERY, slice(50, 65)),
    "steel": (EVERY, slice(50, 65)),
    "cifar-fs/val": (slice(0, None, 2), slice(15)),
    "ucmerced/train": (EVERY, slice(12)),
    "birds": (slice(2, None, 5), slice(12)),
}


class Domain(NamedTuple):
    rows: torch.Tensor  # (classes, images, D), with the layers side by side
    classes: list[str]
    names: dict[str, torch.Tensor]  # what the text tower makes of each class's name


class Layers(nn.Module):
    """The layers that fewshot.fit takes of a picture. The usual embedding is the last."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.preprocess = encoder.preprocess

    def forward(self, inputs):
        return torch.cat([nn.functional.normalize(x) for x in self.encoder.layers(inputs)], 1)


class Embedded(BuiltIn):
    """Stands in for the encoder, and takes the rows that it gave."""

    def __init__(self, names):
        super().__init__()
        self.names = names
        declare(self, scale=10.0, normalize=True)

    def forward(self, rows):
        return rows[:, -WIDTH:]

    def _embed_depths(self, rows):
        return list(rows.split(WIDTH, 1))

    def _embed_names(self, phrases):
        return torch.stack([self.names[each] for each in phrases]) if self.names else None


def embed_domain(folder, which_classes, which_images):
    encoder = PretrainedEncoder(SIGLIP)
    folders = sorted(folder.glob("[!.]*"))[which_classes]
    paths = [path for each in folders for path in sorted(each.glob("[!.]*"))[which_images]]
    rows = fewshot.embed(Layers(encoder), paths, batch_size=8, progress=folder.name)
    classes = [each.name for each in folders]
    phrases = list(label_phrases(classes).values())
    names = dict(zip(phrases, encoder._embed_names(phrases), strict=True))
    return rows.unflatten(0, (len(classes), -1)), classes, names


def load_domains(root, parts, cache):
    Path(cache).mkdir(parents=True, exist_ok=True)
    domains = {}
    for name, part in parts.items():
        file = Path(
            cache, f"{name.replace('/', '-')}-{'val' if parts is VALIDATION else 'test'}.pt"
        )
        if not file.exists():
            torch.save(embed_domain(Path(root, name), *part), file)
        domains[name] = Domain(*torch.load(file))
    return domains


def load_codes(cache):
    """Return what the text tower makes of some random words."""
    file = Path(cache, "codes.pt")
    if not file.exists():
        rng = random.Random(0)
        codes = ["".join(rng.choices("bcdfghjklmnpqrstvwxz", k=4)) for _ in range(21)]
        rows = PretrainedEncoder(SIGLIP)._embed_names(codes)
        torch.save(dict(zip(codes, rows, strict=True)), file)
    return torch.load(file)
