"""Whatever a model returns, as one logit a class."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.preprocessing import Preprocessing
from ..errors import UsageError, reason

SCORE_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities", "pred")
SIGMOIDS = ("sigmoid", "sigmoid_", "special_expit")
SOFTMAXES = ("softmax", "_softmax", "special_softmax", *SIGMOIDS)
# What each function gives when the sigmoid that is written with it gives p, or 1 − p.
GIVING: dict[str, Callable[[float], float]] = {
    **dict.fromkeys(SOFTMAXES, lambda p: p),
    "exp": lambda p: 1 / p - 1,
    "tanh": lambda p: 2 * p - 1,
}
FAR_OUTSIDE = 50  # times the range of a pixel
ONE_ANSWER = "only a model that picks one class for each image can be measured"


def made_up_image(preprocessing: Preprocessing) -> Tensor:
    """One fixed, made-up image in [0, 1], to try a model on. It leaves torch's random state alone."""
    shape = (1, preprocessing.channels, *preprocessing.crop)
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return (nn.functional.avg_pool2d(noise, 5, stride=1, padding=2) * 3 - 1).clamp(0, 1)


def device_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def padded(images: Tensor, size: int) -> Tensor:
    """Filled up with copies of the last image, which leave a lone image's batch with that image's own statistics."""
    spare = size - len(images)
    return torch.cat([images, images[-1:].expand(spare, -1, -1, -1)]) if spare else images


class Logits(nn.Module):
    """Normalises a batch in [0, 1], runs the model, and returns [N, classes] logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        module: nn.Module,
        preprocessing: Preprocessing,
        part: int | str | None = None,
        classes: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`part` of the output holds the scores. If it is not given, the number of `classes` may show which."""
        super().__init__()
        self.module, self.training = module, False
        self._takes_bgr = bool(preprocessing.own_view and preprocessing.own_view.reverses_channels)
        device = device or device_of(module) or torch.device("cpu")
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
        could_be = bool(scores.min() >= 0 and scores.max() <= 1) and not self._ends_in_softmax
        self._says_yes_above: float | None = None  # for a model with a sigmoid for each class
        if scores.shape[1] == 1:
            self._gives_probabilities = self._ends_in_softmax or (could_be and self._is_a_probability(image))
            return
        self._gives_probabilities = bool(scores.min() >= 0 and abs(scores[0].sum() - 1) < 1e-5)
        if self._ends_in_softmax and softmax.name in SIGMOIDS:
            self._says_yes_above, scores = 0, softmax.before.reshape(scores.shape)
        elif could_be and not self._gives_probabilities and self._follows_sigmoids(image):
            self._says_yes_above = 0.5
        self.refuse_several_answers(scores)

    def forward(self, images: Tensor) -> Tensor:
        if (size := self.fixed_batch_size) is None:
            return self._logits(images)
        return torch.cat([self._logits(padded(part, size)) for part in images.split(size)])[: len(images)]

    def answer(self, model_input: Tensor) -> int:
        """For one input that is already normalised."""
        batch = model_input.to(self.mean.device).expand(self.fixed_batch_size or 1, -1, -1, -1)
        scores = self._scores_in(self.module(batch), len(batch))[0]
        return int(scores.argmax() if len(scores) > 1 else scores > 0.5 * self._gives_probabilities)

    def refuse_several_answers(self, logits: Tensor) -> None:
        """A new leader among several answers of yes changes no decision."""
        if self._says_yes_above is not None and ((logits > self._says_yes_above).sum(1) > 1).any():
            raise UsageError(
                f"several of the model's sigmoids exceed 0.5 at once, as a multi-label model's do, but {ONE_ANSWER}. "
                "If its answer is the highest of them, have it return the logits from before the sigmoid"
            )

    @torch.no_grad()
    def fingerprint(self, image: Tensor) -> list[float]:
        """Two models that agree on these, and on their weights, are taken to be the same."""
        with _LastSoftmax() as softmax:
            scores = self._scores(image.to(self.mean.device).repeat(self.fixed_batch_size or 1, 1, 1, 1))
        return (softmax.before if self._ends_in_softmax else scores).flatten()[:64].nan_to_num().tolist()

    @torch.no_grad()
    def _is_a_probability(self, image: Tensor) -> bool:
        """For a single score in [0, 1], where a logit may lie too. But a logit leaves that range for some input."""
        if self._follows_sigmoids(image):
            return True
        zero = torch.zeros_like(image)
        far = (sign * FAR_OUTSIDE * change for change in (image - 0.5, zero + 1) for sign in (1, -1))
        for other in (zero, zero + 1, 1 - image, *far):
            with suppress(Exception):  # the user's model can raise anything
                if abs(float(self._scores(other)[0]) - 0.5) > 0.5:
                    return False
        raise UsageError(
            "the model's one score stays between 0 and 1, so it may be a probability or a logit. End it with "
            "torch.sigmoid, or have it return a score for each of the two classes"
        )

    @torch.no_grad()
    def _follows_sigmoids(self, image: Tensor) -> bool:
        """Whether the scores are probabilities in a way that `_LastSoftmax` misses: written out, inside TorchScript,
        as a mean of several, or as one column of a softmax."""
        found = []
        for value in (0.25, 0.75):
            with _with_sigmoids_giving(value):
                found.append(round(float(self._scores(image)[0].mean()), 4))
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


def _with_sigmoids_giving(value: float) -> Any:
    """A mode in which every softmax and sigmoid gives this value, however it is written. Only this private kind
    reaches TorchScript."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            giving = GIVING.get(func.__name__.partition(".")[0])
            return result.fill_(giving(value)) if giving else result

    return Mode()


class _LastSoftmax(TorchFunctionMode):
    """Remembers the input and output of the latest softmax or sigmoid."""

    before = after = torch.empty(0)
    name = ""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(func, "__name__", "").partition(".")[0]) not in SOFTMAXES:
            return func(*args, **kwargs)
        self.name = name
        self.before = (args[0] if args else kwargs["input"]).clone()
        self.after = func(*args, **kwargs)
        return self.after

    def made(self, scores: Tensor) -> bool:
        return self.after.numel() == scores.numel() and torch.equal(self.after.flatten(), scores.flatten())
