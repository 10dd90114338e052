"""Sounds, from their files to an export, through a tiny random Whisper."""

import json
import os
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import need_onnx_export, python
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fewshot
from fewshot.encoders import SoundEncoder, load_encoder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*can only place a threshold")]
PITCHES = {"high": 3000, "low": 300}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """The folder of a model that takes one second at once."""
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 50}
    sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.1}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    torch.manual_seed(0)
    transformers.WhisperModel(transformers.WhisperConfig(**sizes)).save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def encoder(whisper):
    return load_encoder(whisper)


def tone(pitch, seconds, rate=16_000, seed=0):
    times = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.01, len(times))
    return (0.4 * np.sin(2 * np.pi * pitch * times) + noise).astype(np.float32)


def write_tones(folder, n, seed):
    for label, pitch in PITCHES.items():
        Path(folder, label).mkdir(parents=True)
        for number in range(n):
            samples = tone(pitch * (1 + (seed + number) / 50), 0.4 + 0.45 * number, seed=seed)
            soundfile.write(Path(folder, label, f"{number}.wav"), samples, 16_000)


def test_a_clip_of_whispers_own_length_gets_the_features_of_transformers(whisper, encoder):
    samples = tone(440, 1)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(whisper)
    inputs = extractor(samples, sampling_rate=16_000, return_tensors="pt")["input_features"]
    states = transformers.WhisperModel.from_pretrained(whisper).encoder(inputs).last_hidden_state
    expected = torch.cat([states.mean(1), states.std(1, correction=0)], 1)
    assert isinstance(encoder, SoundEncoder)
    assert_close(encoder(torch.from_numpy(samples)[None]), expected, atol=2e-3, rtol=0)


def test_a_clip_is_the_mean_of_its_pieces_whatever_its_batch(encoder):
    clips = [tone(440, 0.3), tone(900, 2.4), tone(200, 0.3), tone(700, 0.001)]
    together = fewshot.embed(encoder, clips)
    assert_close(together, fewshot.embed(encoder, clips, batch_size=1))
    assert_close(together[1], fewshot.embed(encoder, np.split(clips[1], 3)).mean(0))


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.FLAC", 96_000, 6), ("a.ogg", 22_050, 2), ("a.mp3", 44_100, 2)],
)
def test_any_format_rate_and_number_of_channels_gives_the_same_tone(
    name, rate, channels, encoder, tmp_path
):
    soundfile.write(tmp_path / name, tone(440, 1, rate)[:, None].repeat(channels, 1), rate)
    samples = encoder.preprocess(tmp_path / name).samples
    assert len(samples) == pytest.approx(16_000, rel=0.06)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert samples.std() == pytest.approx(0.4 / 2**0.5, rel=0.1)
    assert np.array_equal(encoder.preprocess((tmp_path / name).read_bytes()).samples, samples)


def test_opposite_channels_and_an_unknown_length_give_the_same_samples(encoder, tmp_path):
    samples = tone(440, 1)
    soundfile.write(tmp_path / "a.flac", np.stack([samples, -samples], 1), 16_000)
    content = bytearray((tmp_path / "a.flac").read_bytes())
    content[22:26] = bytes(4)  # A program that writes to a pipe leaves this count at 0.
    for sound in (tmp_path / "a.flac", bytes(content)):
        np.testing.assert_allclose(abs(encoder.preprocess(sound).samples), abs(samples), atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such name.")
def test_a_name_need_not_be_utf_8(encoder, tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 1), 16_000)
    file = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    assert len(encoder.preprocess(file).samples) == 16_000


class AudioDecoder:
    """A cell of an audio column, as the datasets library gives it from release 4."""

    def __init__(self, cell):
        self.cell = cell

    def __getitem__(self, key):
        return self.cell[key]


def check_rates_and_channels(model):
    samples = tone(300, 1, 8000)
    soundfile.write("slow.wav", samples, 8000, "FLOAT")
    cell = {"array": samples, "sampling_rate": 8000}
    forms = [cell, AudioDecoder(cell), {"bytes": Path("slow.wav").read_bytes(), "path": None}]
    expected = model.predict_proba(["slow.wav"] * 3)
    np.testing.assert_allclose(model.predict_proba(forms), expected, atol=1e-4)
    with pytest.raises(TypeError, match="'sampling_rate': 8000"):
        model.predict([(samples, 8000)])
    with pytest.raises((TypeError, ValueError), match="'sampling_rate': 8000"):
        model.predict([{"samples": samples, "rate": 8000}])
    stereo = np.stack([samples, samples], 1)
    for batch in ([stereo], stereo[None]):
        with pytest.raises(ValueError, match="average its channels"):
            model.predict(batch)


@pytest.mark.parametrize("head", ["kernel_ridge", "prototypes"])
def test_a_stated_rate_is_used_or_refused(head, encoder, cli):
    pitches = [300, 310, 3000, 3100]
    cells = [{"array": tone(pitch, 0.5, 48_000), "sampling_rate": 48_000} for pitch in pitches]
    table = datasets.Dataset.from_dict({"audio": cells, "label": ["low", "low", "high", "high"]})
    model = fewshot.fit(table, encoder=encoder, head=head)
    assert model.predict([tone(305, 0.5), tone(3050, 0.5)]) == ["low", "high"]
    assert model.predict(table["audio"]) == list(table["label"])
    check_rates_and_channels(model)
    with pytest.raises(TypeError, match="'sampling_rate': 8000"):
        model.predict(DataLoader([(tone(300, 1, 8000), 8000)]))
    assert len(fewshot.embed(encoder, [(tone(300, 1), 1272)])) == 1
    speakers = [(tone(pitch, 0.5), 8000 + pitch // 1000) for pitch in pitches]
    assert fewshot.fit(speakers, encoder=encoder, head=head).classes == [8000, 8003]


def test_each_bad_file_is_named_with_its_cause(encoder, cli):
    write_tones("tones", 2, seed=0)
    model = fewshot.fit("tones", encoder=encoder)
    Path("broken.mp3").write_text("This is not a sound.")
    soundfile.write("empty.wav", [], 8000)
    soundfile.write("silent.wav", np.zeros(900), 8000)
    soundfile.write("nan.wav", np.full(900, np.nan), 8000, "FLOAT")
    soundfile.write("long.wav", tone(1, 601, 10), 10)
    causes = {"broken.mp3": "cannot read", "empty.wav": "is empty", "silent.wav": "is silent"}
    causes |= {"nan.wav": "NaN", "long.wav": "may last 600"}
    *answers, good = model.answers([*causes, "tones/low/0.wav"])
    for answer, (name, cause) in zip(answers, causes.items(), strict=True):
        assert name in str(answer.error) and cause in str(answer.error)
    assert good.label == "low"
    Path("tones/low/phone.m4a").touch()
    with pytest.warns(UserWarning, match="1 AAC .* as WAV or FLAC"):
        model.predict("tones")


def test_everything_that_works_for_photos_works_for_sounds(whisper, cli):
    write_tones("tones", 4, seed=0)
    write_tones("new", 3, seed=5)
    assert "known sounds" in cli("fit", "tones", "--encoder", whisper, "--out", "m.pt")
    assert "100.0% on 6 inputs" in cli("evaluate", "m.pt", "--data", "new")
    rows = torch.nn.functional.normalize(fewshot.embed(load_encoder(whisper), "tones"))
    expected = fewshot.evaluate(
        rows, [0] * 4 + [1] * 4, n_way=2, n_support=1, n_query=3, n_episodes=2000
    )
    result = json.loads(cli("evaluate", whisper, "--data", "tones", "--json"))
    assert result["accuracy"] == pytest.approx(expected.accuracy)
    assert len(cli("suggest", "new", "-n", 2, "--encoder", whisper).splitlines()) == 3
    soundfile.write("noise.wav", np.random.default_rng(0).uniform(-1, 1, 8000), 16_000)
    assert "none of these" in cli("predict", "m.pt", "noise.wav", "--reject")

    files = sorted(Path("tones").glob("*/*"))
    Path("t.csv").write_text(
        "\n".join(["audio,tags", *(f"{f},{f.parent.name}|tone" for f in files)])
    )
    cli("fit", "t.csv", "--multi-label", "--encoder", whisper, "--out", "tags.pt")
    assert fewshot.load("tags.pt").predict(["new/low/0.wav"]) == [["low", "tone"]]
    assert fewshot.fit("tones", encoder=whisper, tune=True).score("new") == 1


def test_an_export_answers_for_any_length_without_torch(encoder, cli):
    need_onnx_export()
    write_tones("tones", 4, seed=0)
    write_tones("new", 4, seed=5)
    soundfile.write("new/low/short.wav", tone(300, 0.01), 16_000)
    model = fewshot.fit("tones", encoder=encoder)
    model.save("m.pt")
    cli("export", "m.pt", "m.onnx", "--int8")
    assert fewshot.load("m.onnx").predict("tones") == model.predict("tones")
    cli("export", "m.pt", "m.onnx")
    code = """
import sys, json
sys.modules["torch"] = None
from fewshot import runtime
print(json.dumps(runtime.load("m.onnx").predict_proba("new").tolist()))
"""
    np.testing.assert_allclose(
        json.loads(python("-c", code)), model.predict_proba("new"), atol=2e-3
    )
    waveforms = [tone(300, 0.5), tone(3000, 1.5)]
    assert fewshot.load("m.onnx").predict(waveforms) == ["low", "high"]
    check_rates_and_channels(fewshot.load("m.onnx"))


def test_another_model_for_sounds_is_refused_by_name(tmp_path):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="runs only Whisper"):
        load_encoder(tmp_path)
