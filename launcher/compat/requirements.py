"""The conditions that an image states in NVIDIA_REQUIRE_*: space is OR, comma is AND.

The container hook evaluates them only at the start, and under CDI nobody does. The grammar is that of
https://github.com/NVIDIA/libnvidia-container/blob/main/src/cli/dsl.c
"""

import operator
import re
from collections.abc import Mapping

from launcher.compat.versions import parse_version
from launcher.host import Gpu, Host

_COMPARE = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def stated_requirements(env: Mapping[str, str]) -> dict[str, str]:
    """Return the NVIDIA_REQUIRE_* variables that the container hook would enforce."""
    if env.get("NVIDIA_DISABLE_REQUIRE", "").lower() in ("1", "t", "true"):
        return {}
    return {
        name: value
        for name, value in env.items()
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    }


def is_met(requirement: str, host: Host, gpu: Gpu) -> bool | None:
    """Evaluate one requirement; the answer is None if it depends on something that we cannot read."""
    alternatives = [
        [_holds(condition, host, gpu) for condition in alternative.split(",") if condition]
        for alternative in requirement.split()
    ]
    if not alternatives or any(all(results) for results in alternatives):
        return True
    return False if all(False in results for results in alternatives) else None


def _holds(condition: str, host: Host, gpu: Gpu) -> bool | None:
    match = re.fullmatch(r"([a-z]+)([<>!]=|[<>=])([a-z0-9_.]+)", condition.lower())
    if not match:
        return None
    key, sign, value = match.groups()
    if key == "brand":
        return _COMPARE[sign](gpu.brand, value) if gpu.brand and sign in ("=", "!=") else None
    found = {"cuda": host.cuda, "driver": parse_version(host.driver), "arch": gpu.capability}.get(key)
    wanted = parse_version(value)
    if found is None or wanted is None:
        return None
    return bool(_COMPARE[sign]((*found, 0, 0, 0)[:4], (*wanted, 0, 0, 0)[:4]))
