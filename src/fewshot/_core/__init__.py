"""The private parts that all other packages build on.

``_checks`` checks arguments, and ``_labels`` numbers the classes. ``_scoring`` has the arithmetic
from embeddings to accuracies, and ``_modules`` runs a user's module.
"""

from fewshot._core._checks import (
    MAX_EPISODES as MAX_EPISODES,
    check_embeddings as check_embeddings,
    check_finite as check_finite,
    check_images as check_images,
    check_items as check_items,
    check_memory as check_memory,
    check_scale as check_scale,
    check_shapes as check_shapes,
    is_traced as is_traced,
)
from fewshot._core._labels import Indices as Indices, encode_labels as encode_labels
from fewshot._core._modules import (
    Device as Device,
    StateDict as StateDict,
    device_of as device_of,
    encode as encode,
    in_mode as in_mode,
    input_column as input_column,
    move_to_device as move_to_device,
    passes_inputs as passes_inputs,
    resize_buffers as resize_buffers,
    resolve_device as resolve_device,
    unwrap as unwrap,
)
from fewshot._core._progress import progress_bar as progress_bar
from fewshot._core._random import make_rng as make_rng
from fewshot._core._scoring import (
    are_same_embedding as are_same_embedding,
    at_least_float32 as at_least_float32,
    distance_logits as distance_logits,
    episode_accuracies as episode_accuracies,
    full_precision as full_precision,
    has_float64 as has_float64,
    in_float64 as in_float64,
    l2_normalize as l2_normalize,
    loss_and_accuracy as loss_and_accuracy,
    squared_distances as squared_distances,
    squared_lengths as squared_lengths,
)
