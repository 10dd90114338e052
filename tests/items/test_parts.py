"""Telling an item's input from its label: tuples, dicts and Hugging Face data sets."""

import copy
import warnings
from collections import UserDict
from dataclasses import replace
from pathlib import Path

import datasets as hf
import pandas as pd
import pytest
import torch
from helpers import same_weights
from PIL import Image
from sample_items import (
    BRIEF,
    CLIPS,
    COLORS,
    LABELS,
    PAIRS,
    ROWS,
    MaskedMean,
    image_encoder,
    pad,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    Subset,
    TensorDataset,
    default_collate,
)

import fewshot
from fewshot import PrototypicalClassifier, embed, train
from fewshot._data._parts import check_no_text_is_dropped
from fewshot._media import IMAGES, TEXTS
from fewshot.datasets import ImageFolder, labels_of


@pytest.fixture
def folder(photos):
    return photos("photos", COLORS)


@pytest.fixture
def encoder():
    return image_encoder()


def table_of(folder, label="label"):
    """Return the folder as a Hugging Face data set, with two columns that are not needed."""
    files = ImageFolder(folder, None)
    columns = {"image": files.paths, label: files.targets, "id": range(8), "note": [None, "x"] * 4}
    table = hf.Dataset.from_dict(columns).cast_column("image", hf.Image())
    return table.cast_column(label, hf.ClassLabel(names=files.classes))


@pytest.mark.parametrize("label", ["label", "labels", "species"])
def test_a_hugging_face_data_set_equals_its_folder(label, folder, encoder):
    table = table_of(folder, label)
    files = ImageFolder(folder, encoder.preprocess)
    assert torch.equal(embed(encoder, table), embed(encoder, files))
    ours, theirs = (PrototypicalClassifier(encoder).fit(data) for data in (table, folder))
    assert ours.classes == theirs.classes and torch.equal(ours.prototypes, theirs.prototypes)
    assert ours.predict(table.remove_columns(label)) == ["blue"] * 4 + ["red"] * 4
    assert ours.score(table.shuffle(0)) == 1
    twin = copy.deepcopy(encoder)
    train(encoder, table, BRIEF, validation=table)
    train(twin, files, BRIEF, validation=files)
    assert same_weights(encoder.state_dict(), twin.state_dict())


def test_labels_come_from_the_column_without_decoding(folder, monkeypatch):
    table = table_of(folder).select([7, 0, 5]).with_transform(lambda rows: 1 / 0)
    monkeypatch.delattr(Image, "open")
    assert labels_of(table) == [1, 0, 1]
    assert labels_of(Subset(table, [1])) == [0]


def test_a_transform_that_adds_pixel_values_is_used(folder, encoder):
    def transform(rows):
        pixels = [encoder.preprocess(image).flip(0) for image in rows["image"]]
        return {"image": rows["image"], "label": rows["label"], "pixel_values": pixels}

    images = torch.stack([image for image, _ in ImageFolder(folder, encoder.preprocess)])
    table = table_of(folder).with_transform(transform)
    assert_close(embed(encoder, table), embed(encoder, images.flip(1)))


def test_what_a_table_leaves_open_is_named(folder, encoder):
    table = table_of(folder, "fine")
    both = table.add_column("coarse", [0] * 8).cast_column("coarse", hf.ClassLabel(names=["a"]))
    masks = [{"image": Image.new("L", (9, 9)), "mask": Image.new("L", (9, 9)), "label": 0}]
    for data, message in [
        (both, "fine and coarse could each be the label"),
        (table.remove_columns("fine"), "among the keys image, id, note"),
        (table.map(lambda row: {"fine": -1}), "unlabelled"),
        (hf.DatasetDict(train=table, test=table), "splits train, test"),
        (masks, "image and mask could each be the input"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            PrototypicalClassifier(encoder).fit(data)


@pytest.mark.slow
def test_one_column_reaches_the_encoder_as_it_takes_it():
    class Keyed(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    plain, keyed = nn.Linear(5, 2), Keyed(5, 2)
    keyed.load_state_dict(plain.state_dict())
    table = hf.Dataset.from_dict({"x": ROWS.tolist(), "label": LABELS.tolist()})
    for data in (table, table.with_format("torch"), list(table), {"x": ROWS}):
        for module in (plain, keyed):
            assert_close(embed(module, data), plain(ROWS).detach())
    assert PrototypicalClassifier().fit(table).score(ROWS, LABELS) == 1
    with pytest.warns(UserWarning, match="not length"):
        embed(plain, table.add_column("length", [3] * 12))

    def collate_as_dict(items):
        return {"x": default_collate(items)[0]}

    train(plain, table, replace(BRIEF, num_workers=2))
    train(keyed, TensorDataset(ROWS, LABELS), BRIEF, collate_fn=collate_as_dict)
    assert same_weights(plain.state_dict(), keyed.state_dict())


def test_a_column_of_texts_reaches_the_encoder_as_a_list():
    class Lengths(nn.Module):
        def forward(self, texts):
            return torch.tensor([[float(len(text))] for text in texts])

    table = hf.Dataset.from_dict({"text": ["a", "bcdefg"], "label": [0, 1]})
    for data in (table, table.add_column("idx", [7, 8]).add_column("label_text", ["x", "y"])):
        for size in (1, 2):
            assert embed(Lengths(), data, batch_size=size).tolist() == [[1], [6]]


def test_an_encoder_of_dicts_is_called_once_with_the_type_that_items_have():
    class Halving(nn.Module):
        def forward(self, batch):
            calls.append(type(batch))
            batch["x"] = batch["x"] / 2
            return batch["x"]

    calls = []
    items = [UserDict(x=row) for row in ROWS]
    for data in (items, [(item, 0) for item in items]):
        assert torch.equal(embed(Halving(), data), ROWS / 2)
    assert calls == [UserDict] * 2


def test_formats_tables_and_loaders_of_paths_go_through_preprocess(folder, encoder):
    files = ImageFolder(folder, encoder.preprocess)
    table = table_of(folder)
    frame = pd.DataFrame({"path": files.paths, "label": files.targets})
    formats = [table.with_format(name) for name in ("torch", "numpy", "pandas")]
    for data in (*formats, frame, DataLoader(files.paths, 8)):
        assert torch.equal(embed(encoder, data), embed(encoder, files))


def test_a_mask_is_never_dropped_in_silence():
    frames, mask = pad(CLIPS).values()
    lengths = mask.sum(1).long()
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(25, 2))
    triples = TensorDataset(frames, mask, LABELS)
    for call in (
        lambda: embed(encoder, triples),
        lambda: embed(encoder, DataLoader(triples, 4)),
        lambda: train(encoder, triples, BRIEF),
        lambda: PrototypicalClassifier(encoder).fit(triples),
        lambda: embed(encoder, {"frames": frames, "mask": mask}),
        lambda: embed(encoder, CLIPS, collate_fn=lambda clips: (frames, mask)),
        lambda: embed(encoder, CLIPS, collate_fn=lambda clips: (frames, lengths)),
        lambda: embed(encoder, PAIRS, collate_fn=lambda pairs: (frames, lengths, LABELS)),
    ):
        with pytest.raises((TypeError, ValueError), match="dict"):
            call()
    with pytest.raises(ValueError, match="looks like a mask"):
        embed(encoder, TensorDataset(frames, mask))
    for rest in ([LABELS, lengths], [lengths, LABELS], [frames, LABELS]):
        data = TensorDataset(frames, *rest)
        for form in (data, DataLoader(data, 4)):
            with pytest.raises(ValueError, match="mask or a length"):
                embed(encoder, form)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        embed(encoder, TensorDataset(frames, LABELS))
        assert_close(embed(MaskedMean(), pad(CLIPS)), embed(MaskedMean(), CLIPS, collate_fn=pad))


def undecoded_table_of(folder, stored_as):
    """Return the folder with a column of Image(decode=False), which holds paths or bytes."""
    files = ImageFolder(folder, None)
    if stored_as == "path":
        cells = [{"bytes": None, "path": path} for path in files.paths]
    else:
        cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in files.paths]
    features = {"image": hf.Image(decode=False), "label": hf.ClassLabel(names=files.classes)}
    return hf.Dataset.from_dict({"image": cells, "label": files.targets}, hf.Features(features))


@pytest.mark.parametrize("stored_as", ["path", "bytes"])
def test_undecoded_images_equal_their_files(stored_as, folder, encoder):
    table = undecoded_table_of(folder, stored_as)
    expected = embed(encoder, ImageFolder(folder, encoder.preprocess))
    pairs = [(row["image"], row["label"]) for row in table]
    for data in (table, table.with_format("torch"), table["image"], list(table), pairs):
        assert torch.equal(embed(encoder, data), expected)
    ours = fewshot.fit(table, encoder=encoder)
    theirs = fewshot.fit(table_of(folder), encoder=encoder)
    assert ours.encoder.preprocess == theirs.encoder.preprocess
    assert_close(ours.predict_proba(table), theirs.predict_proba(folder))


def test_a_broken_or_missing_undecoded_image_is_named(encoder):
    with pytest.raises(ValueError, match=r"cannot read the image cat\.png"):
        embed(encoder, [{"image": {"bytes": b"not an image", "path": "cat.png"}}])
    with pytest.raises(ValueError, match="item 0 is missing"):
        embed(encoder, [{"image": {"bytes": None, "path": None}}])


TITLES = ["Refund", "Crash", "Invoice", "Login"]
BODIES = ["I want my money back", "It stops at once", "The sum is wrong", "I am locked out"]
TEAMS = ["billing team", "app team", "billing team", "app team"]


@pytest.mark.parametrize("bodies", [BODIES, ["money", "stops", "sum", "locked"], TEAMS])
@pytest.mark.parametrize("form", [tuple, list])
def test_a_second_text_beside_labels_is_refused(bodies, form):
    items = [form(pair) for pair in zip(TITLES, bodies, strict=True)]
    for data, kind in [(items, TEXTS), (items, None), (Subset(items, range(4)), TEXTS)]:
        with pytest.raises(ValueError, match=f"two texts.*{bodies[0]}.*join"):
            check_no_text_is_dropped(data, kind, [0, 1, 0, 1])


def test_a_second_text_without_labels_or_in_a_column_gives_a_warning():
    with pytest.raises(ValueError, match="two texts"):
        check_no_text_is_dropped(list(zip(TITLES, BODIES, strict=True)), TEXTS)
    table = hf.Dataset.from_dict({"title": BODIES[::-1], "text": BODIES, "team": TEAMS})
    with pytest.warns(UserWarning, match="only the column 'text', and not title;"):
        check_no_text_is_dropped(table, TEXTS, TEAMS)


@pytest.mark.parametrize(
    ("inputs", "second_parts", "kind", "labels"),
    [
        (BODIES, TEAMS, TEXTS, TEAMS),
        (BODIES, TEAMS, TEXTS, None),
        (BODIES, TITLES, TEXTS, TITLES),
        (BODIES, TITLES, TEXTS, None),
        (BODIES, ["billing", "app"] * 2, TEXTS, [0, 1, 0, 1]),
        (["cat.png"] * 4, BODIES, IMAGES, [0, 1, 0, 1]),
    ],
)
def test_pairs_of_an_input_and_its_label_pass(inputs, second_parts, kind, labels, recwarn):
    check_no_text_is_dropped(list(zip(inputs, second_parts, strict=True)), kind, labels)
    assert not recwarn.list
