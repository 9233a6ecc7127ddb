"""Where the model runs, and torch's global settings while it does."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from ..errors import UsageError, failing_as
from ..machine import launch

log = logging.getLogger(__name__)

# cuDNN and cuBLAS have their own words for it.
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC\w*_FAILED|unable to find an engine")
LOW_PRECISION_VARIABLES = ("DNNL_DEFAULT_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU if there is one: under a launcher this process's own, else torch's current."""
    if str(name) == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:  # such as a driver that is too old for this torch
        warnings.simplefilter("always")
        has_gpu = torch.cuda.is_available()
    why_not = "".join(f": {str(complaint.message).splitlines()[0]}" for complaint in complaints[:1])
    if name is None and not has_gpu:
        if why_not:
            log.warning("running on the CPU, since torch cannot use the GPU%s", why_not)
        return torch.device("cpu")
    with failing_as(UsageError, f"cannot use the device {name or 'cuda'}", RuntimeError):
        device = torch.device(name or "cuda")
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError("only cpu and cuda are supported")
        if device.type == "cuda" and not has_gpu:
            raise RuntimeError(f"torch finds no CUDA GPU{why_not}")
        if device.type == "cuda" and device.index is None:
            rank = launch().local_rank
            index = torch.cuda.current_device() if rank is None else rank % torch.cuda.device_count()
            device = torch.device("cuda", index)
        torch.empty(1, device=device)
    return device


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """For the calling thread, so that a model's own `.cuda()` lands there."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


@contextmanager
def true_float32(device: torch.device, model: torch.nn.Module) -> Iterator[None]:
    """Repeatable, full-precision arithmetic. By default CUDA convolutions use TF32, which moves logits."""
    backends: Any = torch.backends
    with ExitStack() as restore:

        def change(owner: object, name: str, value: object) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        levels = [backends, backends.mkldnn, backends.mkldnn.conv, backends.mkldnn.matmul]
        if any(os.environ.get(name, "strict").lower() != "strict" for name in LOW_PRECISION_VARIABLES):
            change(backends.mkldnn, "enabled", False)  # oneDNN has already read it, and would round its inputs
        if device.type == "cuda":
            if any(isinstance(layer, torch.nn.RNNBase) for layer in model.modules()):
                change(backends.cudnn, "enabled", False)  # cuDNN's recurrent layers have no gradient in eval mode
            change(backends.cudnn, "benchmark", False)
            change(backends.cudnn, "deterministic", True)
            if _is_tf32_by_the_old_switch(backends.cudnn):  # first, since it cannot be read once the new ones differ
                change(backends.cudnn, "allow_tf32", False)  # and a model's `cudnn.flags` reads it
            change(backends, "fp32_precision", "ieee")
            levels = [backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
        # A level that has been set no longer follows the one above it, even once it is set back. So start at
        # the top, and touch only those that then still differ.
        for level in levels:
            is_inexact = any(each.fp32_precision in ("tf32", "bf16") for each in levels)
            if is_inexact and (level is backends or level.fp32_precision != "ieee"):
                change(level, "fp32_precision", "ieee")
        with as_current(device):
            yield


def _is_tf32_by_the_old_switch(cudnn: Any) -> bool:
    with suppress(RuntimeError):  # the program has used the new ones
        return cudnn.allow_tf32
    return False
