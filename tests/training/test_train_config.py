"""Each option of TrainConfig does what a plain loop with that option does."""

from dataclasses import replace

import pytest
import torch
import training_job as job
from helpers import looped_loss, noisy_task
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from fewshot import Conv4Encoder, train
from fewshot.training import Augment


@pytest.mark.parametrize(
    "option",
    [{"schedule": "cosine"}, {"weight_decay": 0.5}, {"scale": 0.1}, {"normalize": True}],
    ids=str,
)
def test_an_option_has_the_effect_that_it_has_in_a_plain_loop(option):
    plain, ours, without = (job.make_encoder(plain=True) for _ in range(3))
    inputs, labels = noisy_task().tensors
    optimizer = torch.optim.AdamW(
        plain.parameters(), 0.02, weight_decay=option.get("weight_decay", 0)
    )
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    of_loss = {key: value for key, value in option.items() if key in ("scale", "normalize")}
    for episode in job.draw_episodes(labels):
        optimizer.zero_grad()
        looped_loss(plain(inputs[episode]), labels[episode], 2, **of_loss)[0].backward()
        optimizer.step()
        if "schedule" in option:
            cosine.step()
    train(ours, noisy_task(), replace(job.HIGH_RATE, **option))
    train(without, noisy_task(), job.HIGH_RATE)
    assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    assert (ours[0].weight - without[0].weight).abs().max() > 0.01


def test_the_triangle_rises_for_3_percent_and_falls_in_a_line():
    config = replace(
        job.HIGH_RATE, schedule="triangle", n_episodes=100, log_every=1, checkpoint_every=100
    )
    rates = [r["learning_rate"] / 0.02 for r in train(nn.Linear(16, 4), noisy_task(), config)]
    assert rates == pytest.approx([1 / 3, 2 / 3, *(n / 98 for n in range(98, 0, -1))])


def test_crops_grow_in_equal_parts_and_validation_sees_whole_images():
    seen = []

    def note_mode_and_size(module, arguments):
        seen.append((module.training, *arguments[0].shape[2:]))

    encoder = Conv4Encoder(1, 2, 2)
    encoder.register_forward_pre_hook(note_mode_and_size)
    data = TensorDataset(torch.rand(16, 1, 40, 80), torch.arange(4).repeat(4))
    config = replace(job.CONFIG, n_episodes=6, checkpoint_every=6, crop_sizes=[16, 16, 32])
    train(encoder, data, replace(config, augment=Augment(zoom=0.6)), validation=data)
    assert seen[-7:] == [(True, 16, 32)] * 4 + [(True, 32, 64)] * 2 + [(False, 40, 80)]


def test_the_finish_follows_an_unchanged_main_part_and_sees_the_images_as_they_are():
    data = TensorDataset(torch.rand(16, 1, 20, 20), torch.arange(4).repeat(4))

    def run(**options):
        seen = []
        torch.manual_seed(0)
        encoder = Conv4Encoder(1, 2, 2)
        encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        config = replace(job.CONFIG, schedule="cosine", learning_rate=0.04, log_every=1)
        config = replace(config, crop_sizes=(16, 18), augment=Augment(zoom=0.5), **options)
        return train(encoder, data, config), seen

    main_history, _ = run(n_episodes=6)
    history, seen = run(n_episodes=8, finish=0.25)
    assert history[:6] == main_history
    assert [record["learning_rate"] for record in history[6:]] == pytest.approx([0.01, 0.005])
    for image in torch.cat(seen[-2:]):
        assert any(torch.equal(image, original) for original in data.tensors[0])
    with pytest.raises(ValueError, match="finish"):
        run(finish=1)


def test_options_that_do_not_suit_the_encoder_are_named():
    images = TensorDataset(torch.rand(16, 1, 32, 32), torch.arange(4).repeat(4))
    flat = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten())
    for encoder, options, message in [
        (flat, {"objective": "classes", "crop_sizes": (8, 16)}, "adaptive pooling"),
        (flat, {"objective": "leave_one_out", "crop_sizes": (8,)}, "adaptive pooling"),
        (flat, {"optimizer": "muon"}, "use 'adamw'"),
        (Conv4Encoder(1), {"crop_sizes": (32, 8)}, "at least 16 px"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(encoder, images, replace(job.HIGH_RATE, **options))
    for name, value in {"objective": "x", "optimizer": "lion", "crop_sizes": [0]}.items():
        with pytest.raises(ValueError, match=name):
            replace(job.HIGH_RATE, **{name: value})
