"""Where the model runs, and torch's global settings while it does."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..errors import UsageError, reason
from ..machine import launch

OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or else a GPU if there is one: under a launcher, this process's own."""
    if name is None and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        device = torch.device(name or "cuda")
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError("only cpu and cuda are supported")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch finds no CUDA GPU")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", (launch().local_rank or 0) % torch.cuda.device_count())
        torch.empty(1, device=device)
    except RuntimeError as error:
        raise UsageError(f"cannot use the device {name or 'cuda'}: {reason(error)}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Repeatable, full-precision arithmetic. By default CUDA convolutions use TF32, which moves logits."""
    backends: Any = torch.backends
    with ExitStack() as restore:

        def change(owner: object, name: str, value: object) -> None:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        levels = [backends, backends.mkldnn, backends.mkldnn.conv, backends.mkldnn.matmul]
        if device.type == "cuda":
            change(backends.cudnn, "benchmark", False)
            change(backends.cudnn, "deterministic", True)
            levels = [backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
        # A level that has been set no longer follows the one above it, even once it is set back. So start at
        # the top, and touch only those that then still differ.
        for level in levels:
            if any(each.fp32_precision in ("tf32", "bf16") for each in levels) and (
                level is backends or level.fp32_precision != "ieee"
            ):
                change(level, "fp32_precision", "ieee")
        yield
