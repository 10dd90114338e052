"""The device that ``--device`` names."""

import torch


def device_named(name: str) -> torch.device:
    """Return it, if torch has it here."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"torch has no device {name!r} here; try --device cpu") from None
    return torch.device(name)
