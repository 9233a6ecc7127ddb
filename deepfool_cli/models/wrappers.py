"""Models that come wrapped: exported, compiled, or spread over several devices."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

# One would scatter our batch over other GPUs, and the other would wait for processes that never join in.
PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _is_only_parallel(module: object) -> TypeGuard[nn.DataParallel[Any]]:
    """A subclass with a forward of its own is part of the model."""
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in PARALLEL)


def unwrapped(module: nn.Module) -> nn.Module:
    """A compiled module is unwrapped too, since its backward pass can run only once."""
    inner = module.module if _is_only_parallel(module) else getattr(module, "_orig_mod", module)
    return module if inner is module else unwrapped(inner)


def bypass_parallel_layers(module: nn.Module) -> Callable[[], None]:
    """Those inside it. Returns the function that puts them back."""
    found = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent._modules.items()
        if _is_only_parallel(child)
    ]
    for parent, name, child in found:
        parent._modules[name] = _Through(child.module)

    def put_back() -> None:
        for parent, name, child in found:
            parent._modules[name] = child

    return put_back


class _Through(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)


class Exported(nn.Module):
    """An exported graph, which refuses eval() and may accept only the batch size it was exported with."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        example = next(node for node in graph.graph.nodes if node.op == "placeholder").meta["val"]
        self.input_shape, self._exported_on = example.shape, example.device
        self.fixed_batch_size = self.input_shape[0] if isinstance(self.input_shape[0], int) else None

    def train(self, mode: bool = True) -> Exported:
        return self

    def forward(self, images: Tensor) -> object:
        with nullcontext() if images.device == self._exported_on else _AllOn(images.device):
            return self.graph(images.contiguous())


class _AllOn(TorchFunctionMode):
    """A graph names the device that it was exported on, and its constants stay there. torch's own pass for moving it
    needs the whole program, which a caller's module no longer has."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*map(self._moved, args), **{name: self._moved(value) for name, value in (kwargs or {}).items()})

    def _moved(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._moved, value))
        if isinstance(value, Tensor):
            return value.to(self._device)
        return self._device if isinstance(value, torch.device) else value
