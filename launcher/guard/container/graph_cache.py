"""Gives each version of the job's code its own cache of torch.compile, where torch cannot tell them apart itself."""

import os
from typing import Any

_FOLDER, _TAG = "TORCHINDUCTOR_CACHE_DIR", "TORCH_COMPILE_CACHE_KEY_TAG"


def attach(torch: Any) -> None:
    """Torch keeps whole graphs from 2.5 on. It heeds the tag from 2.6.0, but NGC's 2.6.0a0 is from before that."""
    if torch.__version__.startswith(("2.5.", "2.6.")) and _FOLDER in os.environ and _TAG in os.environ:
        os.environ[_FOLDER] = os.path.join(os.environ[_FOLDER], os.environ.pop(_TAG))
