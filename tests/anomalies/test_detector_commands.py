"""The anomaly detector on the command line, and its ONNX files."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import need_onnx_export, python
from parts import make_part, save_parts
from PIL import Image

import fewshot
from fewshot import fitting, plots, runtime

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
FIT = ["--anomalies", "--encoder", "conv4-cifar-fs", "--out", "m.pt"]


@pytest.fixture
def summary(cli, tmp_path):
    """Fit m.pt on nine good parts. The folder "test" gets two good parts and two defects."""
    save_parts(tmp_path / "test/good", [100, 103])
    save_parts(tmp_path / "test/spot", [100], (0.3, 0.7))
    save_parts(tmp_path / "test/unseen", [102])
    return cli("fit", save_parts(tmp_path / "good", range(9)), *FIT)


def test_fit_says_what_rate_to_expect_and_add_takes_more(cli, summary, tmp_path):
    assert "Expect about 5% of new good pictures to fail. That is an estimate" in summary
    save_parts(tmp_path / "more", range(10, 19))
    save_parts(tmp_path / "more", [19], (0.5, 0.5))
    Path("more.csv").write_text("path\n" + "\n".join(f"more/{n}.png" for n in range(10, 20)))
    out = cli("fit", "more.csv", "--add", "--out", "m.pt", "--false-alarms", 0.25)
    assert "Expect about 25% " in out and "an estimate" not in out
    assert f"score\n{tmp_path / 'more/19.png'}" in out


def test_the_image_size_is_stored_and_cannot_change(cli, summary):
    assert fewshot.load("m.pt").heatmaps("test").shape == (4, 32, 32)
    cli("fit", "good", *FIT, "--overwrite", "--image-size", 96)
    detector = fewshot.load("m.pt")
    assert detector.heatmaps("test").shape == (4, 96, 96)
    assert int(detector.anomaly_scores("test").argmax()) == 2  # This is the part with a spot.
    add = ["--add", "--out", "m.pt", "--image-size", 64]
    assert "cannot change" in cli("fit", "good", *add, fails=True)
    too_large = ["--overwrite", "--image-size", 5000]
    assert "at most 2048" in cli("fit", "good", *FIT, *too_large, fails=True)


def test_predict_and_evaluate(cli, summary):
    detector = fewshot.load("m.pt")
    records = json.loads(cli("predict", "m.pt", "test", "--json"))
    assert [record["score"] for record in records] == detector.anomaly_scores("test").tolist()
    results = [record["result"] for record in records]
    assert results == ["pass", "pass", "fail", "pass"]
    assert [line.split("\t")[1] for line in cli("predict", "m.pt", "test").splitlines()] == results
    rows = csv.DictReader(cli("predict", "m.pt", "test", "--csv").splitlines())
    assert [row["result"] for row in rows] == results

    out = cli("evaluate", "m.pt", "--data", "test")
    assert "Caught 1 of 2 defects (50.0%), with false alarms on 0 of 2 good pictures" in out
    assert str(Path("test/unseen/102.png")) in out
    record = json.loads(cli("evaluate", "m.pt", "--data", "test", "--json"))
    assert record["caught"] == {"spot": 1, "unseen": 0}
    assert [missed["truth"] for missed in record["missed"]] == ["unseen"]


def test_heat_maps_keep_every_picture_apart_and_replace_only_heat_maps(cli, summary):
    make_part(7, size=(90, 40)).save("test/good/100.jpg")
    for _ in range(2):
        cli("predict", "m.pt", "test", "--heatmaps", "maps")
    names = sorted(path.relative_to("maps").as_posix() for path in Path("maps").rglob("*.*"))
    assert names[:4] == ["good/100-2.png", "good/100.png", "good/103.png", "spot/100.png"]
    assert Image.open("maps/good/100.png").size == (90, 40)
    red, _, blue = Image.open("maps/spot/100.png").getpixel((19, 45))
    assert red > blue  # The defect itself is blue.

    photo = Path("test/spot/100.png").read_bytes()
    for inputs in ("test/spot/100.png", "test/good/100.jpg"):
        assert "would replace" in cli(
            "predict", "m.pt", inputs, "--heatmaps", "test/spot", fails=True
        )
    assert Path("test/spot/100.png").read_bytes() == photo
    assert "needs a folder" in cli("predict", "m.pt", "test", "--heatmaps", "m.pt", fails=True)


def test_heat_maps_inside_the_input_folder_are_refused(summary, cli):
    assert "inside test" in cli("predict", "m.pt", "test", "--heatmaps", "test/maps", fails=True)
    assert not Path("test/maps").exists()


def test_a_table_from_predict_can_be_evaluated(cli, summary):
    Path("results.csv").write_text(cli("predict", "m.pt", "test", "--csv"))
    out = cli("evaluate", "m.pt", "--data", "results.csv", "--label-column", "result")
    assert "Caught 1 of 1 defects (100.0%), with false alarms on 0 of 3 good pictures" in out


def test_changing_a_detector_like_a_classifier_says_what_to_do(cli, summary):
    assert "too few good" in cli("fit", "good", "--remove", "--out", "m.pt", fails=True)
    detector = fewshot.load("m.pt")
    with pytest.raises(ValueError, match="keep does not apply"):
        fitting.add(detector, "good", keep=0.9)


@pytest.mark.slow
def test_the_sheet_shows_the_worst_first(cli, summary, monkeypatch):
    shown = []
    draw = plots.contact_sheet
    monkeypatch.setattr(plots, "contact_sheet", lambda *given: shown.extend(given) or draw(*given))
    monkeypatch.setattr("fewshot.cli._sheets._MAX_ANSWERS", 2)
    cli("predict", "m.pt", "test", "--sheet", "sheet.png")
    images, captions = shown
    scores = sorted(fewshot.load("m.pt").anomaly_scores("test").tolist(), reverse=True)
    assert captions[0] == f"100.png\nfail {scores[0]:.3f}"
    assert captions[1].endswith(f"pass {scores[1]:.3f}")
    red, _, blue = images[0].getpixel((19, 45))
    assert red > blue


def test_defects_and_flags_that_do_not_belong_are_refused(cli, summary, photos):
    fit_again = [*FIT, "--overwrite"]
    assert f"pass {Path('test/good')}" in cli("fit", "test", *fit_again, fails=True)
    Path("all.csv").write_text("path,Label\ngood/0.png,good\ntest/spot/100.png,spot\n")
    assert "delete the rows of the defects" in cli("fit", "all.csv", *fit_again, fails=True)
    assert "--keep does not apply" in cli("fit", "good", *fit_again, "--keep", 0.9, fails=True)
    assert "--reject does not apply" in cli("predict", "m.pt", "test", "--reject", fails=True)

    classifier = [
        photos("one", {"good": (9, 9, 9)}),
        "--encoder",
        "conv4-cifar-fs",
        "--out",
        "c.pt",
    ]
    assert "--false-alarms does not" in cli("fit", *classifier, "--false-alarms", 0.1, fails=True)
    assert "fewshot fit --anomalies" in cli("fit", *classifier)
    assert "--anomalies" in cli("predict", "c.pt", "test", "--heatmaps", "maps", fails=True)


def test_masks_beside_the_photos_are_refused(cli, tmp_path):
    make_part(0).save(save_parts(tmp_path / "good", range(3)) / "0.jpg")
    with pytest.raises(ValueError, match="a picture and its mask"):
        fewshot.anomalies.fit("good", encoder="conv4-cifar-fs", false_alarms=0.5)


SERVE = """
import sys
from fewshot.cli import main
main(["predict", "m.onnx", "test", "--heatmaps", "maps"])
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_an_export_gives_scores_and_maps_without_torch(cli, summary):
    need_onnx_export()
    detector = fewshot.load("m.pt")
    cli("export", "m.pt", "m.onnx")
    served = runtime.load("m.onnx")
    assert served.threshold == detector.threshold
    scores = detector.anomaly_scores("test")
    np.testing.assert_allclose(served.anomaly_scores("test"), scores, atol=1e-5)
    np.testing.assert_allclose(served.heatmaps("test"), detector.heatmaps("test"), atol=1e-5)
    assert served.predict("test").tolist() == detector.predict("test").tolist()
    assert served.heatmaps([]).shape == (0, 32, 32)
    assert python("-c", SERVE) == cli("predict", "m.pt", "test")
    assert len(list(Path("maps").rglob("*.png"))) == 4

    assert "0 of 9 examples change" in cli("export", "m.pt", "small.onnx", "--int8")
    assert Path("small.onnx").stat().st_size < Path("m.onnx").stat().st_size / 2
    np.testing.assert_allclose(runtime.load("small.onnx").anomaly_scores("test"), scores, rtol=0.1)


def test_mvtecs_layout_is_learned_from_its_training_split_alone(cli, tmp_path):
    product = tmp_path / "all/bottle"
    save_parts(product / "train/good", range(5))
    save_parts(product / "test/good", [7])
    save_parts(product / "test/spot", [8], defect_at=(0.5, 0.5))
    save_parts(product / "ground_truth/spot", [9])
    flags = ["--anomalies", "--encoder", "conv4-cifar-fs", "--out", "m.pt"]
    assert "'ground_truth'" in cli("fit", "all", *flags, fails=True)
    assert "of 1 defects" in cli("fit", product, *flags)
    assert len(fewshot.load("m.pt").examples.names) == 5


def save_one_part_in_each(root, folder_names):
    for number, name in enumerate(folder_names):
        save_parts(root / name, [number])


@pytest.mark.parametrize(
    "names",
    [
        ("normal_dir", "abnormal_dir"),
        ("a/ok", "a/scratch"),
        ("monday", "defects"),
        ("good", "defect_no_cap"),
        ("GoodParts", "BadParts"),
        ("clean", "scratch"),
        ("day1/gut", "day1/schlecht"),
    ],
)
def test_pictures_that_are_labelled_otherwise_are_never_good(names, tmp_path):
    save_one_part_in_each(tmp_path / "parts", names)
    pairs = [(make_part(number), name) for number, name in enumerate(names)]
    for source in (tmp_path / "parts", pairs):
        with pytest.raises(ValueError, match="takes every picture for a good one"):
            fewshot.anomalies.fit(source, encoder="conv4-cifar-fs")


def fit_detector(good, **options):
    return fewshot.anomalies.fit(good, encoder="conv4-cifar-fs", false_alarms=0.5, **options)


def write_parts_table(folder, header, *cells, name="parts.csv"):
    """Save a part for each cell, and a table of them beside the parts."""
    save_parts(folder, range(20, 20 + len(cells)))
    rows = [f"{number}.png,{cell}" for number, cell in enumerate(cells, 20)]
    (folder / name).write_text("\n".join([f"path,{header}", *rows]))
    return folder / name


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("defect", 0, 1),
        ("defect", "", "yes"),
        ("is_anomaly", False, True),
        ("is_ok", 0, 0),
        ("label", 0.0, 1.0),
        ("label", 1, -1),
        ("category", "smooth", "dented"),
        ("defect_type", "none", "dent"),
    ],
)
def test_a_table_that_marks_defects_is_not_learned_as_good(header, first, second, tmp_path):
    pandas = pytest.importorskip("pandas")
    table = write_parts_table(tmp_path, header, first, second)
    frame = pandas.read_csv(table)
    frame["path"] = [str(tmp_path / name) for name in frame["path"]]
    for source in (table, frame):
        with pytest.raises(ValueError, match="takes every picture for a good one"):
            fit_detector(source)


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("defect", 0, 0),
        ("is_ok", True, True),
        ("label", "bottle", "bottle"),
        ("label", "good", "OK"),
        ("flash", 0, 1),
        ("anomaly_score", 0.1, 0.2),
    ],
)
def test_a_table_of_good_parts_may_have_other_columns(header, first, second, tmp_path):
    assert len(fit_detector(write_parts_table(tmp_path, header, first, second)).examples.names) == 2


def test_roboflows_table_says_which_pictures_are_good(tmp_path):
    write_parts_table(tmp_path, "smooth,dent", "1,0", "1,0", "0,1", name="_classes.csv")
    with pytest.raises(ValueError, match="delete the rows of the defects"):
        fit_detector(tmp_path)
    write_parts_table(tmp_path, "smooth,dent", "1,0", "1,0", name="_classes.csv")
    assert len(fit_detector(tmp_path).examples.names) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("intact", "damaged"),
        ("Negative", "Positive"),
        ("Non-cracked", "Cracked"),
        ("no_rust", "rust"),
        ("good", "bad"),
        ("good", "spot"),
    ],
)
def test_folders_of_defects_are_noticed_also_in_a_list_of_files(names, tmp_path):
    save_one_part_in_each(tmp_path, names)
    for source in (tmp_path, sorted(tmp_path.glob("*/*"))):
        with pytest.raises(ValueError, match="takes every picture for a good one"):
            fit_detector(source)


def test_good_pictures_may_come_from_several_folders(tmp_path):
    save_one_part_in_each(tmp_path, ["ok/monday", "ok/tuesday", "good", "fail"])
    table = tmp_path / "checked.csv"
    table.write_text("path,label\ngood/2.png,good\nfail/3.png,good")
    picked = [tmp_path / "good/2.png", tmp_path / "ok/monday/0.png"]
    for source in (tmp_path / "ok", picked, table):
        assert len(fit_detector(source).examples.names) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("2025-03-01", "2025-03-02"),
        ("batch9", "Batch10"),
        ("line_a", "line_b"),
        ("monday/good", "tuesday/good"),
    ],
)
def test_folders_that_are_numbered_or_called_good_are_not_classes(names, tmp_path):
    save_one_part_in_each(tmp_path / "parts", names)
    assert len(fit_detector(tmp_path / "parts").examples.names) == 2


def test_the_classes_of_an_image_folder_are_not_learned_as_good(tmp_path):
    save_one_part_in_each(tmp_path / "parts", ["clean", "scratch"])
    with pytest.raises(ValueError, match="'clean', 'scratch', which may be classes"):
        fit_detector(fewshot.datasets.ImageFolder(tmp_path / "parts", np.asarray))
    (tmp_path / "parts").rename(tmp_path / "good")
    dataset = fewshot.datasets.ImageFolder(tmp_path / "good", np.asarray)
    assert len(fit_detector(dataset).examples.names) == 2


def test_known_defects_may_have_kinds_but_no_good_parts(tmp_path):
    good = save_parts(tmp_path / "good", range(3))
    for header in ("label", "defect"):
        with pytest.raises(ValueError, match="pass only the defects"):
            fit_detector(good, defects=write_parts_table(tmp_path, header, 0, 1))
    for table in [("label", "dent", "spot"), ("label", 1, 2), ("cracked,damaged", "1,0", "0,1")]:
        detector = fit_detector(good, defects=write_parts_table(tmp_path, *table))
        assert len(detector.examples.names) == 5
