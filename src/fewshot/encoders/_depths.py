"""Features from several depths of a pretrained model, out of one forward pass."""

from typing import Any

from torch import Tensor, nn

_N_DEPTHS = 4
_LAST_NORMS = ("layernorm", "post_layernorm", "vision_model.post_layernorm")
_CLASS_TOKENS = ("cls_token", "cls_tokens", "class_token", "class_embedding")


def gives_hidden_states(model: Any) -> bool:
    """Whether a transformers model can return them; not all of timm's can."""
    return not hasattr(model, "timm_model") or hasattr(model.timm_model, "forward_intermediates")


def has_class_token(model: nn.Module) -> bool:
    """Whether a model's first token stands for the whole picture."""
    return any(name.endswith(_CLASS_TOKENS) for name, _ in model.named_parameters())


def depth_features(model: Any, states: list[Tensor], embedding: Tensor) -> list[Tensor]:
    """Return ``(B, width)`` features at four even depths, the model's usual ``embedding`` last.

    A map gives its mean. Tokens go through the model's last layer norm, and give their mean and
    the class token, if there is one.
    """
    last = len(states) - 1
    depths = sorted({max(1, round(last * k / _N_DEPTHS)) for k in range(1, _N_DEPTHS + 1)})
    modules = dict(model.named_modules())
    norm = next((modules[name] for name in _LAST_NORMS if name in modules), None)
    with_class_token = has_class_token(model)
    first_patch = with_class_token + getattr(model.config, "num_register_tokens", 0)
    features = []
    for depth in depths if last > 0 else ():
        state = states[depth]
        if state.ndim == 4:
            features += [] if depth == last else [state.mean((2, 3))]
            continue
        if isinstance(norm, nn.LayerNorm) and norm.normalized_shape == state.shape[-1:]:
            state = norm(state)
        if with_class_token and depth != last:
            features.append(state[:, 0])
        features.append(state[:, first_patch:].mean(1))
    return [*features, embedding]


def drop_capturing_hooks(model: nn.Module) -> None:
    """Remove the closures that transformers leaves behind for hidden states: none can be pickled.

    It installs them again when they are next needed.
    """
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__module__", None) == "transformers.utils.output_capturing":
                del module._forward_hooks[key]
        vars(module).pop("_output_capturing_hooks_installed", None)
