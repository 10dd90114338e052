"""Few-shot methods as functions of embeddings, all with the signature of :class:`Head`."""

from fewshot.heads._contract import Head
from fewshot.heads._inductive import matching, prototypes, ridge

__all__ = ["Head", "matching", "prototypes", "ridge"]
