"""Folders as users have them, and layouts that only look like a folder per class."""

import os
import pickle
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, strategies as st
from PIL import Image

from fewshot._media import IMAGES, KINDS, TEXTS, Kind
from fewshot._sources import items_in, kind_in, labelled_rows, list_examples, rows_in, splits_in
from fewshot.datasets import ImageFolder, Preprocess

COLORS = {"fox": (200, 0, 0), "rose": (0, 0, 200)}
ODD_NAMES = {"cat": (200, 0, 0), "été, 2": (0, 0, 200)}
SMALL = Preprocess(size=8)


def listing(source):
    return sorted((row.item, row.label) for row in labelled_rows(source, IMAGES))


@pytest.mark.needs_links
def test_litter_is_skipped_and_odd_names_are_kept(photos):
    folder = photos(
        "photos", {unicodedata.normalize("NFD", k): v for k, v in ODD_NAMES.items()}, n=1
    )
    for name in (
        ".DS_Store",
        "cat/._0.png",
        "cat/Thumbs.db",
        "notes.txt",
        "__MACOSX/x.jpg",
        "cat/.ipynb_checkpoints/0.png",
        ".ipynb_checkpoints/0.png",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("litter")
    (folder / "cat/2019").mkdir()
    (folder / "cat/2019/loop").symlink_to(folder / "cat")
    Image.new("RGB", (9, 30)).save(folder / "cat/2019/IMG.JPG")
    dataset = pickle.loads(pickle.dumps(ImageFolder(folder, SMALL)))
    assert dataset.classes == list(ODD_NAMES)
    assert [(tuple(image.shape), target) for image, target in dataset] == [
        ((3, 8, 8), t) for t in (0, 0, 1)
    ]
    assert ImageFolder(folder, SMALL, max_per_class=1).targets == [0, 1]


def test_empty_classes_loose_images_and_broken_files_are_named(photos):
    folder = photos("photos", ODD_NAMES)
    file = folder / "cat/0.png"
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(ValueError, match=r"0\.png .*truncated"):
        ImageFolder(folder, SMALL)[0]
    (folder / "dog").mkdir()
    with pytest.raises(ValueError, match=r"no images in .*dog"):
        ImageFolder(folder, SMALL)
    with pytest.raises(ValueError, match=r"0\.png is in no class"):
        ImageFolder(folder / "cat", SMALL)


@pytest.mark.parametrize(
    ("suffix", "name"), [("dng", "raw"), ("CR2", "raw"), ("dcm", "DICOM"), ("jxl", "JPEG XL")]
)
def test_formats_that_are_not_read_are_named(suffix, name, photos):
    (folder := photos("photos", COLORS)).joinpath(f"fox/a.{suffix}").write_bytes(b"...")
    with pytest.warns(UserWarning, match=name):
        assert len(listing(folder)) == 8
    for path in folder.glob("fox/*.png"):
        path.unlink()
    with pytest.raises(ValueError, match=name):
        listing(folder)


@pytest.mark.needs_links
@pytest.mark.parametrize("target", ["..", "../rose", "../.."])
def test_a_link_brings_no_other_class_in(target, photos):
    expected = listing(folder := photos("photos", COLORS))
    (folder / "fox/link").symlink_to(target)
    assert listing(folder) == expected


def test_a_class_may_be_called_train(photos):
    folder = photos("root", {"bus": (0, 0, 0), "test": (9, 9, 9), "train": (99, 99, 99)})
    assert ImageFolder(folder, SMALL).classes == ["bus", "test", "train"]


@pytest.mark.parametrize("inner", ["photos", "photos/photos", "train"])
def test_a_folder_above_the_classes_points_to_them(inner, photos, tmp_path):
    folder = photos(f"root/{inner}", COLORS)
    with pytest.raises(ValueError, match="one class") as error:
        ImageFolder(tmp_path / "root", SMALL)
    assert f"pass {folder} " in str(error.value)


def test_a_class_that_looks_like_a_split_is_pointed_out(photos, tmp_path):
    photos("root/train", COLORS), photos("root/check", COLORS)
    with pytest.raises(ValueError, match="train could be a class or a split"):
        listing(tmp_path / "root")


def test_roboflows_table_beside_its_images_is_read(photos):
    folder = photos("root", {"train": (0, 0, 0)}, n=2) / "train"
    (folder / "_classes.csv").write_text("filename, fox, rose\n0.png, 0, 1\n1.png, 1, 0\n")
    assert [label for _, label in listing(folder)] == ["rose", "fox"]


FOLDERS = st.sampled_from(["a", "b c", "猫", "train", "test", ".hidden", "x.png"])
FILES = st.sampled_from(["0.png", "1.JPG", "notes.txt", "._0.png"])


@given(st.sets(st.tuples(st.lists(FOLDERS, max_size=3).map(tuple), FILES), max_size=8))
def test_any_tree_gives_its_images_or_names_the_cause(tree):
    with tempfile.TemporaryDirectory() as root:
        expected = []
        for folders, name in tree:
            (path := Path(root, *folders, name)).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if name[0].isdigit() and ".hidden" not in folders:
                expected.append((str(path), folders[0] if folders else None))
        try:
            found = listing(root)
        except ValueError as error:
            classes = {folders[0] for folders, _ in tree if folders} - {".hidden"}
            filled = {label for _, label in expected}
            causes = {
                "in no class": None in filled,
                "no subfolders": not classes,
                "no images": classes - filled,
                "holds texts": not filled,
                "holds splits": {"train", "test"} <= classes,
                "the one class": len(filled) == 1,
            }
            assert any(cause in str(error) and holds for cause, holds in causes.items()), error
        else:
            assert found == sorted(expected)


def test_each_folder_is_read_once(photos, monkeypatch):
    folder = photos("photos", COLORS, n=1)
    photos("photos/fox", {"2019": (9, 9, 9)}, n=1)
    visits = Counter()

    def count_visits(list_folder):
        def counted(path):
            visits[Path(path).name] += 1
            return list_folder(path)

        return counted

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", count_visits(os.scandir))
        patch.setattr(
            Path, "iterdir", count_visits(lambda path: map(path.joinpath, os.listdir(path)))
        )
        kind, rows = list_examples(folder)
    assert (kind, len(rows)) == (IMAGES, 3)
    assert visits == {"photos": 1, "fox": 1, "2019": 1, "rose": 1}


def test_a_newly_registered_kind_is_found_in_folders_and_tables(tmp_path, monkeypatch):
    sounds = Kind("sound", object, frozenset({".wav"}))
    monkeypatch.setitem(KINDS, "sound", sounds)
    (tmp_path / "dog").mkdir()
    (tmp_path / "dog/bark.wav").touch()
    (tmp_path / "dog/about.txt").touch()
    (tmp_path / "plain.csv").write_text("path,label\ndog/bark.wav,dog")
    (tmp_path / "captions.csv").write_text("text,file,label\na dog barks,dog/bark.wav,dog")
    for source in (tmp_path, tmp_path / "plain.csv", tmp_path / "captions.csv"):
        assert kind_in(source) is sounds
        examples = list_examples(source)
        assert examples.kind is sounds
        assert [row[:2] for row in examples.rows] == [(str(tmp_path / "dog/bark.wav"), "dog")]
    assert kind_in(tmp_path / "dog/bark.wav") is sounds


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name, encoding="utf-8")
    return folder


@pytest.mark.parametrize(("kind", "suffix"), [(IMAGES, ".png"), (TEXTS, ".txt")])
def test_a_folder_has_one_order_with_and_without_labels(kind, suffix, tmp_path):
    classes = ["a", "a b", "zebra", unicodedata.normalize("NFD", "été")]
    files = [f"{name}/{file}{suffix}" for name in classes for file in ("0", "1/0")]
    expected = [str(touch(tmp_path, file) / file) for file in files]
    examples = labelled_rows(tmp_path, kind)
    assert [row.place for row in examples] == expected
    assert [row.place for row in rows_in([f"{tmp_path}{os.sep}"], kind)] == expected
    assert items_in(tmp_path, kind) == [row.item for row in examples]


@pytest.mark.parametrize(
    "folders",
    [
        ["billing", "refunds", "dev", "training/2023", "training/2024"],
        ["billing", "dev", "training/2023", "training/2024"],
        ["billing", "refunds", "dev/mail", "dev/chat", "training/mail", "training/chat"],
        ["billing/mail", "testing/mail", "training/mail"],
        ["bus", "test", "train/steam", "train/electric"],
    ],
)
def test_classes_that_are_named_like_splits_are_not_taken_for_splits(folders, tmp_path):
    touch(tmp_path, *(f"{folder}/{number}.txt" for number, folder in enumerate(folders)))
    for read in (splits_in, list_examples):
        with pytest.raises(ValueError, match=r"not clear whether .* holds splits or classes"):
            read(tmp_path)
    for file in list(tmp_path.glob("*/*/*.txt")):  # Follow the advice.
        file.rename(file.parents[1] / file.name)
        file.parent.rmdir()
    assert splits_in(tmp_path) is None
    labels = {row.label for row in list_examples(tmp_path).rows}
    assert labels == {folder.split("/")[0] for folder in folders}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extra", ["docs/readme.txt", "seg_pred/0.png", "unlabeled/0.png"])
def test_splits_may_lie_beside_folders_that_are_no_classes(extra, tmp_path):
    touch(tmp_path, "train/a/0.png", "train/b/0.png", "test/0.png", extra)
    assert splits_in(tmp_path) == (tmp_path / "train", [tmp_path / "test"])


def test_one_stray_folder_beside_splits_is_named(tmp_path):
    touch(tmp_path, "train/a/0.png", "test/a/0.png", "misc/0.png")
    with pytest.warns(UserWarning, match="'misc' is left out"):
        assert splits_in(tmp_path).train == tmp_path / "train"


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("a.jpg", "a.png"),
        ("a.png", "a_mask.png"),
        ("a.jpg", "masks/a.png"),
        ("images/A.JPG", "masks/A-gt.bmp"),
    ],
)
def test_masks_beside_their_photos_are_refused(photo, mask, tmp_path):
    touch(tmp_path, f"crack/{photo}", f"crack/{mask}", "good/a.jpg")
    Image.new("L", (4, 4)).save(tmp_path / "crack" / photo)
    Image.new("L", (4, 5)).save(tmp_path / "crack" / mask)
    if mask.endswith("a.png"):  # Only its size could show that it is a mask.
        assert len(listing(tmp_path)) == 3
    Image.new("L", (4, 4)).save(tmp_path / "crack" / mask)
    with pytest.raises(ValueError, match="a picture and its mask"):
        listing(tmp_path)


@pytest.mark.filterwarnings("error")
def test_equal_names_in_other_folders_are_no_pairs(tmp_path):
    touch(tmp_path, "mask/a.png", "images/a.png", "images/2019/a.png", "images/a.b.png")
    assert len(listing(tmp_path)) == 4


@pytest.mark.filterwarnings("error")
def test_blank_lines_at_the_end_need_no_note(tmp_path):
    (tmp_path / "new.txt").write_text("a\nb\n\n\n")
    assert items_in(tmp_path / "new.txt", TEXTS) == ["a", "b"]


@pytest.mark.parametrize("header", ["path,label", "path,note"])
def test_for_a_callers_own_labels_a_table_gives_every_row_in_its_order(header, tmp_path):
    touch(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "a.csv").write_text(f"{header}\nc.png,y\na.png,\nb.png,x\nc.png,y")
    rows = labelled_rows(tmp_path / "a.csv", IMAGES, own_labels=True)
    assert [Path(row.item).stem for row in rows] == ["c", "a", "b", "c"]


def test_a_table_of_files_is_otherwise_sorted_by_class(tmp_path):
    touch(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "a.csv").write_text("path,label\nc.png,y\na.png,y\nb.png,x")
    assert [Path(row.item).stem for row in labelled_rows(tmp_path / "a.csv", IMAGES)] == list("bac")
