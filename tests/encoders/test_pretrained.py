"""Pretrained image encoders, on tiny random models and on two from the Hub."""

import inspect
import os
import pickle
import shutil

import pytest
import torch
import transformers
from helpers import ROOT, same_weights
from tiny_models import PICTURE, VISION, check_saved_and_exported, fit_classifier, save_image_model
from torch.testing import assert_close

from fewshot import PrototypicalClassifier
from fewshot.encoders import PretrainedEncoder, load_encoder, pack, unpack

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*can only place a threshold")]


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip", "resnet"])
def test_a_local_model_gives_its_own_features_and_lives_on_in_the_file(kind, tmp_path):
    model, processor = save_image_model(kind, tmp_path / kind)
    encoder = load_encoder(tmp_path / kind)
    pixels = processor(PICTURE, return_tensors="pt")["pixel_values"]
    assert_close(encoder.preprocess(PICTURE), pixels[0], rtol=0, atol=0.06)
    if kind == "vit":
        expected = model.vit(pixels).last_hidden_state[:, 0]
    else:
        expected = getattr(model, "vision_model", model)(pixels).pooler_output.flatten(1)
    assert_close(encoder(pixels), expected)
    classifier, images = fit_classifier(encoder)
    classifier.save(tmp_path / "model.pt")
    shutil.rmtree(tmp_path / kind)
    assert_close(
        PrototypicalClassifier.load(tmp_path / "model.pt").distances(images),
        classifier.distances(images),
    )


def test_the_hub_is_not_asked_to_convert_weights(tmp_path, monkeypatch):
    save_image_model("dinov2", tmp_path)
    load = transformers.Dinov2Model.from_pretrained
    switches = []

    def note_switch(*arguments, **options):
        switches.append(os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*arguments, **options)

    monkeypatch.setattr(transformers.Dinov2Model, "from_pretrained", note_switch)
    load_encoder(tmp_path)
    assert switches == ["true"]
    assert "DISABLE_SAFETENSORS_CONVERSION" in inspect.getsource(transformers.modeling_utils)


def test_preprocessing_that_cannot_be_restated_is_refused(tmp_path):
    _, processor = save_image_model("vit", tmp_path)
    processor.do_rescale = False
    processor.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="prepares images"):
        PretrainedEncoder(tmp_path)


def test_fine_tuning_on_a_folder(cli, photos, tmp_path):
    save_image_model("dinov2", tmp_path / "tiny")
    folder = photos("photos", {f"c{i}": (40 * i, 0, 99) for i in range(6)})
    assert "2-way 1-shot" in cli(
        "train", "--data", folder, "--encoder", "tiny", "--n-episodes", 3, "--out", "run"
    )
    before, after = load_encoder("tiny"), load_encoder("run")
    assert after.preprocess == before.preprocess
    assert not same_weights(before.state_dict(), after.state_dict())
    assert_close(before.state_dict(), after.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_hub_models(name, hub, tmp_path, monkeypatch):
    import timm

    encoder = PretrainedEncoder(name)
    if name.startswith("timm"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PICTURE)
        expected = model(pixels[None])
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(PICTURE, return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    assert torch.cosine_similarity(encoder(encoder.preprocess(PICTURE)[None]), expected) > 0.99
    assert len(encoder.layers(encoder.preprocess(PICTURE)[None])) == (4 if "timm" in name else 8)
    check_saved_and_exported(*fit_classifier(encoder, "kernel_ridge"), tmp_path, monkeypatch)


@pytest.mark.parametrize("kind", ["dinov2", "vit", "clip", "resnet"])
def test_kernel_ridge_takes_layers_that_end_in_the_usual_embedding(kind, tmp_path, monkeypatch):
    save_image_model(kind, tmp_path / kind)
    encoder = load_encoder(tmp_path / kind)
    classifier, images = fit_classifier(encoder, "kernel_ridge")
    layers = encoder.layers(images)
    assert_close(layers[-1], encoder(images))
    assert classifier.prototypes.shape[1] == sum(layer.shape[1] for layer in layers)
    for each in (pickle.loads(pickle.dumps(classifier)), classifier):
        assert_close(each.encoder.layers(images), layers)
    if kind == "dinov2":
        check_saved_and_exported(classifier, images, tmp_path, monkeypatch)


def test_a_transformers_layers_are_its_tokens_at_four_depths(tmp_path):
    save_image_model("dinov2", tmp_path)
    model = transformers.Dinov2Model(
        transformers.Dinov2Config(**VISION | {"num_hidden_layers": 8})
    ).eval()
    model.save_pretrained(tmp_path)
    images = torch.rand(2, 3, 32, 32)
    expected = []
    tokens = model.embeddings(images)
    for depth, block in enumerate(model.encoder.layer, 1):
        tokens = block(tokens)
        if depth % 2 == 0:
            normed = model.layernorm(tokens)
            expected += [normed[:, 0], normed[:, 1:].mean(1)]
    expected.append(expected.pop(-2))  # the last class token is the embedding, so it comes last
    assert_close(PretrainedEncoder(tmp_path).layers(images), expected)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    save_image_model("vit", tmp_path)
    transformers.ViTMAEModel(
        transformers.ViTMAEConfig(**VISION, initializer_range=0.5)
    ).save_pretrained(tmp_path)
    first, *others = PretrainedEncoder(tmp_path)(torch.rand(1, 3, 32, 32).repeat(9, 1, 1, 1))
    assert_close(others, [first] * 8)


def test_a_model_with_no_class_token_gives_the_mean_of_its_tokens(tmp_path):
    model = transformers.IJepaModel(transformers.IJepaConfig(**VISION)).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    classifier, images = fit_classifier(PretrainedEncoder(tmp_path))
    classifier.save(tmp_path / "model.pt")
    tokens = model(images).last_hidden_state
    assert_close(PrototypicalClassifier.load(tmp_path / "model.pt").encoder(images), tokens.mean(1))
    stored = torch.load(tmp_path / "model.pt")  # as release 0.1.0 wrote it, with the first token
    del stored["encoder"]["arguments"]["fewshot_pools_by_mean"]
    torch.save(stored, tmp_path / "old.pt")
    assert_close(PrototypicalClassifier.load(tmp_path / "old.pt").encoder(images), tokens[:, 0])


def test_the_guides_zero_shot_gives_clips_own_answers(tmp_path):
    clip, _ = save_image_model("clip", tmp_path)
    guide = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/guides/*.md"))
    code = guide.partition("## Zero-shot")[2].partition("```python\n")[2].partition("```")[0]
    inputs = {"input_ids": torch.tensor([[1, 5, 49407], [1, 9, 49407]])}
    inputs["pixel_values"] = torch.randn(20, 3, 32, 32)
    names = {"clip": clip, "inputs": inputs}
    exec(code.partition("# From here on")[2].partition("\n")[2], names)
    expected = clip(**inputs).logits_per_image.argmax(1).tolist()
    assert names["answers"] == [["a cat", "a fox"][column] for column in expected]


@pytest.fixture
def dinov3(tmp_path):
    """A folder with a DINOv3 of two blocks and two register tokens, and the model itself."""
    save_image_model("vit", tmp_path)
    config = transformers.DINOv3ViTConfig(**VISION | {"num_hidden_layers": 2})
    config.num_register_tokens = 2
    model = transformers.DINOv3ViTModel(config).eval()
    torch.nn.init.normal_(model.norm.weight)
    model.save_pretrained(tmp_path)
    return tmp_path, model


def test_dinov3s_layers_go_through_its_last_norm(dinov3):
    folder, model = dinov3
    images = torch.rand(2, 3, 32, 32)
    output = model(images, output_hidden_states=True)
    first = model.norm(output.hidden_states[1])
    last = output.last_hidden_state
    expected = [first[:, 0], first[:, 3:].mean(1), last[:, 3:].mean(1), last[:, 0]]

    encoder = PretrainedEncoder(folder)
    stored = pack(encoder)
    stored["kind"] = "pretrained-with-last-norm"  # as release 0.3.0 named it
    assert_close(encoder.layers(images), expected)
    assert_close(unpack(stored, "model.pt", None).layers(images), expected)


def test_a_dinov3_that_was_stored_without_its_last_norm_keeps_its_layers(dinov3):
    folder, model = dinov3
    images = torch.rand(2, 3, 32, 32)
    expected = model(images, output_hidden_states=True).hidden_states[1][:, 0]
    stored = pack(PretrainedEncoder(folder)) | {"kind": "pretrained"}
    del stored["arguments"]["fewshot_last_norm"]
    for into in (None, PretrainedEncoder(folder)):
        encoder = unpack(stored, "model.pt", into)
        assert_close(encoder.layers(images)[0], expected)
        assert pack(encoder)["kind"] == "pretrained"


@pytest.mark.parametrize(
    ("architecture", "options", "safetensors"),
    [
        ("test_resnet", {"num_classes": 7}, False),
        ("test_resnet", {"global_pool": "max", "in_chans": 1}, True),
        ("test_vit", {"img_size": 32, "num_classes": 0}, True),
    ],
)
def test_a_folder_that_timm_saved_gives_timms_features(
    architecture, options, safetensors, tmp_path
):
    import timm

    model = timm.create_model(architecture, **options).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=safetensors)
    encoder = load_encoder(tmp_path)
    images = encoder.preprocess(PICTURE)[None]
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    assert_close(encoder(images), expected)
    assert_close(unpack(pack(encoder), "model.pt", None)(images), expected)


@pytest.mark.slow
def test_siglip_takes_another_image_size(tmp_path):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)).eval()
    model.save_pretrained(tmp_path)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    images = torch.rand(2, 3, 64, 64)
    expected = model(images, interpolate_pos_encoding=True).pooler_output
    assert_close(PretrainedEncoder(tmp_path)(images), expected)
