"""Where a user's pickle from release 0.1.0, as from ``torch.save(encoder)``, looks for this."""

from fewshot._reading import Preprocess

__all__ = ["Preprocess"]
