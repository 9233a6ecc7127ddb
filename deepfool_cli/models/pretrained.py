"""Getting published weights: from a local cache, else from Hugging Face, else from torchvision's URL."""

import os
import re
import socket
from contextlib import suppress
from typing import Any

import huggingface_hub
import huggingface_hub.constants
import torch

from ..disk import file_sha256
from ..errors import UsageError, failing_as, reason

SILENT_SECONDS = 30  # a download that sends nothing for this long has failed
HUB_FILE = "model.safetensors"
# For these families the timm organisation hosts torchvision's own weights, under torchvision's keys.
MIRRORED = re.compile(r"(wide_)?resnet\d.*|resnext\d.*|densenet\d+")
MIRROR_TAGS = {"IMAGENET1K_V1": "tv_in1k", "IMAGENET1K_V2": "tv2_in1k"}


def mirror_of(architecture: str, entry_name: str) -> str | None:
    if MIRRORED.fullmatch(architecture) and entry_name in MIRROR_TAGS:
        return f"timm/{architecture}.{MIRROR_TAGS[entry_name]}"
    return None


def torchvision_weights(architecture: str, entry: Any, progress: bool) -> str:
    """The path of the file that holds a torchvision weights entry."""
    path = os.path.join(torch.hub.get_dir(), "checkpoints", os.path.basename(entry.url))
    # torchvision ends each file's name with the start of its hash; torch.hub trusts the name alone.
    digest = os.path.splitext(path)[0].rpartition("-")[2]
    if os.path.isfile(path) and file_sha256(path).startswith(digest):
        return path
    if repository := mirror_of(architecture, entry.name):
        with suppress(UsageError):
            return hub_weights(repository)
    usual_timeout = socket.getdefaulttimeout()
    try:
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        socket.setdefaulttimeout(SILENT_SECONDS)  # torch's downloader takes no timeout of its own
        torch.hub.download_url_to_file(entry.url, path, hash_prefix=digest, progress=progress)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"cannot get the weights {architecture}:{entry.name}: {reason(error)}. "
            f"Download {entry.url} to {os.path.dirname(path)}, or name other weights"
        ) from error
    finally:
        socket.setdefaulttimeout(usual_timeout)
    return path


def hub_weights(repository: str) -> str:
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, HUB_FILE), str):
        return cached
    with failing_as(UsageError, f"cannot get {repository} from Hugging Face"):
        return huggingface_hub.hf_hub_download(repository, HUB_FILE)
