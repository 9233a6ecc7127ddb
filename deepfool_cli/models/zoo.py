"""The architectures that have names: torchvision's and timm's."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import UsageError, did_you_mean, failing_as
from . import fine_tuned, pretrained
from .card import Card
from .checkpoint import Checkpoint, load_strictly, read_checkpoint, rename_keys
from .class_files import ClassNames
from .class_index import wordnet_ids

AUXILIARY_HEAD = re.compile(r"(^|\.)(AuxLogits|aux1|aux2)\.")  # used only in training
# timm lists the width of a CLIP embedding as a class count. Those are multiples of this, and no class count is.
EMBEDDING_MULTIPLE = 64
OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")


@dataclass(frozen=True)
class Built:
    """A module with its weights in place, and what its source knows about it."""

    name: str
    module: nn.Module
    preset: dict[str, Any] = field(default_factory=dict)  # preprocessing, in a card's keys
    classes: ClassNames = field(default_factory=ClassNames)
    weights_file: str | None = None
    code_file: str | None = None
    preprocess: Callable[[Any], Any] | None = None  # the source's own, from a Pillow image to the model's input
    other_files: tuple[str, ...] = ()
    in_half: nn.Module | None = None  # see `Classifier`
    weights_key: str | None = None
    assumptions: tuple[str, ...] = ()

    def loaded_from(self, checkpoint: Checkpoint) -> Built:
        return replace(
            self,
            classes=checkpoint.classes if checkpoint.classes.names else self.classes,
            weights_file=checkpoint.file,
            weights_key=checkpoint.key,
            assumptions=checkpoint.assumptions + self.assumptions,
        )


def _models() -> Any:
    import torchvision  # which takes two seconds that the user's own model can do without

    return torchvision.models


def torchvision_names() -> list[str]:
    return _models().list_models(module=_models())


def imagenet_names() -> tuple[str, ...]:
    return tuple(_models().ResNet18_Weights.DEFAULT.meta["categories"])


def imagenet_aliases() -> tuple[tuple[str, ...], ...]:
    return tuple((wordnet_id,) for wordnet_id in wordnet_ids())


def torchvision_entries(architecture: str) -> dict[str, Any]:
    """An architecture's weights entries that can classify, DEFAULT among them."""
    entries = _models().get_model_weights(architecture).__members__
    return {name: entry for name, entry in entries.items() if entry.meta.get("categories")}


def preset_of(entry: Any) -> dict[str, Any]:
    transform = entry.transforms()
    return {
        "resize": transform.resize_size[0],
        "crop": transform.crop_size[0],
        "interpolation": transform.interpolation.value,
        "mean": transform.mean,
        "std": transform.std,
    }


def build_torchvision(card: Card, progress: bool) -> Built:
    architecture, _, entry_name = card.architecture.partition(":")
    architecture, entry_name = architecture.lower(), entry_name.upper() or "DEFAULT"
    if architecture not in torchvision_names():
        hint = did_you_mean(architecture, torchvision_names()) or "; see `deepfool models list`"
        raise UsageError(f"unknown model {card.architecture!r}{hint}")
    entries = torchvision_entries(architecture)
    if entry_name not in entries:
        raise UsageError(f"{architecture} has no classifier weights {entry_name}, only {', '.join(entries)}")
    entry = entries[entry_name]
    preset = preset_of(entry)

    # What torchvision's builders set when they load weights themselves.
    options: dict[str, Any] = {}
    if architecture in ("googlenet", "inception_v3"):
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
    elif architecture.startswith("vit_"):
        crop = card.preprocessing.get("crop", preset["crop"])
        options = {"image_size": crop if isinstance(crop, int) else crop[0]}

    def construct(class_count: int) -> nn.Module:
        module = _models().get_model(architecture, num_classes=class_count, **options | card.arguments)
        if card.preprocessing.get("channels") == 1:
            _make_first_layer_grey(module)
        return module

    path = card.weights or pretrained.torchvision_weights(architecture, entry, progress)
    checkpoint = read_checkpoint(path)
    state = {key: value for key, value in checkpoint.state.items() if not AUXILIARY_HEAD.search(key)}
    state = {OLD_DENSENET_KEY.sub(r"\1\2.", key): value for key, value in state.items()}
    names = tuple(entry.meta["categories"])
    built = _fit(construct, len(names), checkpoint._replace(state=state), architecture, preset, ClassNames(names))
    return replace(built, name=f"{architecture}:{entry.name}")


def build_timm(card: Card) -> Built:
    try:
        import timm
    except ImportError as error:
        raise UsageError(f"{card.architecture} needs timm: pip install timm") from error
    name = card.architecture.removeprefix("timm:")
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        known = timm.list_pretrained() if "." in name else timm.list_models()
        raise UsageError(f"unknown timm model {name!r}{did_you_mean(name, known)}")
    name = f"{config.architecture}.{config.tag}" if config.tag else name
    channels = card.preprocessing.get("channels", config.input_size[0])

    def construct(class_count: int) -> nn.Module:
        return timm.create_model(name, num_classes=class_count, in_chans=channels, **card.arguments)

    preset = _timm_preset(name, config)
    classes = ClassNames(imagenet_names() if config.num_classes == 1000 else ())
    if card.weights:
        checkpoint = read_checkpoint(card.weights)
        return _fit(construct, config.num_classes or 1000, checkpoint, f"timm:{name}", preset, classes)
    if not config.hf_hub_id or config.num_classes % EMBEDDING_MULTIPLE == 0:
        raise UsageError(f"timm:{name} has no published classifier weights; give yours with --weights")
    path = pretrained.hub_weights(config.hf_hub_id)
    with _NoRandomInit():  # timm's own loading, since it renames the keys of older files
        module = timm.create_model(name, True, pretrained_cfg_overlay={"file": path}, in_chans=channels).eval()
    return Built(f"timm:{name}", module, preset, classes, path)


def _timm_preset(name: str, config: Any) -> dict[str, Any]:
    crop = list(config.input_size[1:])
    resize = [math.floor(side / config.crop_pct) for side in crop]
    if config.crop_mode != "squash" and (config.crop_mode != "center" or resize[0] != resize[1]):
        raise UsageError(f"timm:{name} pads its input or crops it to an oblong, which is not supported")
    return {
        "resize": resize if config.crop_mode == "squash" else resize[0],
        "crop": crop,
        "interpolation": config.interpolation,
        "mean": list(config.mean),
        "std": list(config.std),
    }


def _fit(
    construct: Callable[[int], nn.Module],
    usual_count: int,
    checkpoint: Checkpoint,
    name: str,
    preset: dict[str, Any],
    classes: ClassNames,
) -> Built:
    """Build the architecture with the classes, stem and head that the checkpoint has, and load it."""
    state, assumptions = checkpoint.state, []
    with _NoRandomInit():
        with failing_as(UsageError, f"cannot build {name} with the card's arguments", TypeError):
            module = construct(usual_count)
        expected = module.state_dict()
        head_key = next(key for key in reversed(expected) if expected[key].shape[:1] == (usual_count,))
        state = rename_keys(state, expected)
        if (head := state.get(head_key)) is not None and head.ndim and len(head) != usual_count:
            module = construct(len(head))
        if fine_tuned.has_cifar_stem(module, state):
            state = fine_tuned.with_cifar_stem(module, state)
            preset = preset | dict.fromkeys(("resize", "crop"), fine_tuned.CIFAR_SIDE)
            module.set_submodule("fc", nn.Linear(*state.get("fc.weight", expected["fc.weight"]).shape[::-1]))
            assumptions.append(
                "assuming that its 3 x 3 stem is CIFAR's, with no stride or pooling; if not, write a card"
            )
        advice = partial(fine_tuned.card_to_start_from, checkpoint, name, state, preset)
        assumptions += fine_tuned.fit_head(module, state, head_key.rpartition(".")[0], advice)
    load_strictly(module, state, checkpoint.file, name)
    return Built(name, module.eval(), preset, classes, assumptions=tuple(assumptions)).loaded_from(checkpoint)


def _make_first_layer_grey(module: nn.Module) -> None:
    first = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    first.in_channels, first.weight = 1, nn.Parameter(first.weight.detach()[:, :1].clone())


class _NoRandomInit(TorchFunctionMode):
    """Drawing initial weights takes longer than loading the real ones, which replace them all."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "kaiming_normal_"):
            with torch.no_grad():
                return (args[0] if args else kwargs["tensor"]).zero_()
        return func(*args, **kwargs)
