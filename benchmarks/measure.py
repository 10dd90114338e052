"""Timing contenders in turn, and their peak memory."""

import ctypes
import re
import statistics
import sys
import time
from pathlib import Path

import torch


def seconds(function):
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_megabytes(function):
    """How far resident memory rises during one call. Only measured on Linux with glibc."""
    if sys.platform != "linux":
        return float("nan")

    def status(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return max(0, status("VmHWM") - before)


def compare(title, ours, theirs, *, per=1, rounds=7, memory=True):
    """Print medians of ``rounds`` alternating calls, after one warm-up, divided by ``per``."""
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)][1:]
    a, b = (1000 * statistics.median(column) / per for column in zip(*times, strict=True))
    peaks = f"{peak_megabytes(ours):.0f} / {peak_megabytes(theirs):.0f} MB" if memory else ""
    print(f"{title:<46}{a:>10.4g} ms{b:>10.4g} ms{b / a:>8.2f}x   {peaks}", flush=True)


def repeated(function, n):
    def run():
        for _ in range(n):
            function()

    return run
