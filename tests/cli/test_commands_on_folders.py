"""The commands, on folders of splits, broken links and tables of photos."""

import json
from pathlib import Path

import pytest
import torch

from fewshot import PrototypicalClassifier
from fewshot.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
COLORS = {"fox": (200, 0, 0), "rose": (0, 0, 200)}


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val"),
        ("train", "valid", "test"),
        ("Training", "Testing"),
        ("asl_train", "asl_test"),
        ("train2017", "val2017"),
        ("train", "val", "valid", "holdout"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_fit_learns_from_the_training_split_and_reports_on_the_others(names, photos, cli, run):
    for number, name in enumerate(names):
        shades = {label: [value + number for value in color] for label, color in COLORS.items()}
        photos(f"root/{name}", shades, n=3 + number)
    out = cli("fit", "root", "--encoder", run, "--out", "m.pt")
    model = PrototypicalClassifier.load("m.pt")
    assert (model.classes, model.counts.tolist()) == (list(COLORS), [3, 3])
    for number, name in enumerate(names[1:], 1):
        assert f"{Path('root', name)}: Accuracy 100.0% on {2 * (3 + number)} " in out
    assert cli("train", "--data", "root", fails=True).endswith(str(Path("root", names[0])))


def test_a_test_split_without_labels_costs_no_model(photos, cli, run):
    photos("root/train", COLORS), photos("root", {"test": (9, 9, 9)})
    assert "Accuracy" not in cli("fit", "root", "--encoder", run, "--out", "m.pt")
    assert PrototypicalClassifier.load("m.pt").classes == list(COLORS)


@pytest.mark.needs_links
def test_a_dangling_link_costs_no_other_answer(photos, cli, run, capsys):
    cli("fit", folder := photos("photos", COLORS), "--encoder", run, "--out", "m.pt")
    (folder / "fox/00.png").symlink_to("gone.png")
    assert main(["predict", "m.pt", str(folder)]) == 1
    out, err = capsys.readouterr()
    assert (len(out.splitlines()), "00.png is a link" in err) == (8, True)


def test_copies_of_a_photo_table_give_one_model(photos, cli, run):
    rows = [(f"{label}/{number}.png", label) for label in COLORS for number in range(4)]
    photos("p", COLORS)
    copies = {
        "a.csv": "path,label\n" + "".join(f"{p},{c}\n" for p, c in rows),
        "b.CSV": "\ufeffMy list;\r\n\r\nCLASS;File\r\n"
        + "".join(f'{c};"{p}"\r\n' for p, c in rows[::-1]),
        "c.jsonl": "".join(json.dumps({"label": c, "image": p}) + "\n" for p, c in rows),
    }
    results = []
    for name, text in copies.items():
        Path("p", name).write_bytes(text.encode())
        cli("fit", f"p/{name}", "--encoder", run, "--out", f"{name}.pt")
        results.append(PrototypicalClassifier.load(f"{name}.pt").distances("p"))
    assert all(torch.equal(results[0], other) for other in results)


def test_predict_answers_every_row_and_overwrites_no_example(photos, cli, run):
    cli("fit", photos("photos", COLORS), "--encoder", run, "--out", "m.pt")
    Path("a.csv").write_text("id,path\n1,photos/fox/0.png\n2,photos/fox/0.png")
    assert len(cli("predict", "m.pt", "a.csv").splitlines()) == 2
    for sheet in ("photos/fox/0", "photos/rose/1.png"):
        assert "would replace" in cli("predict", "m.pt", "a.csv", "--sheet", sheet, fails=True)
    assert "fewshot export" in cli("fit", "photos", "--out", "m.onnx", fails=True)


@pytest.mark.slow
def test_a_sheet_cannot_become_an_input_of_the_next_command(cli, run, photos):
    pytest.importorskip("matplotlib")
    folder = photos("new", {"fox": (200, 0, 0), "rose": (0, 0, 200)}, n=2)
    cli("fit", folder, "--encoder", run, "--out", "m.pt")
    for command in (
        ["predict", "m.pt", folder],
        ["suggest", folder, "--encoder", run],
        ["evaluate", "m.pt", "--data", folder],
    ):
        assert "outside the inputs" in cli(*command, "--sheet", "new/sheet", fails=True)
    assert not (folder / "sheet.png").exists()
    cli("predict", "m.pt", folder, "--sheet", "new/sheet.pdf")
    assert len(cli("predict", "m.pt", folder).splitlines()) == 4
