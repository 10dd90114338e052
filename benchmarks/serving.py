"""From files to answers, and the time to start: the `files` and `start` sections of speed.py."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import compare
from PIL import Image

import fewshot
from fewshot import runtime
from fewshot.export import to_onnx

SIGLIP = "google/siglip2-base-patch16-224"
DINOV2 = "facebook/dinov2-small"
N_PHOTOS = 16


@contextmanager
def photos(n, encoder):
    """Yield 12-megapixel JPEGs with detail at every scale, and a classifier fitted on four."""
    rng = np.random.default_rng(0)

    def noise(width, strength):
        values = rng.normal(128, strength, (width * 3 // 4, width, 3)).clip(0, 255).astype(np.uint8)
        return np.asarray(Image.fromarray(values).resize((4000, 3000)), np.int16) - 128

    with tempfile.TemporaryDirectory() as folder:
        detail, paths = (
            noise(400, 15) + noise(2000, 8),
            [Path(folder, f"{i}.jpg") for i in range(n)],
        )
        for path in paths:
            pixels = (128 + detail + noise(12, 50)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(path, quality=90)
        print(f"{n} photos of {paths[0].stat().st_size / 1e6:.1f} MB")
        yield paths, fewshot.fit(paths[:4], [0, 1, 0, 1], encoder=encoder, keep=0.5, device="cpu")


def files():
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(SIGLIP)
    model = AutoModel.from_pretrained(SIGLIP).vision_model

    @torch.no_grad()
    def usual(paths):
        rows = []
        for start in range(0, len(paths), 16):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 16]]
            rows.append(model(**processor(images, return_tensors="pt")).pooler_output)
        return torch.cat(rows)

    with photos(N_PHOTOS, SIGLIP) as (paths, classifier):
        same_crop = fewshot.embed(classifier.encoder, paths[:2])
        assert torch.cosine_similarity(same_crop, usual(paths[:2])).min() > 0.99
        to_onnx(classifier, exported := paths[0].with_name("model.onnx"), int8=True)
        sizes = {"per": N_PHOTOS, "rounds": 3, "memory": False}
        for title, ours in (("12 MP", classifier), ("12 MP in 8 bits", runtime.load(exported))):
            compare(title, partial(ours.predict, paths), partial(usual, paths), **sizes)


def start():
    def python(*arguments, status=0):
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
        assert done.returncode == status, done.stderr
        return done.stdout

    command, torch_alone = partial(python, "-m", "fewshot"), partial(python, "-c", "import torch")
    sizes = {"rounds": 3, "memory": False}
    compare("--help, beside import torch", partial(command, "--help"), torch_alone, **sizes)
    compare("a mistyped flag", partial(command, "fit", "--hed", status=2), torch_alone, **sizes)
    with photos(4, DINOV2) as (paths, classifier):
        classifier.save(stored := paths[0].with_name("model.pt"))
        to_onnx(classifier, exported := stored.with_suffix(".onnx"))
        ours, theirs = (
            partial(command, "predict", model, paths[0]) for model in (exported, stored)
        )
        assert ours().split(b"\t")[:2] == theirs().split(b"\t")[:2]
        compare("one answer from ONNX, beside the .pt file", ours, theirs, **sizes)
