"""Few-shot methods as functions of embeddings, all with the signature of :class:`Head`."""

from fewshot.heads._contract import Head
from fewshot.heads._inductive import matching, prototypes, ridge
from fewshot.heads._transductive import bd_cspn, laplacian_shot, pt_map, soft_kmeans, tim

__all__ = [
    "Head",
    "bd_cspn",
    "laplacian_shot",
    "matching",
    "prototypes",
    "pt_map",
    "ridge",
    "soft_kmeans",
    "tim",
]
