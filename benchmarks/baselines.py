"""What we are measured against: easyfsl, and ProtoNet as tutorials write it."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from easyfsl import methods
from easyfsl.datasets import FeaturesDataset
from easyfsl.samplers import TaskSampler
from torch import nn

from fewshot import heads


def task_sampler(embeddings, labels, *sizes):
    dataset = FeaturesDataset(
        labels.tolist(), embeddings, [str(n) for n in labels.unique().tolist()]
    )
    # easyfsl passes Sampler an argument that torch no longer takes.
    with mock.patch.object(torch.utils.data.Sampler, "__init__", lambda *_, **__: None):
        return dataset, TaskSampler(dataset, *sizes)


class MatchingWithoutContext(methods.MatchingNetworks):
    def encode_support_features(self, features):
        return features

    encode_query_features = encode_support_features


# Our heads with easyfsl's default settings, beside easyfsl's.
MATCHED = {
    "prototypes": (heads.prototypes, lambda d: methods.PrototypicalNetworks()),
    "matching": (
        partial(heads.matching, scale=1),
        lambda d: MatchingWithoutContext(feature_dimension=d),
    ),
    "bd_cspn": (partial(heads.bd_cspn, scale=1, shift=False), lambda d: methods.BDCSPN()),
    "laplacian_shot": (
        partial(heads.laplacian_shot, n_neighbors=2, shift=False),
        lambda d: methods.LaplacianShot(),
    ),
    "tim": (
        partial(heads.tim, n_steps=50, learning_rate=1e-4, scale=10, support_weight=1),
        lambda d: methods.TIM(),
    ),
    "pt_map": (partial(heads.pt_map, n_steps=10, normalize=False), lambda d: methods.PTMAP()),
}


def as_head(model):
    """Give an easyfsl method the signature of a head, so that it gets the same episodes."""

    def one(support, weights, query):
        model.process_support_set(support, weights.argmax(1))
        return model(query)

    return lambda *parts: torch.stack([one(*episode) for episode in zip(*parts, strict=True)])


def plain_conv4(encoder):
    """Plain Conv-4 with the encoder's weights."""
    layers = []
    for before in (encoder.blocks[0][0].in_channels, 64, 64, 64):
        layers += [
            nn.Conv2d(before, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    plain = nn.Sequential(*layers, nn.Flatten())
    plain.load_state_dict(dict(zip(plain.state_dict(), encoder.state_dict().values(), strict=True)))
    return plain


def looping_loss(embeddings, targets, n_support):
    groups = [(targets == label).nonzero()[:, 0] for label in targets.unique()]
    centres = torch.stack([embeddings[rows[:n_support]].mean(0) for rows in groups])
    queries = embeddings[torch.cat([rows[n_support:] for rows in groups])]
    answers = torch.arange(len(groups), device=targets.device).repeat_interleave(
        len(queries) // len(groups)
    )
    return F.cross_entropy(-(queries[:, None] - centres).square().sum(2), answers)
