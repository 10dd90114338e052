"""Pictures as cameras, phones and microscopes save them."""

import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, features
from PIL.JpegImagePlugin import JpegImageFile
from torch import nn

import fewshot
from fewshot import PrototypicalClassifier, embed
from fewshot.datasets import Preprocess

pytestmark = pytest.mark.filterwarnings("ignore:.*can only place a threshold")
RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def seen(source, **options):
    """Return an image as an encoder sees it, as ``(64, 64, 3)`` values from 0 to 255."""
    return (Preprocess(size=64, **options)(source) * 255).round().permute(1, 2, 0).numpy()


def flat_encoder(size=8):
    """Return an encoder whose embedding is the pixels themselves."""
    encoder = nn.Flatten()
    encoder.preprocess = Preprocess(size=size)
    return encoder


def save_png16(path, samples, bits=None):
    """Write 16-bit grey or RGB by the PNG specification, which Pillow cannot."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    samples = np.atleast_3d(samples).round().astype(">u2")
    height, width, channels = samples.shape
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 16, channels - 1, 0, 0, 0))
    if bits:
        head += chunk(b"sBIT", bytes([bits] * channels))
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", data) + chunk(b"IEND", b""))
    return path


def test_fit_sees_the_whole_picture_and_leaves_the_users_encoder_alone():
    def wide(color):
        picture = Image.new("RGB", (400, 50), "grey")
        picture.paste(color, (0, 0, 60, 50))
        return picture

    encoder = flat_encoder()
    pictures = [wide("red"), wide("blue")]
    assert torch.equal(*embed(encoder, pictures))
    classifier = fewshot.fit(pictures, ["red", "blue"], encoder=encoder)
    assert classifier.predict(pictures[::-1]) == ["blue", "red"]
    assert encoder.preprocess == Preprocess(size=8)


@pytest.mark.parametrize(("bits", "suffix"), [(10, "png"), (12, "tif"), (12, "rgb.png")])
def test_a_model_has_one_scale_for_deep_images(bits, suffix, tmp_path):
    def save(name, brightness):
        path = tmp_path / f"{name}.{suffix}"
        samples = RAMP * brightness * (2**bits - 1)
        if suffix == "rgb.png":
            return save_png16(path, np.dstack([samples] * 3))
        Image.fromarray(samples.round().astype(np.uint16)).save(path)
        return path

    examples = [save("dim", 0.2), save("bright", 1)]
    fewshot.fit(examples, ["dim", "bright"], encoder=flat_encoder(64)).save(tmp_path / "m.pt")
    model = PrototypicalClassifier.load(tmp_path / "m.pt", nn.Flatten())
    query = save("query", 0.22)
    assert np.abs(model.encoder.preprocess(query)[1].numpy() - 0.22 * RAMP).max() < 0.005
    assert model.predict([query]) == ["dim"]
    with pytest.raises(ValueError, match=r"glare.*loses its contrast"):
        model.predict([save("glare", 8)])
    with pytest.raises(ValueError, match=r"query.*loses its contrast"):
        seen(query)


def test_a_declared_depth_is_honoured(tmp_path):
    half = (RAMP * 2047).round()
    Image.fromarray(half.astype(np.uint16)).save(tmp_path / "a.tif", tiffinfo={281: 4095})
    (tmp_path / "a.pgm").write_bytes(b"P5 64 64 4095 " + half.astype(">u2").tobytes())
    for path in (
        tmp_path / "a.tif",
        tmp_path / "a.pgm",
        save_png16(tmp_path / "low.png", half, bits=12),
        save_png16(tmp_path / "shifted.png", half * 16, bits=12),
        save_png16(tmp_path / "colour.png", np.dstack([half] * 3), bits=12),
    ):
        assert np.abs(seen(path, white=1023)[..., 0] - 127.5 * RAMP).max() <= 1, path


@pytest.mark.parametrize(
    "samples",
    [
        np.where(RAMP == 1, 1.01, RAMP).astype(np.float32),
        (RAMP * 255).astype(np.float32),
        (RAMP * 4095).astype(np.float32),
        (RAMP * 2 - 1).astype(np.float32),
        (RAMP * 255).round().astype(np.int32),
    ],
)
def test_floats_and_wide_integers_look_as_in_a_viewer(samples, tmp_path):
    Image.fromarray(samples).save(tmp_path / "a.tif")
    assert np.abs(seen(tmp_path / "a.tif")[..., 0] - 255 * RAMP).max() <= 1


def test_transparency_leaves_no_picture_blank(tmp_path):
    drawing = Image.new("RGBA", (64, 64), (255, 255, 255, 0))
    drawing.paste((255, 255, 255, 255), (0, 0, 32, 64))
    drawing.save(tmp_path / "drawing.png")
    with pytest.warns(UserWarning, match=r"drawing\.png is blank on white"):
        assert seen(tmp_path / "drawing.png")[0, [0, 63], 0].tolist() == [255, 0]
    Image.fromarray((RAMP * 65535).astype(np.uint16)).save(tmp_path / "a.png", transparency=0)
    expected = np.where(RAMP == 0, 255, 255 * RAMP)
    assert np.abs(seen(tmp_path / "a.png")[..., 0] - expected).max() <= 1


def test_heic_is_read_or_its_extra_is_named(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(Image.new("RGB", (80, 64), (200, 50, 20))).save(tmp_path / "a.HEIC")
    assert seen(tmp_path / "a.HEIC")[9, 9].tolist() == pytest.approx([200, 50, 20], abs=4)
    monkeypatch.setattr("fewshot._media._decoding._register_heif", lambda: False)
    (tmp_path / "b.heic").write_bytes(b"only a plug-in could tell")
    with pytest.raises(ValueError, match="'heic' extra"):
        seen(tmp_path / "b.heic")


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile under another name, with its red and green primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))
    for profile, expected in (
        (swapped, [40, 200, 90]),
        (srgb, [200, 40, 90]),
        (b"?", [200, 40, 90]),
    ):
        Image.new("RGB", (64, 64), (200, 40, 90)).save(tmp_path / "a.png", icc_profile=profile)
        assert seen(tmp_path / "a.png")[9, 9].tolist() == pytest.approx(expected, abs=2)


def test_a_truncated_avif_costs_no_other_answer(tmp_path):
    if "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow reads no AVIF")
    good, bad = tmp_path / "good.avif", tmp_path / "bad.avif"
    Image.effect_noise((64, 64), 50).save(good)
    bad.write_bytes(good.read_bytes()[:-200])
    model = PrototypicalClassifier(flat_encoder()).fit([good], ["noise"])
    first, second = model.answers([bad, good])
    assert "bad.avif" in str(first.error)
    assert second.label == "noise"


def test_threads_leave_the_warning_filters_as_they_were(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    seen(tmp_path / "a.png")
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(seen, [tmp_path / "a.png"] * 300)
        for _ in results:
            with warnings.catch_warnings():
                warnings.simplefilter("error", FutureWarning)
    assert warnings.filters == before


def test_a_large_jpeg_is_decoded_once_and_small_yet_looks_the_same(tmp_path, monkeypatch):
    picture = Image.effect_mandelbrot((2000, 1500), (-2, -1, 1, 1), 40)
    picture.save(tmp_path / "a.jpg")
    picture.rotate(180).save(tmp_path / "b.jpg")
    whole = seen(Image.open(tmp_path / "a.jpg").convert("RGB"))
    assert np.abs(seen(tmp_path / "a.jpg") - whole).mean() < 1
    decoded = []
    monkeypatch.setattr(JpegImageFile, "load_end", lambda image: decoded.append(image.size))
    fewshot.fit([tmp_path / "a.jpg", tmp_path / "b.jpg"], ["a", "b"], encoder=flat_encoder(64))
    assert decoded == [(250, 188)] * 2


def test_a_picture_saved_again_counts_once(photos):
    folder = photos("photos", {"a": (200, 0, 0), "b": (0, 0, 200)})
    Image.open(folder / "a/0.png").save(folder / "a/copy.bmp")
    with pytest.warns(UserWarning, match="count only once; there are 1"):
        assert fewshot.fit(folder, encoder=flat_encoder()).counts.tolist() == [4, 4]


def test_a_few_bright_spots_set_the_scale():
    samples = np.zeros((256, 256), np.uint16)
    samples[:4, :4] = 4000
    pictures = [Image.fromarray(samples), Image.fromarray(samples // 4)]
    assert fewshot.fit(pictures, [0, 1], encoder=flat_encoder()).encoder.preprocess.white == 4095


def test_dim_16_bit_data_in_32_bits_keeps_its_scale():
    assert seen(Image.fromarray(np.full((64, 64), 40 * 257, np.int32))).max() == 40


@pytest.mark.parametrize("n_cores", [1, 1000])
def test_files_keep_their_order_with_or_without_a_spare_core(n_cores, photos, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: n_cores)
    paths = sorted(photos("photos", {"a": (9, 9, 9)}, n=7).glob("*/*"))
    encoder = flat_encoder()
    expected = encoder(torch.stack([encoder.preprocess(path) for path in paths]))
    assert torch.equal(fewshot.embed(encoder, paths, batch_size=2), expected)
