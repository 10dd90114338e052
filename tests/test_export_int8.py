"""Exporting with the encoder's weights in 8 bits."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, clusters, need_onnx_export, tiny_text_model
from PIL import Image
from torch import nn

import fewshot
from fewshot import Conv4Encoder, runtime
from fewshot._graphs import _quantization
from fewshot.datasets import Preprocess
from fewshot.export import Int8Report, to_onnx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*can only place a threshold")]


@pytest.fixture(autouse=True)
def _can_export():
    need_onnx_export()


def read_graph(path):
    """Return the operators of a file, and how many values of each type its constants hold."""
    import onnx

    graph = onnx.load(path).graph
    counts = {"int8": 0, "float32": 0}
    for array in map(onnx.numpy_helper.to_array, graph.initializer):
        counts[array.dtype.name] = counts.get(array.dtype.name, 0) + array.size
    return [node.op_type for node in graph.node], counts


def count_weights(encoder):
    layers = [each for each in encoder.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    return sum(layer.weight.numel() for layer in layers)


def test_a_transformer_multiplies_integers_and_its_head_stays_exact(cli, tmp_path):
    texts = ["card a", "card bc", "my card", "card d e", "loan f", "a loan", "loan gh", "loan i j"]
    model = fewshot.fit(texts, ["x"] * 4 + ["y"] * 4, encoder=tiny_text_model(tmp_path))
    model.save("m.pt")
    out = cli("export", "m.pt", "m.onnx", "--int8")
    assert out.startswith("In 8 bits, 0 of 8 examples change their answer. Treated as new inputs")

    operators, _ = read_graph("m.onnx")
    assert operators.count("MatMulInteger") == 2 * 6  # Each of the two blocks has six matrices.
    assert "IsNaN" not in operators
    assert str(ROOT).encode() not in Path("m.onnx").read_bytes()
    queries = ["the card", "loan " * 9, "z"]
    served = runtime.load("m.onnx").predict_proba(queries)
    np.testing.assert_allclose(served, model.predict_proba(queries), atol=0.03)
    in_company = runtime.load("m.onnx").predict_proba([queries[0], "loan x", "y z"])
    np.testing.assert_array_equal(in_company[0], served[0])


def test_convolutions_are_stored_in_8_bits_and_moved_examples_are_named(cli, photos):
    encoder = Conv4Encoder(3, 32, 32).eval()
    encoder.preprocess = Preprocess(size=16)
    examples = photos("examples", {"fox": (200, 0, 0), "rose": (0, 0, 200)})
    model = fewshot.fit(examples, encoder=encoder)
    shutil.move(examples / "rose", "moved")
    (examples / "fox/0.png").write_bytes(b"broken")
    with pytest.warns(UserWarning, match=r"5 of 8 examples have moved .*0\.png"):
        report = to_onnx(model, "m.onnx", int8=True)
    assert (report.n_checked, report.n_changed) == (3, 0)

    operators, counts = read_graph("m.onnx")
    assert operators.count("Conv") == 4
    assert counts["int8"] == count_weights(encoder)
    assert counts["float32"] < counts["int8"] / 10
    served = runtime.load("m.onnx").predict_proba("moved")
    np.testing.assert_allclose(served, model.predict_proba("moved"), atol=0.02)


def test_changes_are_counted_and_rejection_keeps_its_rate(tmp_path, monkeypatch):
    """The weights get only five levels here, so that their rounding has a large effect."""
    monkeypatch.setattr(_quantization, "_LARGEST_STORED", 2)
    rows, labels = clusters(4, 150, 48, spread=3.0)
    paths = [str(tmp_path / f"{number}.png") for number in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        Image.fromarray((128 + 10 * row).clamp(0, 255).byte().view(4, 4, 3).numpy()).save(path)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(48, 48))
    encoder.preprocess = Preprocess(size=4, mean=(0.5,))
    model = fewshot.fit(paths[:120], labels[:120], encoder=encoder, keep=0.8)
    before = copy.deepcopy(model.state_dict())

    def accepted_by(served):
        return np.mean([label is not None for label in served.predict(paths[120:], reject=True)])

    report = to_onnx(model, tmp_path / "m.onnx", int8=True)
    served = runtime.load(tmp_path / "m.onnx")
    changed = np.array(served.predict(paths[:120])) != model.predict(paths[:120]).numpy()
    assert (report.n_checked, report.n_changed) == (120, changed.sum())
    assert report.n_changed_left_out > report.n_changed
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in before.items())

    for path in paths[:120]:
        Path(path).unlink()
    with pytest.warns(UserWarning) as notes:
        assert to_onnx(model, tmp_path / "lost.onnx", int8=True) == Int8Report(0, 0)
    assert "threshold is not corrected" in str(notes[-1].message)
    uncorrected = runtime.load(tmp_path / "lost.onnx")
    # Chance alone moves the rate on 480 inputs by about two points.
    assert accepted_by(served) == pytest.approx(model.calibration.keep, abs=0.05)
    assert accepted_by(uncorrected) != pytest.approx(model.calibration.keep, abs=0.05)


def test_a_multi_label_model_of_tensors_is_measured_on_the_example_batch(tmp_path):
    rows, labels = clusters(3, 6, 8, spread=0.1)
    label_sets = [[label, 3] if label else [] for label in labels.tolist()]
    model = fewshot.fit(rows, label_sets, encoder=nn.Linear(8, 6), multi_label=True)
    with pytest.warns(UserWarning, match="threshold is not corrected"):
        assert to_onnx(model, tmp_path / "m.onnx", example=rows, int8=True) == Int8Report(18, 0)


def test_a_model_of_embeddings_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no encoder with weights"):
        to_onnx(fewshot.fit(*clusters(3, 6, 8)), tmp_path / "m.onnx", int8=True)
    assert list(tmp_path.iterdir()) == []
