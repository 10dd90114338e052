"""The text tower of a model such as CLIP or SigLIP, which says what a name looks like.

It is loaded only to embed some names, and is never stored with a model.
"""

import torch
from torch import Tensor

from fewshot._core import l2_normalize
from fewshot.encoders._bfloat16 import fast_products
from fewshot.encoders._hub_models import ModelFiles, find_file, load_model, read_json, reading_model

# These models compare a text with the pooled output of their image tower, or with its projection.
_MODEL_TYPES = ("clip", "siglip", "siglip2", "altclip", "chinese_clip", "metaclip_2")
_NAMES_AT_ONCE = 32


def has_text_tower(name: str) -> bool:
    """Return whether the model in a folder or on the Hub compares pictures with texts."""
    has_both_towers = read_json(name, "config.json").get("model_type") in _MODEL_TYPES
    return has_both_towers and find_file(name, "tokenizer_config.json") is not None


def embed_with_text_tower(name: str, phrases: list[str], bfloat16: bool) -> Tensor:
    """Return a row for each phrase. Its product with a pooled output of length 1 is their cosine.

    If the model projects the pooled output first, that holds up to a factor for each picture.
    """
    with reading_model(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = load_model(ModelFiles(name, "", config))
    # SigLIP pools its last position, so every text must be padded as it was in training.
    length = config.text_config.max_position_embeddings
    tokens = tokenizer(phrases, padding="max_length", max_length=length, truncation=True)
    parts = []
    for start in range(0, len(phrases), _NAMES_AT_ONCE):
        batch = {
            key: torch.tensor(rows[start : start + _NAMES_AT_ONCE], device=model.device)
            for key, rows in tokens.items()
        }
        with torch.no_grad(), fast_products(batch["input_ids"], bfloat16):
            parts.append(model.get_text_features(**batch).pooler_output)
    names = l2_normalize(torch.cat(parts))
    if not hasattr(model, "visual_projection"):
        return names
    weight = model.visual_projection.weight.detach()
    usual_gain = weight.norm() / weight.shape[1] ** 0.5
    return names @ weight / usual_gain
