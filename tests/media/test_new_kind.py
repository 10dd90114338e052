"""A new kind of input needs only one file. This file replaces sounds by a kind of its own."""

import json
import wave
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import need_onnx_export

import fewshot
from fewshot import Conv4Encoder, TrainConfig
from fewshot._media import KINDS, Kind, UnreadableFile
from fewshot.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*threshold")

N_FRAMES = 16
FRAME_LENGTH = 32
# The cycles per frame of the tones in each class.
PITCHES = {"high": 12, "low": 3}
LABELS = ["high", "high", "low", "low"]  # These are the classes of the files in "new".


@dataclass(frozen=True)
class Spectrogram:
    """Turns a WAV file into a ``(1, 16, 16)`` array."""

    gain: float = 1.0

    def __call__(self, path):
        try:
            with wave.open(str(path)) as file:
                samples = np.frombuffer(file.readframes(N_FRAMES * FRAME_LENGTH), "<i2")
        except wave.Error:
            raise UnreadableFile(path, f"{path} is not a WAV file") from None
        frames = samples.reshape(1, N_FRAMES, FRAME_LENGTH) / 2**15
        return (self.gain * np.abs(np.fft.rfft(frames))[..., 1:]).astype(np.float32)


SOUNDS = Kind("sound", Spectrogram, frozenset({".wav"}), default_encoder="sound-encoder")


def write_tones(folder, n_per_class, rng):
    """Write a folder with one subfolder of noisy tones for each pitch."""
    phases = 2 * np.pi * np.arange(N_FRAMES * FRAME_LENGTH) / FRAME_LENGTH
    for label, pitch in PITCHES.items():
        Path(folder, label).mkdir(parents=True)
        for number in range(n_per_class):
            samples = rng.normal(10_000 * np.sin(pitch * phases), 2_000)
            with wave.open(f"{folder}/{label}/{number}.wav", "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(samples.astype("<i2").tobytes())


@pytest.fixture(autouse=True)
def _sounds(tmp_path, monkeypatch):
    """Register the kind, and write its default encoder and two folders of sounds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(KINDS, SOUNDS.name, SOUNDS)
    encoder = Conv4Encoder(1, 8, 8)
    encoder.preprocess = Spectrogram(gain=2.0)
    examples = [(torch.rand(1, 16, 16), number % 2) for number in range(4)]
    config = TrainConfig(n_way=2, n_support=1, n_query=1, n_episodes=1)
    fewshot.train(encoder, examples, config, out=SOUNDS.default_encoder)
    rng = np.random.default_rng(0)
    write_tones("examples", 4, rng)
    write_tones("new", 2, rng)


def write_table(path):
    rows = [f"{file},{file.parent.name}" for file in sorted(Path("examples").glob("*/*.wav"))]
    Path(path).write_text("\n".join(["path,label", *rows]))
    return path


def test_fit_finds_the_kind_in_a_folder_a_table_and_a_list():
    from_folder = fewshot.fit("examples")
    assert from_folder.encoder.preprocess == Spectrogram(gain=2.0)
    assert from_folder.predict("new") == LABELS

    files = sorted(Path("examples").glob("*/*.wav"))
    from_list = fewshot.fit([str(file) for file in files], [file.parent.name for file in files])
    from_table = fewshot.fit(write_table("examples.csv"))
    for model in (from_list, from_table):
        torch.testing.assert_close(model.distances("new"), from_folder.distances("new"))


def test_the_kind_adapts_its_preprocess_which_is_saved_and_loaded(monkeypatch):
    def count_examples(preprocess, sounds):
        return replace(preprocess, gain=float(len(list(sounds))))

    monkeypatch.setitem(KINDS, SOUNDS.name, replace(SOUNDS, adapt_preprocess=count_examples))
    model = fewshot.fit("examples")
    model.save("m.pt")
    loaded = fewshot.load("m.pt")
    assert loaded.encoder.preprocess == Spectrogram(gain=8.0)
    torch.testing.assert_close(loaded.distances("new"), model.distances("new"))


def test_the_commands_fit_predict_evaluate_and_change_a_model(cli):
    assert "known sounds" in cli("fit", write_table("examples.csv"), "--out", "m.pt")
    records = json.loads(cli("predict", "m.pt", "new", "--json"))
    assert [record["label"] for record in records] == LABELS
    assert "Accuracy 100.0% on 4 inputs" in cli("evaluate", "m.pt", "--data", "new")
    cli("fit", "new", "--add", "--out", "m.pt")
    cli("fit", "examples/low/0.wav", "--remove", "--out", "m.pt")
    assert fewshot.load("m.pt").counts.tolist() == [6, 5]


@pytest.mark.slow
@pytest.mark.parametrize("sample", [None, lambda _: sorted(Path("new").glob("*/*"))])
def test_an_export_reads_the_kind_in_the_runtime(sample, cli, capsys, monkeypatch):
    need_onnx_export()
    monkeypatch.setitem(KINDS, SOUNDS.name, replace(SOUNDS, export_sample=sample))
    cli("fit", "examples", "--out", "m.pt")
    cli("export", "m.pt", "m.onnx")
    served = fewshot.load("m.onnx")
    assert served.preprocess == Spectrogram(gain=2.0)
    expected = fewshot.load("m.pt").predict_proba("new")
    np.testing.assert_allclose(served.predict_proba("new"), expected, atol=1e-4)

    Path("new/broken.wav").write_text("This is not a sound.")
    assert main(["predict", "m.onnx", "new", "--json"]) == 1
    out, err = capsys.readouterr()
    assert [record["label"] for record in json.loads(out)] == LABELS
    assert "broken.wav is not a WAV file" in err
