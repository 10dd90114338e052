"""Opening a source once, into one record."""

import os
from collections import Counter

import pytest
from helpers import tiny_text_model
from PIL import ImageFile
from torch import nn
from torch.utils.data import DataLoader

import fewshot
from fewshot.datasets import ImageFolder, Preprocess
from fewshot.encoders import load_encoder

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")


@pytest.mark.parametrize("default_encoder", [False, True])
def test_fit_lists_each_class_once_and_decodes_each_image_once(
    default_encoder, photos, monkeypatch
):
    folder = photos("examples", {"blue": (0, 0, 200), "red": (200, 0, 0)})
    encoder = nn.Flatten()
    encoder.preprocess = Preprocess(size=2)
    if default_encoder:
        monkeypatch.setattr("fewshot.fitting._encoder_setup.load_encoder", lambda name: encoder)
    listed = Counter()
    decoded = Counter()

    def count_listing(list_folder):
        def counted(path):
            listed[os.path.basename(path)] += 1
            return list_folder(path)

        return counted

    def count_decoding(image, load=ImageFile.ImageFile.load):
        if image.tile:  # Pillow empties this list when it has decoded the file.
            decoded[image.filename] += 1
        return load(image)

    monkeypatch.setattr(os, "scandir", count_listing(os.scandir))
    monkeypatch.setattr(os, "listdir", count_listing(os.listdir))
    monkeypatch.setattr(ImageFile.ImageFile, "load", count_decoding)
    fewshot.fit(folder, encoder=None if default_encoder else encoder)
    assert (listed["blue"], listed["red"]) == (1, 1)
    assert list(decoded.values()) == [1] * 8


@pytest.mark.slow
def test_fit_refuses_pairs_of_texts_and_accepts_texts_with_their_labels(tmp_path):
    encoder = load_encoder(tiny_text_model(tmp_path))
    pairs = [("card a", "my card is lost"), ("loan b", "how much can i borrow")]
    with pytest.raises(ValueError, match="each item holds two texts"):
        fewshot.fit(pairs, ["x", "y"], encoder=encoder)
    with pytest.raises(ValueError, match="each item holds two texts"):
        fewshot.fit(DataLoader(pairs, 2), ["x", "y"], encoder=encoder)
    assert fewshot.fit([("card a", "x"), ("loan b", "y")], encoder=encoder).classes == ["x", "y"]


def test_a_set_is_refused_because_it_has_no_order():
    with pytest.raises(TypeError, match="put it in a list"):
        fewshot.embed(nn.Identity(), {1.0, 2.0})


def test_a_data_loader_that_skips_the_encoders_preprocessing_is_refused(photos):
    dataset = ImageFolder(photos("examples", {"red": (200, 0, 0)}), Preprocess(size=4))
    encoder = nn.Flatten()
    encoder.preprocess = Preprocess(size=2)
    with pytest.raises(ValueError, match=r"size=4.*size=2"):
        fewshot.embed(encoder, DataLoader(dataset))
