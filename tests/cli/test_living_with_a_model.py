"""Inspecting and editing a model, sorting files with it, and embedding a pool only once."""

import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import need_onnx_export, tiny_text_model
from PIL import Image

import fewshot
from fewshot import Conv4Encoder
from fewshot.cli import main
from fewshot.encoders import load_encoder
from fewshot.fitting._cache import EmbeddingCache

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"cat": (200, 0, 0), "fox": (0, 0, 200)}
ENCODER = ("--encoder", "conv4-cifar-fs")
CACHE = Path(".cache/embeddings.sqlite")


def contents_of(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--no-balanced", "--multi-label", "--anomalies"])
def test_info_says_the_same_of_a_model_and_of_its_export(flag, cli, photos):
    need_onnx_export()
    folder = photos("examples", COLORS)
    cli("fit", folder / "cat" if flag == "--anomalies" else folder, flag, *ENCODER, "--out", "m.pt")
    cli("export", "m.pt", "m.onnx")
    record = json.loads(cli("info", "m.pt", "--json"))
    assert (record["encoder"], record["media"]) == ("conv4-cifar-fs", "images")
    assert record["threshold"] == fewshot.load("m.pt").rule.threshold
    if flag != "--anomalies":
        assert (record["classes"], record["counts"]) == (["cat", "fox"], [4, 4])
    assert cli("info", "m.onnx") == cli("info", "m.pt")


def test_info_reads_an_export_of_the_first_release(cli):
    out = cli("info", Path(__file__).parent.parent / "format-1/conv4.onnx")
    assert "Kind: classifier of images" in out and "été     unknown" in out


def test_info_says_that_a_table_or_a_folder_is_no_model(cli):
    Path("t.csv").write_text("text,label")
    assert "has another format" in cli("info", "t.csv", fails=True)
    assert "is a folder" in cli("info", ".", fails=True)


def test_editing_the_list_merges_classes_and_an_unused_edit_is_kept(cli, photos):
    cli("fit", photos("examples", COLORS | {"vixen": (0, 0, 190)}), *ENCODER, "--out", "m.pt")
    private = Path("m.examples.csv")
    edited = private.read_text().replace(",vixen,", ",fox,")
    private.write_text(edited)
    cli("fit", private, *ENCODER, "--out", "m.pt", "--overwrite")
    assert json.loads(cli("info", "m.pt", "--json"))["counts"] == [4, 8]
    assert list(Path().glob("*.csv")) == [private]

    edited = private.read_text().replace(",cat,", ",lynx,")
    private.write_text(edited)
    cli("fit", photos("more", {"owl": (0, 200, 0)}), "--add", "--out", "m.pt")
    (backup,) = Path().glob("m.examples.*.csv")
    assert backup.read_text() == edited


@pytest.mark.parametrize("label", ["../x", "a/b", "..", "unlabelled", "con", "é" * 150, "%2F"])
def test_sorting_stays_inside_its_folder_and_fit_reads_the_result(label, cli, photos):
    examples = sorted(photos("examples", COLORS).glob("*/*"))
    fewshot.fit(examples, [label] * 4 + ["fox"] * 4, encoder="conv4-cifar-fs").save("m.pt")
    photos("new", COLORS, n=2)
    before = contents_of(".")
    cli("predict", "m.pt", "new", "--sort-into", "out/sorted")
    made = {name: data for name, data in contents_of(".").items() if name not in before}
    assert sorted(made.values()) == sorted(contents_of("new").values())
    assert all(name.startswith("out/sorted/") and name.count("/") == 3 for name in made)
    cli("fit", "out/sorted", "--add", "--out", "m.pt")
    model = fewshot.load("m.pt")
    assert (set(model.classes), model.counts.tolist()) == ({label, "fox"}, [6, 6])


def test_sorting_never_replaces_a_file_and_can_be_repeated(cli, photos):
    cli("fit", photos("examples", COLORS), *ENCODER, "--out", "m.pt")
    photos("new", {"monday": COLORS["cat"], "tuesday": COLORS["cat"]}, n=2)
    Image.effect_noise((24, 24), 99).save("new/odd.png")
    Path("sorted/cat").mkdir(parents=True)
    Path("sorted/cat/0.png").write_text("mine")
    inputs = contents_of("new")
    for _ in range(2):
        cli("predict", "m.pt", "new", "--sort-into", "sorted")
        assert sorted(contents_of("sorted").values()) == sorted([b"mine", *inputs.values()])
    cli("predict", "m.pt", "new/odd.png", "--reject", "--sort-into", "other")
    assert list(contents_of("other")) == ["unlabelled/odd.png"]
    assert contents_of("new") == inputs
    assert "outside the inputs" in cli("predict", "m.pt", "new", "--sort-into", "new/x", fails=True)


@pytest.mark.parametrize("flag", ["--no-balanced", "--multi-label"])
def test_sorting_again_keeps_the_corrections(flag, cli, photos, capsys):
    cli("fit", photos("examples", COLORS), flag, *ENCODER, "--out", "m.pt")
    photos("new", COLORS)
    command = ["predict", "m.pt", "new", "--sort-into", "."]  # The inputs lie in that folder too.
    for file in Path("new/cat").iterdir():
        file.rename(Path("new", file.name))
    cli(*command)
    os.rename("cat/0.png", "fox/renamed.png")
    Path("unlabelled").mkdir(exist_ok=True)
    os.rename("cat/1.png", "unlabelled/1.png")
    corrected = contents_of(".")
    cli("suggest", "new", "-n", 8, *ENCODER, "--no-cache", "--sort-into", ".")
    assert main(command) == 0
    assert "left where they are: 8" in capsys.readouterr().err
    assert contents_of(".") == corrected
    shutil.rmtree("unlabelled")
    cli(*command)
    assert Path("cat/1.png").exists()


def test_suggested_files_are_labelled_by_dragging_them(cli, photos):
    photos("pool", COLORS)
    cli("suggest", "pool", "-n", 3, *ENCODER, "--sort-into", "work")
    assert "is labelled yet" in cli("fit", "work", *ENCODER, "--out", "m.pt", fails=True)
    *dragged, _ = sorted(Path("work/unlabelled").iterdir())
    for file, label in zip(dragged, "ab", strict=True):
        Path("work", label).mkdir()
        shutil.move(file, Path("work", label))
    cli("fit", "work", *ENCODER, "--out", "m.pt")
    assert fewshot.load("m.pt").classes == ["a", "b"]


@pytest.mark.slow
def test_answers_for_a_folder_of_texts_name_their_files(cli, tmp_path):
    model = fewshot.fit(["card a", "loan b"], ["x", "y"], encoder=tiny_text_model(tmp_path))
    model.save("m.pt")
    Path("mail").mkdir()
    Path("mail/1.txt").write_text("card a")
    path = os.path.join("mail", "1.txt")
    assert [(each.path, each.text) for each in model.answers(Path("mail"))] == [(path, "card a")]
    assert json.loads(cli("predict", "m.pt", "mail", "--json"))[0]["path"] == path
    assert cli("predict", "m.pt", "mail", "--sort-into", "sorted").startswith(f"{path}\tx\t")
    assert list(contents_of("sorted")) == ["x/1.txt"]
    assert "copies files" in cli("predict", "m.pt", path, "--sort-into", "sorted", fails=True)
    cli("suggest", "mail", "--encoder", "model")
    assert b"card" not in CACHE.read_bytes() and b"mail" not in CACHE.read_bytes()


@pytest.fixture
def count_embedded(monkeypatch):
    """Return a function that says how many pictures were embedded since its last call."""
    sizes = []
    embed = Conv4Encoder._embed_grid
    monkeypatch.setattr(
        Conv4Encoder, "_embed_grid", lambda self, x: sizes.append(len(x)) or embed(self, x)
    )

    def count():
        total = sum(sizes)
        sizes.clear()
        return total

    return count


def test_only_what_has_changed_is_embedded_again(cli, photos, run, count_embedded):
    photos("pool", COLORS)
    suggest = ("suggest", "pool", "-n", 3)
    expected = cli(*suggest, *ENCODER, "--no-cache")
    assert (count_embedded(), CACHE.exists()) == (8, False)
    for n_embedded in (8, 0):
        assert (cli(*suggest, *ENCODER), count_embedded()) == (expected, n_embedded)
    assert os.name == "nt" or CACHE.stat().st_mode & 0o077 == 0

    Image.new("RGB", (9, 9), "green").save("pool/cat/0.png")
    os.rename("pool/fox", "pool/moved")
    cli(*suggest, *ENCODER)
    assert count_embedded() == 1
    cli(*suggest, "--encoder", run)
    assert count_embedded() == 8

    cli("fit", photos("examples", COLORS, n=2), *ENCODER, "--out", "m.pt")
    count_embedded()
    with_model = cli(*suggest, "--model", "m.pt")
    assert count_embedded() == 0
    assert with_model == cli(*suggest, "--model", "m.pt", "--no-cache")


def test_every_setting_and_weight_is_part_of_the_key(photos):
    file = str(photos("pool", COLORS) / "cat/0.png")

    def key(change=lambda _: None, head="kernel_ridge"):
        encoder = load_encoder("conv4-cifar-fs")
        with torch.no_grad():
            change(encoder)
        return EmbeddingCache(fewshot.PrototypicalClassifier(encoder, head=head)).make_key(file)

    keys = [
        key(),
        key(head="prototypes"),
        key(lambda encoder: next(encoder.parameters()).view(-1)[0].add_(1e-3)),
        key(lambda encoder: setattr(encoder, "smooth", 3.0)),
        key(lambda encoder: setattr(encoder, "preprocess", fewshot.datasets.Preprocess(size=33))),
    ]
    assert len(set(keys)) == len(keys) and key() == keys[0]


def spoil_rows():
    with closing(sqlite3.connect(CACHE)) as database, database:
        database.execute("UPDATE embeddings SET row = randomblob(length(row))")


@pytest.mark.parametrize(
    "damage",
    [
        spoil_rows,
        lambda: CACHE.write_bytes(b"no database" * 500),
        lambda: os.truncate(CACHE, 5000),
        lambda: (shutil.rmtree(".cache"), Path(".cache").touch()),
    ],
)
def test_a_cache_that_fails_changes_no_result(damage, cli, photos):
    photos("pool", COLORS)
    expected = cli("suggest", "pool", "-n", 3, *ENCODER)
    damage()
    assert cli("suggest", "pool", "-n", 3, *ENCODER) == expected


def test_the_cache_keeps_its_limit_while_several_writers_share_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    monkeypatch.setattr("fewshot.fitting._cache.MAX_BYTES", 500_000)
    model = fewshot.PrototypicalClassifier(load_encoder("conv4-cifar-fs"))

    def write(writer):
        cache = EmbeddingCache(model)
        for batch in range(4):
            cache.write(
                {bytes([writer, batch, n]): torch.full((1000,), 1.0 * n) for n in range(25)}
            )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    write(9)
    assert (tmp_path / "embeddings.sqlite").stat().st_size < 520_000
    (row,) = EmbeddingCache(model).read([bytes([0, 0, 0]), bytes([9, 3, 24])]).values()
    assert row.tolist() == [24] * 1000
