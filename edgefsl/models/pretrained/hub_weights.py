"""Published weights, each pinned to one revision and hash."""

import errno
import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from edgefsl.errors import ModelError
from edgefsl.hub import clamp_hub_timeout

_WEIGHTS_FILE = "model.safetensors"
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

log = logging.getLogger(__name__)


class NoNetworkError(ModelError):
    """The hub cannot be reached."""


@dataclass(frozen=True)
class HubWeights:
    prefix: str  # prepended to each tensor's name in a graph
    repository: str
    revision: str
    sha256: str
    credit: str

    def load_tensors(self) -> dict[str, np.ndarray]:
        for force_download in (False, True):  # the hub client's cache may hold a corrupt copy
            weights = self._download_weights(force_download)
            if hashlib.sha256(weights).hexdigest() == self.sha256:
                return safetensors.numpy.load(weights)
        raise ModelError(f"the weights from {self.repository} do not have the expected hash, so they were not used.")

    def _download_weights(self, force_download: bool) -> bytes:
        import huggingface_hub as hub

        timeout = clamp_hub_timeout()
        try:
            if force_download or not hub.try_to_load_from_cache(self.repository, _WEIGHTS_FILE, revision=self.revision):
                log.info("Downloading weights from huggingface.co/%s", self.repository)
                # With no network this fails at once, where the download would retry for half a minute.
                url = hub.hf_hub_url(self.repository, _WEIGHTS_FILE, revision=self.revision)
                hub.get_hf_file_metadata(url, timeout=timeout)
            path = hub.hf_hub_download(
                self.repository, _WEIGHTS_FILE, revision=self.revision, force_download=force_download
            )
            return Path(path).read_bytes()
        except Exception as error:  # the hub client lets its HTTP library's exceptions through
            reason = getattr(error, "strerror", None) or type(error).__name__
            if getattr(error, "errno", None) in _DISK_ERRNOS:
                advice = "Free some disk space, or set HF_HUB_CACHE to a writable directory."
                raise ModelError(f"cannot download to {hub.constants.HF_HUB_CACHE}: {reason}. {advice}") from None
            raise NoNetworkError(f"downloading {self.repository} failed ({reason})") from error


MOBILENET = HubWeights(
    prefix="features.mobilenet.",
    repository="timm/mobilenetv4_conv_small.e2400_r224_in1k",
    revision="331fb803779522b685cf942e15f914fb6741c1eb",
    sha256="7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    credit="trained on ImageNet-1k by Ross Wightman (Apache-2.0)",
)
DINO = HubWeights(
    prefix="features.dino.",
    repository="timm/vit_small_patch14_dinov2.lvd142m",
    revision="4610ca143709d58a633b6397a74412c2c3842454",
    sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    credit="DINOv2 by Oquab and others, Meta AI (Apache-2.0)",
)
