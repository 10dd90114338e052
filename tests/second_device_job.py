"""Runs fewshot on the CPU and on the device of second_device.py, and compares the results.

    python tests/second_device_job.py REPORT.json [--no-float64] [--only WORD]

A case is a function of a device and an empty folder, which returns a dict of results. Every tensor
among the results must be on that device. A result that belongs on the CPU is returned as a list or
an array. The report maps the name of each case to its traceback, or to null if the case passed.
"""

import argparse
import json
import string
import tempfile
import traceback
import warnings
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import second_device
import torch
from helpers import clusters
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import keystr, tree_leaves_with_path
from torch.utils.data import DataLoader, TensorDataset

import fewshot
from fewshot import Conv4Encoder, PrototypicalClassifier, TrainConfig, fitting, heads, runtime
from fewshot._media import TuningPlan
from fewshot.datasets import Glyphs, Preprocess
from fewshot.encoders import ResNet12Encoder, Standardized
from fewshot.export import to_onnx
from fewshot.training import Augment

CPU = torch.device("cpu")
TOLERANCE = 2e-3  # The CPU has fast paths of its own, which round differently.
ROWS, LABELS = clusters(3, 6, 8)
QUERIES = clusters(3, 2, 8, spread=1.5)[0]
TEXTS = ["card a", "card bc", "my card", "card d e", "loan f", "a loan", "loan gh", "loan i j"]
TEXT_LABELS = ["card"] * 4 + ["loan"] * 4


# Encoders and inputs


def make_conv4(in_channels=3):
    encoder = Conv4Encoder(in_channels, 8, 8)
    for name, parameter in encoder.named_parameters():
        if name.endswith("bias"):
            # A shift of all items cancels out, so a bias may have a gradient of pure rounding
            # noise. Adam would turn that noise into full steps, which differ between devices.
            parameter.requires_grad_(False)
    return encoder


def make_image_encoder():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.Tanh(), nn.Flatten())
    encoder.preprocess = Preprocess(size=8)
    return encoder


def save_images(folder, colors):
    """Write a folder per class of four noisy pictures, and return the paths of all pictures."""
    for label, color in colors.items():
        (folder / label).mkdir(parents=True)
        rng = np.random.default_rng(color)
        for number in range(4):
            pixels = rng.normal(color, 40, (10, 12, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / label / f"{number}.png")
    return sorted(folder.glob("*/*.png"))


def save_text_model(folder):
    """Write a tiny BERT. It has no dropout, which each device draws in its own way."""
    import transformers

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "loan", *letters]
    config = transformers.BertConfig(
        vocab_size=len(words),
        num_hidden_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        intermediate_size=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model = transformers.BertModel(config)
    nn.init.normal_(model.embeddings.word_embeddings.weight)
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def use_classifier(classifier, queries):
    """Return what a calibrated classifier knows, and what it says about the queries."""
    answers = list(classifier.answers(queries))
    return {
        "buffers": [classifier.prototypes, classifier.counts],
        "distances": classifier.distances(queries),
        "probabilities": classifier.predict_proba(queries),
        "labels": classifier.predict(queries),
        "answers": [(answer.label, answer.probability) for answer in answers],
        "calibration": asdict(classifier.calibration),
        "leave_one_out": classifier.leave_one_out(),
        "suspects": [suspect.looks_like for suspect in classifier.suspects()],
    }


# The blocks, the heads and evaluation


def run_four_blocks(device, folder, make_encoder):
    encoder = make_encoder().to(device)
    images = torch.rand(len(LABELS), 3, 16, 16)
    sampler = fewshot.EpisodicSampler(
        LABELS.to(device), n_way=3, n_support=2, n_query=2, n_episodes=1
    )
    [(batch, targets)] = DataLoader(TensorDataset(images, LABELS), batch_sampler=sampler)
    embeddings = encoder(batch.to(device))
    loss, accuracy = fewshot.prototypical_loss(embeddings, targets, 2)
    loss.backward()
    classifier = PrototypicalClassifier(encoder).fit(images, LABELS.to(device))
    return {
        "loss": loss,
        "accuracy": accuracy,
        "loss with targets on the device": fewshot.prototypical_loss(
            embeddings, targets.to(device), 2, normalize=True
        ).loss,
        "gradient": next(encoder.parameters()).grad,
        "distances": classifier.distances(images),
        "logits": classifier(batch.to(device)),
    }


def run_head(device, folder, name):
    head = heads.HEADS[name]
    item_shape = (2, 4) if heads.takes_feature_maps(head, default=False) else (8,)
    rows = ROWS.view(-1, *item_shape)
    support = rows.to(device, copy=True).requires_grad_()
    weights = torch.eye(3)[LABELS].to(device)
    results = {"logits": head(support, weights, QUERIES.view(-1, *item_shape).to(device))}
    if results["logits"].requires_grad:
        [results["gradient"]] = torch.autograd.grad(results["logits"][:, 0].sum(), support)
    evaluation = fewshot.evaluate(
        rows.to(device), LABELS, n_way=3, n_support=2, n_query=2, n_episodes=4, head=head
    )
    results["per_episode"] = evaluation.per_episode.numpy()
    return results


def embed_and_evaluate(device, folder):
    encoder = nn.Linear(8, 6)
    embeddings = fewshot.embed(encoder, ROWS, batch_size=5, device=device)
    assert encoder.weight.is_cpu, "embed must move the encoder back"
    evaluation = fewshot.evaluate(
        embeddings, LABELS.to(device), n_way=2, n_support=1, n_query=2, n_episodes=9, dirichlet=2
    )
    standardized = Standardized(encoder.to(device)).fit(ROWS)
    return {
        "embeddings": embeddings,
        "per_episode": evaluation.per_episode.numpy(),
        "standardized": fewshot.embed(standardized, DataLoader(ROWS, batch_size=5)),
    }


# Classifiers


def fit_tensors(device, folder, head, tune):
    encoder = nn.Linear(8, 6, bias=False)
    classifier = fewshot.fit(ROWS, LABELS, encoder=encoder, head=head, tune=tune, device=device)
    is_unchanged = torch.equal(classifier.encoder.weight, encoder.weight)
    assert is_unchanged != tune, "tuning, and only tuning, must change the weights"
    return use_classifier(classifier, QUERIES) | {"weight": classifier.encoder.weight}


def fit_images(device, folder, head, tune):
    paths = save_images(folder, {"red": (200, 60, 60), "blue": (60, 60, 200)})
    encoder = make_image_encoder()
    classifier = fewshot.fit(folder, encoder=encoder, head=head, tune=tune, device=device)
    save_images(folder / "new", {"red": (190, 60, 60), "blue": (60, 60, 190)})
    accuracy = classifier.report(folder / "new").accuracy
    return use_classifier(classifier, paths) | {"accuracy": accuracy}


def fit_texts(device, folder, head, tune):
    import transformers
    from transformers.integrations import hub_kernels

    model = save_text_model(folder / "model")
    # A kernel is code from the Hub. transformers swaps kernels in through one of these functions,
    # depending on its version.
    kernel_request = mock.Mock()
    with (
        mock.patch.object(hub_kernels, "get_kernel_hub", kernel_request, create=True),
        mock.patch.object(hub_kernels, "_kernels_kernelize", kernel_request, create=True),
        mock.patch.object(transformers.PreTrainedModel, "kernelize", kernel_request, create=True),
    ):
        options = {"encoder": model, "head": head, "tune": tune, "device": device}
        classifier = fewshot.fit(TEXTS, TEXT_LABELS, **options)
    assert not kernel_request.called, "transformers was asked for kernels"
    classifier.save(folder / "model.pt")
    loaded = fewshot.load(folder / "model.pt").to(device)
    queries = ["card x", "the loan"]
    return use_classifier(classifier, queries) | {"loaded": loaded.distances(queries)}


def fit_float64_arrays(device, folder, head):
    rows = ROWS.double().numpy()
    classifier = fewshot.fit(rows[:12], LABELS[:12].numpy(), head=head, device=device)
    fitting.add(classifier, rows[12:], LABELS[12:].numpy())
    return use_classifier(classifier, QUERIES.double().numpy())


def fit_without_parameters(device, folder, head):
    """The device comes from the inputs, from an argument, or from moving the classifier."""
    by_inputs = PrototypicalClassifier(nn.Flatten(), head=head).fit(ROWS.to(device), LABELS)
    by_argument = fewshot.fit(ROWS, LABELS, encoder=nn.Flatten(), head=head, device=device)
    by_moving = PrototypicalClassifier(nn.Flatten(), head=head).fit(ROWS, LABELS).to(device)
    return {
        "by inputs": by_inputs.distances(QUERIES.to(device)),
        "by inputs, with queries on the CPU": by_inputs.distances(QUERIES),
        "by inputs of fit": fewshot.fit(ROWS.to(device), LABELS, head=head).distances(QUERIES),
        "by argument": use_classifier(by_argument, QUERIES),
        "by moving": by_moving.distances(QUERIES),
        "embeddings": fewshot.embed(nn.Flatten(), ROWS, device=device),
    }


def move_only_the_encoder(device, folder, head):
    encoder = nn.Linear(8, 6)
    classifier = PrototypicalClassifier(encoder, head=head).fit(ROWS[:12], LABELS[:12])
    encoder.to(device)
    results = {"labels": classifier.predict(QUERIES), "logits": classifier(QUERIES.to(device))}
    encoder.cpu()
    results["back on the CPU"] = classifier.distances(QUERIES).numpy()
    encoder.to(device)
    classifier.partial_fit(ROWS[12:], LABELS[12:])
    classifier.calibrate(QUERIES, LABELS[:6], outsiders=QUERIES + 9)
    return results | use_classifier(classifier, QUERIES)


def add_and_remove(device, folder, head):
    paths = save_images(folder / "first", {"red": (200, 60, 60), "blue": (60, 60, 200)})
    save_images(folder / "more", {"red": (190, 70, 60), "green": (60, 200, 60)})
    encoder = make_image_encoder()
    classifier = fewshot.fit(folder / "first", encoder=encoder, head=head, device=device)
    fitting.add(classifier, folder / "more")
    fitting.add(classifier, paths[:1], ["green"], relabel=True)
    fitting.remove(classifier, paths[-1])
    results = {"after removing": use_classifier(classifier, paths)}
    classifier.forget("red").forget("blue").calibrate()
    return results | {"with one class": use_classifier(classifier, paths)}


def save_and_load(device, folder, head):
    classifier = fewshot.fit(ROWS, LABELS, encoder=nn.Linear(8, 6), head=head, device=device)
    classifier.save(folder / "model.pt")
    on_cpu = PrototypicalClassifier.load(folder / "model.pt", nn.Linear(8, 6))
    on_device = PrototypicalClassifier.load(folder / "model.pt", nn.Linear(8, 6).to(device))
    from_state = PrototypicalClassifier(nn.Linear(8, 6)).to(device)
    from_state.load_state_dict(on_cpu.state_dict())
    return {
        "on the CPU": on_cpu.distances(QUERIES).numpy(),
        "on the device": use_classifier(on_device, QUERIES),
        "from a state_dict": from_state.distances(QUERIES),
    }


def export(device, folder):
    classifier = fewshot.fit(ROWS, LABELS, encoder=nn.Linear(8, 6), device=device)
    if device == CPU:  # The model itself is the reference, which saves a slow export.
        probabilities = classifier.predict_proba(QUERIES).numpy()
    else:
        with torch.device(device):  # An export is made on the CPU, whatever the default device is.
            to_onnx(classifier, folder / "model.onnx")
        probabilities = runtime.load(folder / "model.onnx").predict_proba(QUERIES.numpy())
    return {"exported": probabilities, "the model afterwards": classifier.distances(QUERIES)}


def fit_several_labels(device, folder):
    label_sets = [[label] if label else [1, 2] for label in LABELS.tolist()]
    of_rows = fewshot.fit(ROWS[:12], label_sets[:12], multi_label=True, device=device)
    fitting.add(of_rows, ROWS[12:], label_sets[12:])
    words = [text.split()[:2] for text in TEXTS]
    model = save_text_model(folder / "model")
    of_texts = fewshot.fit(TEXTS, words, multi_label=True, encoder=model, device=device)
    of_texts.save(folder / "model.pt")
    loaded = fewshot.load(folder / "model.pt").to(device)
    with torch.device(device):
        on_default_device = fewshot.fit(ROWS, label_sets, multi_label=True, device=device)
    return {
        "rows": of_rows.predict_proba(QUERIES),
        "score": of_rows.score(ROWS, label_sets),
        "estimates": list(of_rows.leave_one_out().values()),
        "suggestions": fewshot.suggest(QUERIES, 2, classifier=of_rows),
        "texts": loaded.predict_proba(["card x", "the loan"]),
        "on the default device": on_default_device.predict_proba(QUERIES),
    }


def fit_many_uneven(device, folder):
    """This reaches the landmarks, the offsets and a precision target."""
    rows, labels = clusters(3, 60, 8, spread=0.8)
    is_fitted = torch.arange(180) < torch.tensor([120, 120, 21])[labels]
    with mock.patch("fewshot.classifiers._landmarks.MIN_LANDMARKS", 30):
        classifier = fewshot.fit(rows[is_fitted], labels[is_fitted], device=device)
    results = use_classifier(classifier, QUERIES)
    classifier.calibrate(rows[120:], labels[120:], precision=0.9)
    answers = classifier.predict(QUERIES, reject=True)
    return results | asdict(classifier.precision_target) | {"sure answers": answers}


def suggest_items(device, folder):
    encoder = nn.Linear(8, 6)
    first = fewshot.suggest(ROWS, 3, encoder=encoder, device=device)
    classifier = fewshot.fit(QUERIES, LABELS[:6], encoder=encoder, device=device)
    with torch.device(device):
        return {"first": first, "later": fewshot.suggest(ROWS, 3, classifier=classifier)}


def find_defects(device, folder):
    good = save_images(folder / "good", {"red": (200, 60, 60), "rose": (200, 90, 90)})
    new = save_images(folder / "new", {"good": (200, 70, 60), "blue": (60, 60, 200)})
    encoder = make_image_encoder()
    del encoder[-1]  # Without the flattening, it gives feature maps.
    # The bank is so small that it has to drop patches.
    with mock.patch("fewshot.anomalies._bank._MAX_PATCHES", 12):
        detector = fewshot.anomalies.fit(good[:5], encoder=encoder, device=device)
        detector.add(good[5:]).save(folder / "model.pt")
    loaded = fewshot.anomalies.AnomalyDetector.load(folder / "model.pt", encoder)
    return {
        "threshold": detector.threshold,
        "is_defect": detector.predict(new),
        "heatmaps": detector.heatmaps(new),
        "answers": [answer.heatmap for answer in detector.answers(new)],
        "auroc": detector.report(folder / "new").auroc,
        "loaded": loaded.anomaly_scores(new),
    }


def fit_estimator(device, folder, head):
    from fewshot.sklearn import FewShotClassifier

    results = {}
    queries = QUERIES.double().numpy()
    for name, encoder in {"features": None, "encoder": nn.Linear(8, 6)}.items():
        estimator = FewShotClassifier(encoder, head=head, device=device)
        estimator.fit(ROWS.double().numpy(), LABELS.numpy())
        results[name] = {
            "prototypes": estimator.classifier_.prototypes,
            "labels": estimator.predict(queries),
            "probabilities": estimator.predict_proba(queries),
        }
    return results


def fit_on_default_device(device, folder, head):
    encoder = nn.Linear(8, 6, bias=False).to(device)
    with torch.device(device):
        classifier = fewshot.fit(ROWS, LABELS, encoder=encoder, head=head, tune=True)
        return use_classifier(classifier, QUERIES)


# Training

TRAINING = {"n_way": 3, "n_support": 1, "n_query": 2, "log_every": 1, "val_n_episodes": 4}


def run_training(device, folder, objective, is_default_device):
    encoder = make_conv4()
    # Conv-4 makes 3 x 3 maps of these images, which objective="classes" pools to 2 x 2.
    dataset = TensorDataset(torch.rand(len(LABELS), 3, 48, 48), LABELS)
    validation = TensorDataset(torch.rand(len(LABELS), 3, 48, 48), LABELS + 3)
    config = TrainConfig(
        **TRAINING,
        n_episodes=3,
        objective=objective,
        augment=Augment(zoom=0.7, flip=True, color=0.2),
        preload=not is_default_device,  # This way, each objective meets both ways of loading.
    )
    with torch.device(device) if is_default_device else nullcontext():
        history = fewshot.train(
            encoder, dataset, config, validation=validation, device=device, out=folder / "run"
        )
    return {"history": history, "weights": dict(encoder.state_dict())}


def resume_training(device, folder):
    """Stop and resume a run with Muon, a learned head, affine maps and a built-in data set."""
    encoder = make_conv4(in_channels=1)
    dataset = Glyphs("test")
    scale = nn.Parameter(torch.tensor(1.0))
    head = partial(heads.prototypes, scale=scale)
    for n_episodes in (2, 4):
        config = TrainConfig(
            **TRAINING,
            n_episodes=n_episodes,
            optimizer="muon",
            muon_factor=1,
            augment=Augment(affine=0.1),
            crop_sizes=(20,),
        )
        history = fewshot.train(
            encoder, dataset, config, head=head, device=device, out=folder / "run", resume=True
        )
    return {"history": history, "weights": dict(encoder.state_dict()), "scale": scale}


def list_cases():
    make_resnet12 = partial(ResNet12Encoder, widths=(4, 4, 4, 4))
    cases = {
        "blocks-conv4": partial(run_four_blocks, make_encoder=make_conv4),
        "blocks-resnet12": partial(run_four_blocks, make_encoder=make_resnet12),
        "embed_and_evaluate": embed_and_evaluate,
        "export": export,
        "find_defects": find_defects,
        "fit_several_labels": fit_several_labels,
        "suggest_items": suggest_items,
        "fit_many_uneven": fit_many_uneven,
        "resume_training": resume_training,
    }
    for name in heads.HEADS:
        cases[f"head-{name}"] = partial(run_head, name=name)
    for head in ("prototypes", "kernel_ridge"):
        for case in (fit_tensors, fit_images, fit_texts):
            cases[f"{case.__name__}-{head}"] = partial(case, head=head, tune=False)
            cases[f"{case.__name__}-{head}-tuned"] = partial(case, head=head, tune=True)
        for case in (
            fit_float64_arrays,
            fit_without_parameters,
            fit_on_default_device,
            fit_estimator,
            move_only_the_encoder,
            add_and_remove,
            save_and_load,
        ):
            cases[f"{case.__name__}-{head}"] = partial(case, head=head)
    for objective in ("episodes", "classes", "leave_one_out"):
        case = partial(run_training, objective=objective)
        cases[f"train-{objective}"] = partial(case, is_default_device=False)
        cases[f"train-{objective}-default_device"] = partial(case, is_default_device=True)
    return cases


CASES = list_cases()


# Planted bugs. Each is harmless on the CPU, so only a second device can reveal it.


class Bug(NamedTuple):
    """A faulty replacement for one of fewshot's functions, and the case that must notice it."""

    target: str
    replacement: object
    case: str
    message: str
    needs_missing_float64: bool = False


def average_without_device(rows, weights):
    totals = weights.mT @ torch.ones(weights.shape[-2], 1)
    return weights.mT @ rows / totals


def draw_with_cpu_generator(images, low, high, shape):
    values = images.new_empty(len(images), *shape)
    return values.uniform_(low, high, generator=torch.default_generator)


BUGS = {
    "a tensor made without device=": Bug(
        "fewshot.heads._prototypes.class_means",
        average_without_device,
        "head-prototypes",
        "two devices",
    ),
    "a CPU generator": Bug(
        "fewshot.training._augment._draw_uniform",
        draw_with_cpu_generator,
        "train-episodes",
        "got a CPU generator",
    ),
    "NumPy on a tensor of the device": Bug(
        "fewshot.classifiers._calibration.to_numpy",
        lambda distances: distances.numpy(),
        "fit_tensors-prototypes",
        "cannot be converted to NumPy",
    ),
    "a state that stays behind its encoder": Bug(
        "fewshot._fitted._model.FittedModel._convert_state",
        lambda model, convert: None,
        "move_only_the_encoder-prototypes",
        "two devices",
    ),
    "a result that is left on the CPU": Bug(
        "fewshot._data._loader.Loader.gather",
        lambda loader, parts: torch.cat(list(parts)).cpu(),
        "embed_and_evaluate",
        "is on cpu",
    ),
    "float64 on a device without it": Bug(
        "fewshot.heads._ridge.in_float64",
        lambda values: values.double(),
        "head-ridge",
        "has no float64",
        needs_missing_float64=True,
    ),
}


# Running and comparing


def run_case(case, device):
    """Return the results of a case as one flat dict, after checking where its tensors are."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        nested_results = case(device, Path(folder))
    results = {}
    for path, value in tree_leaves_with_path(nested_results):
        if isinstance(value, torch.Tensor):
            assert value.device == device, f"{keystr(path)} is on {value.device}, not on {device}"
            value = value.detach().cpu()
        results[keystr(path)] = value
    return results


def compare_with_cpu(case, device):
    """Return the traceback of a case that fails or differs from the CPU, or else ``None``."""
    try:
        expected = run_case(case, CPU)
        results = run_case(case, device)
        assert results.keys() == expected.keys()
        for name, value in results.items():
            if isinstance(value, str | None):
                assert value == expected[name], f"{name} is {value}, not {expected[name]}"
            else:
                assert_close(
                    {name: value},
                    {name: expected[name]},
                    rtol=TOLERANCE,
                    atol=TOLERANCE / 10,
                    check_dtype=second_device.DeviceTensor.has_float64,
                )
    except Exception:
        return traceback.format_exc()
    return None


def plan_two_steps(kind):
    plan = TuningPlan() if kind is None else kind.tuning
    return replace(plan, min_steps=2, max_harm=None)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("report", type=Path)
    parser.add_argument("--no-float64", action="store_true")
    parser.add_argument("--only", default="", help="Run only what has this word in its name.")
    arguments = parser.parse_args()
    device = second_device.install(has_float64=not arguments.no_float64)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*can only place a threshold|.*among the model's examples")

    report = {}
    # All steps and folds of tuning run the same code, so two steps and one fold are enough.
    with mock.patch.multiple(
        "fewshot.fitting._tuning", _plan_for=plan_two_steps, _ENOUGH_HELD_OUT=1
    ):
        for name, case in CASES.items():
            if arguments.only in name:
                report[name] = compare_with_cpu(case, device)
        for name, bug in BUGS.items():
            if arguments.only in name:
                with mock.patch(bug.target, bug.replacement):
                    report[name] = compare_with_cpu(CASES[bug.case], device)
    arguments.report.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
