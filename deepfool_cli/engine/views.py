"""The other ways in which a saved file may reach the model. A file fools the model only if it does so in them all.

The first way, through Pillow and the model's own preprocessing, is the one that gives the gradients.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ..data.decode import to_pillow
from ..data.uploads import Upload, promised
from ..network.passes import Network
from ..settings import Service
from .spaces.canvas import Canvas, Rendering


class View(NamedTuple):
    applies: Callable[[Canvas], bool]
    of_file: Callable[[Canvas, Rendering], Tensor]  # on the CPU, for one file
    logits: Callable[[Tensor], Tensor]  # from a batch of those, on the model's device
    is_upload: bool = False


def views_of(network: Network, service: Service) -> list[View]:
    # torchvision resizes a tensor with other rounding than Pillow's.
    views = [View(_is_resized_by_torchvision, _as_tensor, network.logits)]
    if in_half := network.in_half:  # a transformers model that was saved in half precision is also served in it

        def half_logits(canvas: Canvas, file: Rendering) -> Tensor:
            assert canvas.preprocessing.own_view
            return in_half(canvas.preprocessing.own_view.model_input(to_pillow(file.pixels)))

        views.append(View(lambda canvas: bool(canvas.preprocessing.own_view), half_logits, lambda logits: logits))
    return views + [View(bool, partial(_uploaded, upload), network.logits, True) for upload in promised(service)]


def _uploaded(upload: Upload, canvas: Canvas, file: Rendering) -> Tensor:
    return canvas.uploaded_view(file.pixels, upload)


def _is_resized_by_torchvision(canvas: Canvas) -> bool:
    return canvas.resizes and not canvas.preprocessing.own_view


def _as_tensor(canvas: Canvas, file: Rendering) -> Tensor:
    return canvas.tensor_view(file.pixels)
