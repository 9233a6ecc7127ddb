"""What a job needs torch for: its model, the workers, and the way from an input's content to its row and file."""

import platform
from collections.abc import Callable, Iterable
from importlib import metadata
from typing import NamedTuple

import numpy
import PIL
import torch

from .. import __version__, machine
from ..data.decode import Content, pixel_count, read
from ..data.inputs import Input, sha256_of
from ..data.listing import Listing, even_sample
from ..disk import file_stamp
from ..engine.outcome import Outcome
from ..engine.spaces.source import Source
from ..errors import ImageError, UnseenMaskError, UsageError, failing_as
from ..models.card import card_for
from ..models.load import load
from ..network.devices import as_current, choose_device, true_float32
from ..results.manifest import Manifest
from ..results.rows import Row
from ..settings import Request
from .class_naming import with_classes_named
from .inbox import Task
from .workers import Codec, Workers

MASK_TRIALS = 20

Keep = Callable[[Input, Row, bytes | None], None]


class _Read(NamedTuple):
    content: Content | ImageError
    label: int | None = None


class Setup:
    def __init__(self, request: Request, device_name: str | None, shows_downloads: bool) -> None:
        torch.set_num_threads(machine.cores())
        self._request, self._settings = request, request.settings
        self._card, self._device = card_for(request.options), choose_device(device_name)
        with as_current(self._device):
            self._classifier = load(self._card, shows_downloads)

    def prepare(self, listing: Listing, stored: Manifest | None, count: int | None, batch_size: int | None) -> Manifest:
        """Call once the first inputs are known, since they may name the classes. A stream has no `count`."""
        card, device, self._streaming = self._card, self._device, count is None
        self._classifier = classifier = with_classes_named(self._classifier, self._request, stored, listing)
        if self._settings.mask:
            self._refuse_an_unseen_mask(even_sample(listing.chosen or list(listing.met.values()), MASK_TRIALS))
        self._workers = Workers(classifier, self._settings, device, batch_size, count, may_fork=True)
        with true_float32(device, classifier.module):
            identity = classifier.identity()

        files = (card.path, card.classes_file, classifier.weights_file, classifier.code_file, *classifier.other_files)
        libraries = {library.__name__: library.__version__ for library in (torch, PIL, numpy)}
        libraries["torchvision"] = metadata.version("torchvision")
        return Manifest(
            self._request,
            identity,
            doubts=self._workers.doubts(),
            assumptions=list(classifier.assumptions),
            versions={"deepfool": __version__, "python": platform.python_version(), **libraries},
            device=str(device),
            model_files={path: file_stamp(path) for path in files if path},
        )

    def attack(self, inputs: Iterable[Input], keep: Keep, tick: Callable[[], None]) -> None:
        def deliver(item: Input, result: tuple[Row, bytes | None]) -> None:
            row, file = result
            keep(item, row._replace(input=item.path, name=item.name), file)

        self._workers.run(map(self._task, inputs), Codec(self._decode, self._encode), deliver, self._streaming, tick)

    def _refuse_an_unseen_mask(self, inputs: list[Input]) -> None:
        """If it reaches the model in any of them, the others can have `error` rows."""
        unseen = None
        for item in inputs:
            try:
                self._decode(self._task(item).content)
            except UnseenMaskError as error:
                unseen = UsageError(f"{error}, as in {item.path}")
            except ImageError:
                continue
            else:
                return
        if unseen:
            raise unseen

    def _task(self, item: Input) -> Task:
        """Inputs are read here, in order, since a compressed data set can only be read forwards."""
        try:
            with failing_as(ImageError, "its label", UsageError):  # only a stream's are not checked beforehand
                label = None if item.label is None else self._classifier.classes.find(item.label)
            content = item.read(rounded=not self._settings.evaluates)
        except ImageError as error:
            return Task(item, _Read(error), 0)
        return Task(item, _Read(content, label), pixel_count(content))

    def _decode(self, given: _Read) -> Source:
        if isinstance(given.content, ImageError):
            raise given.content
        preprocessing = self._classifier.preprocessing
        picture = read(given.content, preprocessing.channels, self._settings.white_level)
        return Source.of(picture, preprocessing, self._settings, given.label)

    def _encode(self, given: _Read, outcome: Outcome) -> tuple[Row, bytes | None]:
        sha256 = None if isinstance(given.content, ImageError) else sha256_of(given.content)
        return outcome.row._replace(input_sha256=sha256).rounded(), outcome.file()
