"""Stand-in GPU hosts on a real Docker engine. Only NVIDIA's driver and container toolkit are stood in for."""

from tests.bench.box import Box
from tests.bench.cards import A100, A6000, K80, RTX3090, RTX5090, T4, card
from tests.bench.engine import ENGINE_KIND, Engine, OwnEngine
from tests.bench.images import BASH_IMAGE, NGC_IMAGE
from tests.bench.machine import Machine
from tests.bench.registry import Registry
from tests.bench.users import OTHER_USER
from tests.bench.waiting import until

__all__ = [
    "A100",
    "A6000",
    "BASH_IMAGE",
    "ENGINE_KIND",
    "K80",
    "NGC_IMAGE",
    "OTHER_USER",
    "RTX3090",
    "RTX5090",
    "T4",
    "Box",
    "Engine",
    "Machine",
    "OwnEngine",
    "Registry",
    "card",
    "until",
]
