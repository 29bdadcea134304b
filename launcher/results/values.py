"""The values of metrics: numbers where they are numbers, and always something that JSON can hold."""

import math
import re
from collections.abc import Collection
from typing import Any, TypeGuard

from launcher.runs.secrets import mask

_MAX_TEXT = 200
_NUMBER = re.compile(r"([-+]?(?:[0-9]{1,30}(\.[0-9]+)?|(\.[0-9]+))([eE][-+]?[0-9]+)?)(?:\.| ?%)?")


def as_value(value: Any) -> Any:
    """Return a plain value as a record keeps it: a number that is given as text as a number, and NaN as text."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return parse_value(value)
    if isinstance(value, int) and abs(value) >= 2**63:  # No table or stored series could hold it.
        return str(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def masked(value: Any, secrets: Collection[bytes]) -> Any:
    """Return a value without these secrets, as where a script saves its configuration with its results."""
    if not isinstance(value, str):
        return value
    return (
        mask(value.encode(errors="surrogatepass"), secrets)
        .decode(errors="surrogatepass")
        .encode(errors="replace")
        .decode()
    )


def is_number(value: Any) -> TypeGuard[float]:
    """Tell whether a metric's value is one that a mean can take."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def is_undefined(value: Any) -> bool:
    """Tell whether a metric's value stands where a number would: NaN, infinity or null."""
    return value is None or str(value).lower().lstrip("+-") in ("nan", "inf", "infinity")


def is_text(value: Any) -> bool:
    """Tell whether a metric's value is a word, such as a dataset's name."""
    return isinstance(value, str) and not is_undefined(value)


def parse_value(text: str) -> Any:
    """Parse text as a number if it is one. A full stop or a percent sign may follow."""
    number = _NUMBER.fullmatch(text.strip())
    if number is None:
        return text.strip()[:_MAX_TEXT]
    return as_value(float(number[1])) if any(number.groups()[1:]) else as_value(int(number[1]))
