"""Whatever a model returns, as one logit a class."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.preprocessing import Preprocessing
from ..errors import UsageError, reason

SCORE_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities", "pred")
SOFTMAXES = ("softmax", "_softmax", "sigmoid", "sigmoid_", "special_expit", "special_softmax")


def made_up_image(preprocessing: Preprocessing) -> Tensor:
    """One fixed, made-up image in [0, 1], to try a model on. It leaves torch's random state alone."""
    shape = (1, preprocessing.channels, *preprocessing.crop)
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return (nn.functional.avg_pool2d(noise, 5, stride=1, padding=2) * 3 - 1).clamp(0, 1)


def padded(images: Tensor, size: int) -> Tensor:
    """Filled up with copies of the last image, which leave a lone image's batch with that image's own statistics."""
    spare = size - len(images)
    return torch.cat([images, images[-1:].expand(spare, -1, -1, -1)]) if spare else images


class Logits(nn.Module):
    """Normalises a batch in [0, 1], runs the model, and returns [N, classes] logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, module: nn.Module, preprocessing: Preprocessing, part: int | str | None = None, classes: int | None = None
    ) -> None:
        """`part` of the output holds the scores. If it is not given, the number of `classes` may show which."""
        super().__init__()
        self.module = module
        self._takes_bgr = bool(preprocessing.own_view and preprocessing.own_view.reverses_channels)
        device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), "cpu")
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1))

        self.fixed_batch_size: int | None = getattr(module, "fixed_batch_size", None)
        image = made_up_image(preprocessing).to(device).repeat(self.fixed_batch_size or 1, 1, 1, 1)
        try:
            with torch.no_grad(), _LastSoftmax() as softmax:
                output = module(self._normalised(image))
            self._part = _scores_part(output, module, classes) if part is None else part
            scores = self._scores_in(output, len(image))
        except UsageError, torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's model can raise anything
            shape = " x ".join(map(str, image.shape))
            raise UsageError(f"the model fails on an input of {shape}: {reason(error)}") from error
        self.class_count = max(2, scores.shape[1])
        self._ends_in_softmax = softmax.made(scores)
        # Two models that agree on these, and on their weights, are taken to be the same.
        self.fingerprint = (softmax.before if self._ends_in_softmax else scores).flatten()[:64].nan_to_num().tolist()
        if scores.shape[1] > 1:
            self._gives_probabilities = bool(scores.min() >= 0 and abs(scores[0].sum() - 1) < 1e-5)
        else:
            could_be = 0 <= float(scores[0]) <= 1
            self._gives_probabilities = self._ends_in_softmax or (could_be and self._follows_softmaxes(image))

    def forward(self, images: Tensor) -> Tensor:
        if (size := self.fixed_batch_size) is None:
            return self._logits(images)
        return torch.cat([self._logits(padded(part, size)) for part in images.split(size)])[: len(images)]

    def answer(self, model_input: Tensor) -> int:
        """For one input that is already normalised."""
        batch = model_input.to(self.mean.device).expand(self.fixed_batch_size or 1, -1, -1, -1)
        scores = self._scores_in(self.module(batch), len(batch))[0]
        return int(scores.argmax() if len(scores) > 1 else scores > 0.5 * self._gives_probabilities)

    @torch.no_grad()
    def _follows_softmaxes(self, image: Tensor) -> bool:
        """Whether a single score is a probability in a way that `_LastSoftmax` misses: inside TorchScript, as a mean
        of several, or as one column of a softmax. Its range cannot tell, since a logit may lie in [0, 1] too."""
        found = []
        for value in (0.25, 0.75):
            with _with_softmaxes_giving(value):
                found.append(round(float(self._scores(image)[0]), 4))
        return sorted(found) == [0.25, 0.75]

    def _logits(self, images: Tensor) -> Tensor:
        if self._ends_in_softmax:
            # Probabilities round to exactly 0 or 1 and lose their gradient, so read what went into them.
            with _LastSoftmax() as softmax:
                scores = self._scores(images)
            scores = softmax.before.reshape(scores.shape)
        else:
            scores = self._scores(images)
            if self._gives_probabilities:
                scores = torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores
                scores = (scores + torch.finfo(scores.dtype).tiny).log()
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def _scores(self, images: Tensor) -> Tensor:
        return self._scores_in(self.module(self._normalised(images)), len(images))

    def _normalised(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        return images.flip(1) if self._takes_bgr else images

    def _scores_in(self, output: Any, count: int) -> Tensor:
        try:
            if self._part is not None:
                by_attribute = isinstance(self._part, str) and not isinstance(output, Mapping)
                output = getattr(output, str(self._part)) if by_attribute else output[self._part]
        except (LookupError, AttributeError, TypeError) as error:
            raise UsageError(f"the model's output, a {type(output).__name__}, has no part {self._part!r}") from error
        scores = _unwrap(output)
        if not scores.is_floating_point() or sum(side > 1 for side in scores.shape[1:]) > 1:
            raise UsageError(f"the model must return class scores, not {scores.dtype} {list(scores.shape)}")
        return scores.reshape(count, -1).float()


def _scores_part(output: Any, module: nn.Module, classes: int | None) -> int | str | None:
    """Which item of a tuple holds the scores. (features, logits) is as common as (logits, features)."""
    if not isinstance(output, tuple | list):
        return None
    if "logits" in getattr(output, "_fields", ()):
        return "logits"
    widths = {
        index: item[0].numel()
        for index, item in enumerate(output)
        if isinstance(item, Tensor) and item.is_floating_point() and item.ndim > 1 and item[0].numel() == item.shape[1]
    }
    if len(set(widths.values())) <= 1:
        return next(iter(widths), 0)
    if classes in widths.values():
        return next(index for index, width in widths.items() if width == classes)
    last_layer = [len(weight) for weight in module.parameters() if weight.ndim > 1][-1:]
    if [widths.get(0)] == last_layer and widths[0] == min(widths.values()):
        return 0
    parts = ", ".join(f"{width} values at {index}" for index, width in widths.items())
    raise UsageError(f"the model returns {parts}; give the place of the class scores as `output` in a card")


def _unwrap(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        known = [key for key in SCORE_KEYS if key in output] or list(output)
        if not known or (len(known) > 1 and known[0] not in SCORE_KEYS):
            raise UsageError(f"the model returns the keys {known}; give that of the class scores as `output` in a card")
        return _unwrap(output[known[0]])
    if isinstance(output, tuple | list) and output:
        return _unwrap(output[0])
    if hasattr(output, "logits"):
        return _unwrap(output.logits)
    raise UsageError(f"the model must return class scores, not {type(output).__name__}")


def _with_softmaxes_giving(value: float) -> Any:
    """A mode in which every softmax and sigmoid gives this value. Only this private kind reaches TorchScript."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            return result.fill_(value) if func.__name__.partition(".")[0] in SOFTMAXES else result

    return Mode()


class _LastSoftmax(TorchFunctionMode):
    """Remembers the input and output of the latest softmax or sigmoid."""

    before = after = torch.empty(0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").partition(".")[0] not in SOFTMAXES:
            return func(*args, **kwargs)
        self.before = (args[0] if args else kwargs["input"]).clone()
        self.after = func(*args, **kwargs)
        return self.after

    def made(self, scores: Tensor) -> bool:
        return self.after.numel() == scores.numel() and torch.equal(self.after.flatten(), scores.flatten())
