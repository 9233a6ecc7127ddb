"""A classifier: a module, and what is needed to feed it and read its answer."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..data.preprocessing import Preprocessing
from ..disk import file_sha256
from ..results.manifest import ModelIdentity
from .class_index import ClassIndex
from .logits import Logits, made_up_image
from .own_preprocessing import fingerprint_of


@dataclass(frozen=True)
class Classifier:
    """A model with its preprocessing and class names, as `load_model` returns it."""

    name: str
    module: Logits  # from a batch in [0, 1], already resized and cropped, to logits
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    class_aliases: tuple[tuple[str, ...], ...] = ()  # for each class, what else a label may call it
    names_known: bool = False  # otherwise the names are only the indices
    weights_file: str | None = None
    code_file: str | None = None
    other_files: tuple[str, ...] = ()  # that it was built from
    in_half: nn.Module | None = None  # as its own library runs it, if in half precision; takes `own_view`'s result
    weights_key: str | None = None  # if that file holds several sets
    assumptions: tuple[str, ...] = ()  # what had to be guessed, in words

    def __repr__(self) -> str:
        return f"Classifier({self.name!r}, {len(self.class_names)} classes, input {self.preprocessing.crop})"

    @cached_property
    def classes(self) -> ClassIndex:
        return ClassIndex(self.class_names, self.class_aliases)

    def identity(self) -> ModelIdentity:
        return ModelIdentity(
            name=self.name,
            weights_sha256=weights_sha256(self.module.module),
            weights_file=self.weights_file,
            weights_key=self.weights_key,
            weights_file_sha256=self.weights_file and file_sha256(self.weights_file),
            code_sha256=self.code_file and file_sha256(self.code_file),
            fingerprint=self.module.fingerprint(made_up_image(self.preprocessing)),
            preprocess_fingerprint=fingerprint_of(self.preprocessing),
            preprocessing=self.preprocessing.as_json(),
            class_names=list(self.class_names),
        )


def weights_sha256(module: nn.Module) -> str:
    """A hash of the weights themselves, whatever kind of file they came in."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            digest.update(tensor.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
