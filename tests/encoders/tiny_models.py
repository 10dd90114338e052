"""Tiny random image models, and checks that several files of encoder tests share."""

import json
import socket

import numpy as np
import onnxruntime
import torch
import transformers
from helpers import ROOT, need_onnx_export
from PIL import Image
from torch.testing import assert_close

from fewshot import PrototypicalClassifier
from fewshot.datasets import Preprocess
from fewshot.export import to_onnx

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VISION = TINY | {"image_size": 32, "patch_size": 16}
PICTURE = Image.effect_mandelbrot((90, 60), (-2, -1, 1, 1), 30).convert("RGB")


def save_image_model(kind, folder):
    cropping = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    if kind == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**VISION))
        processor = transformers.BitImageProcessor(**cropping)
    elif kind == "vit":  # a classification checkpoint, with no pooler
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    elif kind == "clip":
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TINY, vision_config=VISION)
        )
        processor = transformers.CLIPImageProcessor(**cropping)
    else:
        model = transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
        )
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def save_model_with_towers(kind, folder):
    """Save a random SigLIP or CLIP, whose tokenizer knows a few words."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<unk>", "cat", "fox", "owl", "ant", "red"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_input_names=["input_ids"]
    )
    text = TINY | {"vocab_size": len(words), "max_position_embeddings": 4, "eos_token_id": 2}
    text |= {"bos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    if kind == "siglip":
        config = transformers.SiglipConfig(text_config=text, vision_config=VISION)
    else:
        config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=6)
    model = transformers.AutoModel.from_config(config).eval()
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return model, tokenizer, processor


def fit_classifier(encoder, head="prototypes"):
    size = encoder.preprocess.size
    images = torch.nn.functional.interpolate(torch.randn(33, 3, 3, 3), size)
    classifier = PrototypicalClassifier(encoder, normalize=True, head=head)
    return classifier.fit(images[:6], ["$5 & $10", "été", "b"] * 2).calibrate(), images


def check_saved_and_exported(classifier, images, tmp_path, monkeypatch):
    """The file predicts the same with no network, and so does its ONNX export."""
    classifier.save(tmp_path / "model.pt")
    monkeypatch.delattr(socket, "getaddrinfo")
    loaded = PrototypicalClassifier.load(tmp_path / "model.pt")
    assert_close(loaded.predict_proba([PICTURE]), classifier.predict_proba([PICTURE]))
    need_onnx_export()
    to_onnx(loaded, tmp_path / "model.onnx")
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == classifier.classes
    assert Preprocess(**metadata["preprocess"]) == classifier.encoder.preprocess
    assert metadata["threshold"] == classifier.calibration.threshold
    distances = classifier.distances(images)
    expected = (-classifier.calibration.scale * distances).softmax(1), distances
    for n in (1, 33):
        for ours, theirs in zip(
            expected, session.run(None, {"inputs": images[:n].numpy()}), strict=True
        ):
            np.testing.assert_allclose(theirs, ours[:n], rtol=1e-3, atol=2e-3)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
