"""Sizes, durations and lists of names, as people type and read them."""

import math
import re
from collections.abc import Collection
from datetime import datetime, timedelta

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([mgt])(?:i?b?))?")
_MIB_PER = {"m": 1, "g": 1024, "t": 1024**2}
_MAX_MIB = 1024**3

_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")
_DATE = re.compile(r"\s*[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SPAN = re.compile(rf"({_NUMBER})\s*(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)(?![a-z])\s*")
_SECONDS_PER = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_SECONDS = 3650 * 86400


def parse_size(text: str) -> int:
    """Parse a size into MiB, rounded up. `10G`, `10GB` and `10GiB` are all 10 x 1024 MiB."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512MiB or 10GiB")
    number, unit = match.groups()
    if not unit:
        raise ValueError(f"{number} has no unit; write {number}GiB or {number}MiB")
    mib = math.ceil(float(number) * _MIB_PER[unit])
    if not 0 < mib <= _MAX_MIB:
        raise ValueError(f"{text!r} is not between 1MiB and 1024TiB")
    return mib


def parse_duration(text: str) -> float:
    """Parse `90s`, `1h30m`, `2d` or Slurm's `[D-]HH:MM:SS` into seconds."""
    typed = text.strip().lower()
    if typed == "0":
        return 0.0
    if re.fullmatch(_NUMBER, typed):
        raise ValueError(f"{typed} has no unit; write {typed}s, {typed}m or {typed}h")
    if clock := _CLOCK.fullmatch(typed):
        spans = list(zip(clock.groups("0"), "dhms", strict=True))
    elif typed and not _SPAN.sub("", typed):
        spans = _SPAN.findall(typed)
    else:
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 1h30m, 2d or 12:30:00")
    seconds = sum(float(number) * _SECONDS_PER[unit[0]] for number, unit in spans)
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{text!r} is over the limit of 3650 days")
    return seconds


def parse_moment(text: str, now: float) -> float:
    """Parse a date or a time such as `2024-03-01 14:30`, or a duration before now, into a Unix time."""
    if not _DATE.match(text):
        try:
            return now - parse_duration(text)
        except ValueError as error:
            raise ValueError(f"{error}; or a date, like 2024-03-01") from None
    return datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()


def parse_end(text: str, now: float) -> float:
    """Parse a date, a time of day such as `18:00`, or a duration from now, into a Unix time."""
    if clock := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?", text.strip()):
        hour, minute, second = map(int, clock.groups("0"))
        today = datetime.fromtimestamp(now).replace(hour=hour, minute=minute, second=second, microsecond=0)
        return (today if today.timestamp() > now else today + timedelta(days=1)).timestamp()
    moment = parse_moment(text, now)
    return moment if _DATE.match(text) else 2 * now - moment


def format_size(mib: float) -> str:
    """Format MiB as in `512 MiB` or `1.5 GiB`."""
    if abs(mib) < 1024:
        return f"{mib:.0f} MiB"
    return f"{mib / 1024:.1f}".removesuffix(".0") + " GiB"


def format_duration(seconds: float) -> str:
    """Format seconds with the two largest units: `4.2s`, `3m05s`, `2d04h`."""
    if seconds < 59.95:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def describe_names(names: Collection[str], most: int = 5) -> str:
    """List a few names, and count the rest."""
    rest = len(names) - most
    return ", ".join(sorted(names)[:most]) + (f" and {rest:,} more" if rest > 0 else "")
