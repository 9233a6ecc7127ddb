"""Where the model runs, and torch's global settings while it does."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ..errors import UsageError, reason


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
            rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0
            device = torch.device("cuda", int(rank) % torch.cuda.device_count())
        torch.empty(1, device=device)
    except RuntimeError as error:
        raise UsageError(f"cannot use the device {name or 'cuda'}: {reason(error)}") from error
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def true_float32() -> Iterator[None]:
    """Repeatable, full-precision arithmetic. By default CUDA convolutions use TF32, which moves logits."""
    backends = torch.backends
    operations = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul)  # type: ignore[attr-defined]
    wanted: list[tuple[object, str, object]] = [
        (backends.cudnn, "benchmark", False),
        (backends.cudnn, "deterministic", True),
        *((op, "fp32_precision", "ieee") for op in operations if op.fp32_precision in ("tf32", "bf16")),
    ]
    with ExitStack() as restore:
        for owner, name, value in wanted:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
