"""Conv-4's blocks in a cheaper order. The function, gradients and statistics are the same.

1. Activations are channels-last, the layout that convolution and pooling are fastest in.
2. ReLU comes after max-pool, with which it commutes, and so sees a quarter of the values.
   So does the folded bias below.
3. The first batch norm is folded into its convolution. That block holds three quarters of all
   activations, yet its batch statistics need none of them: if the 3x3 input patches have mean
   ``m`` and covariance ``C``, filter ``w`` has mean ``w.m`` and variance ``w'Cw``.
4. Once folded, the block treats each image alone, so a CPU runs it in cache-sized slices.

Skipping a module is only safe if it is the plain one and nobody watches it. Any other block is
simply called.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fewshot._core import full_precision, is_traced

_SLICE_PIXELS = 24_000
_MAX_FOLDED_CHANNELS = 4  # the covariance grows with the square of this
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def run_blocks(blocks: nn.Sequential, x: Tensor) -> Tensor:
    """Return ``blocks(x)``."""
    compiling = torch.compiler.is_compiling()
    exporting = is_traced(x) or (compiling and not blocks.training)
    if exporting or _watched(blocks) or torch._C._are_functorch_transforms_active():
        return blocks(x)
    for block in blocks:
        if not _is_plain(block):
            x = block(x)
            continue
        conv, norm, _, _ = cast(list[Any], block.children())
        # In eager mode on a GPU, the fold's many small kernels cost more than they save.
        # The fold needs float64, which Apple's GPUs lack.
        if (x.is_cpu or (compiling and x.device.type != "mps")) and _can_fold(conv, norm, x):
            step = max(1, _SLICE_PIXELS // (x.shape[2] * x.shape[3]))
            slices = [x] if compiling else list(x.split(step))
            weight, bias = _fold(conv, norm, slices)
            pooled = [F.max_pool2d(F.conv2d(_last(s), weight, padding=1), 2) for s in slices]
            x = torch.cat(pooled).add_(bias[:, None, None]).relu_()
        else:
            x = F.max_pool2d(
                norm(conv._conv_forward(_last(x), _weight_of(conv), conv.bias)), 2
            ).relu_()
    return x


def _last(x: Tensor) -> Tensor:
    # Unlike contiguous(), to() also sets the strides of a single channel.
    return x.to(memory_format=torch.channels_last)


def _weight_of(conv: Any) -> Tensor:
    """With one channel, the gradient would keep its channels-last strides, which DDP warns of."""
    weight: Tensor = conv.weight
    return weight.flatten(1).view_as(weight) if weight.shape[1] == 1 else weight


def _watched(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or any(
        getattr(module, name) or getattr(torch_module, f"_global{name}") for name in _HOOKS
    )


def _is_plain(block: nn.Module) -> bool:
    modules: list[Any] = list(block.modules())
    return (
        [type(m) for m in modules]
        == [nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d]
        and not any(_watched(m) for m in modules)
        and [getattr(modules[4], name) for name in ("kernel_size", "stride", "padding")]
        == [2, 2, 0]
        and (modules[4].dilation, modules[4].ceil_mode) == (1, False)
    )


def _can_fold(conv: Any, norm: Any, x: Tensor) -> bool:
    return (
        x.shape[1] <= _MAX_FOLDED_CHANNELS
        and x.numel() > x.shape[1]
        and x.dtype == conv.weight.dtype
        and x.dtype in (torch.float32, torch.float64)
        and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        and all(t is not None for t in (conv.bias, norm.weight, norm.bias, norm.running_mean))
        and norm.track_running_stats
        and norm.momentum is not None
    )


def _fold(conv: Any, norm: Any, slices: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of ``norm(conv(x))``, updating the running statistics."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        with full_precision(conv.weight.device):
            count, patch_mean, covariance = _patch_statistics(slices)
            filters = conv.weight.flatten(1).double()
            mean = (filters @ patch_mean + conv.bias).to(conv.weight.dtype)
            variance = ((filters @ covariance) * filters).sum(1).relu().to(conv.weight.dtype)
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
            norm.num_batches_tracked.add_(1)
    gain = norm.weight * torch.rsqrt(variance + norm.eps)
    return _last(_weight_of(conv) * gain[:, None, None, None]), norm.bias + (
        conv.bias - mean
    ) * gain


def _patch_statistics(slices: list[Tensor]) -> tuple[int, Tensor, Tensor]:
    """Return the number, mean and covariance of all zero-padded 3x3 patches, in float64."""
    height, width = slices[0].shape[2:]
    counts, means, scatters = [], [], []
    for x in slices:
        padded = F.pad(x, (1, 1, 1, 1)).transpose(0, 1)
        shifts = [padded[..., i : i + height, j : j + width] for i in range(3) for j in range(3)]
        patches = torch.stack(shifts, 1).flatten(0, 1).flatten(1)
        mean = patches.mean(1, keepdim=True)
        patches = patches - mean  # or float32 loses the variance of 0-255 pixels
        counts.append(patches.shape[1])
        means.append(mean.double())
        scatters.append((patches @ patches.T).double())
    count = sum(counts)
    mean = torch.stack([n * m for n, m in zip(counts, means, strict=True)]).sum(0) / count
    between = [n * (m - mean) * (m - mean).T for n, m in zip(counts, means, strict=True)]
    return count, mean[:, 0], torch.stack(scatters + between).sum(0) / count
