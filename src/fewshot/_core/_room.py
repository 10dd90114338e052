"""Refusing at once what could never fit in this machine's memory."""

import math
import os
import sys


def check_room(n_bytes: int, what: str, fix: str) -> None:
    """Raise an error that names ``what`` needs these bytes, if there are not as many."""
    if n_bytes > (limit := _memory()):
        raise ValueError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and this process can have "
            f"{limit / 1e9:,.1f} GB; {fix}"
        )


def _memory() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return installed if cap == resource.RLIM_INFINITY else min(cap, installed)
