"""Labelled images in any of the forms that `evaluate` takes, a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..errors import UsageError
from .arguments import Classes, Images, as_batch, one_each

Data = Images | Dataset[Any] | Iterable[Any]
BATCH_SIZE = 64  # of the reading; the search has its own
KEYS = (("image", "images", "img", "pixel_values"), ("label", "labels"))


class Labelled(NamedTuple):
    images: Tensor | Sequence[Image.Image]
    labels: Classes


def batches(data: Any, labels: Classes | None) -> tuple[Iterator[Labelled], int | None]:
    """And the number of images, if that is known without reading them."""
    if _are_images(data):
        whole = _labelled(data, labels)
        places = (slice(first, first + BATCH_SIZE) for first in range(0, len(whole.images), BATCH_SIZE))
        return (Labelled(whole.images[place], whole.labels[place]) for place in places), len(whole.images)
    if labels is not None:
        raise UsageError("labels go with a tensor, an array or Pillow images; a Dataset or DataLoader brings its own")
    if isinstance(data, Dataset):
        return _of_items(data), _length(data)
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UsageError(f"the data must be images, a Dataset or a DataLoader, not {type(data).__name__}")
    count = _length(data.sampler) if isinstance(data, DataLoader) else None
    return (_labelled(*_pair(batch)) for batch in data), count


def _are_images(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) and all(isinstance(item, Image.Image) for item in data)
    return is_list or isinstance(data, Tensor | np.ndarray | Image.Image)


def _length(data: Any) -> int | None:
    with suppress(TypeError):
        return len(data)
    return None


def _of_items(data: Any) -> Iterator[Labelled]:
    by_index = isinstance(data, Sized) and not isinstance(data, IterableDataset)
    items = map(_pair, (data[index] for index in range(len(data))) if by_index else data)
    while some := list(islice(items, BATCH_SIZE)):
        images: Any = [image for image, _ in some]
        if not isinstance(images[0], Image.Image):
            if len({image.shape for image in images}) > 1:
                raise UsageError("a Dataset's tensors must all be the same size; give Pillow images, or resize them")
            images = torch.stack(images) if isinstance(images[0], Tensor) else np.stack(images)
        yield _labelled(images, [label for _, label in some])


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = [next((key for key in spellings if key in item), None) for spellings in KEYS]
        item = [item[key] for key in keys if key]
    if not isinstance(item, list | tuple) or len(item) < 2:
        raise UsageError("each item must be an image and its label, or a batch of each: a pair, or a dict of the two")
    return item[0], item[1]


def _labelled(images: Images, labels: Any) -> Labelled:
    batch = as_batch(images)
    if (classes := one_each(labels, len(batch), "labels")) is None:
        raise UsageError("robust accuracy needs labels: a list, an array or a tensor, with one class for each image")
    return Labelled(batch, classes)
