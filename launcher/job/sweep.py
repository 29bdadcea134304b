"""The `sweep` key: lists of values or of mappings, ranges of integers, and ranges to draw from."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from launcher.document import Node
from launcher.document.shapes import BOOLEAN, TEXT, Shape, either, integer, keys, list_of, mapping_of, matching, scalar
from launcher.job.command import variable_for
from launcher.job.definition import MAX_RUNS, Range, sweep_key

Values = tuple[str, ...] | tuple[dict[str, str], ...] | Range

_MAX_KEYS = 100
_TOO_LARGE = f"has more runs than the limit of {MAX_RUNS:,}"
_NAME = matching(r"[A-Za-z_][A-Za-z0-9_]*", "a name of letters, digits and underscores")
_WHOLE = integer(-(10**12) + 1, 10**12 - 1)


class Steps(tuple[str, ...]):
    """The whole numbers of `{from, to}`."""


def expand(sweep: Mapping[str, Values], samples: int | None, used: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Return the values of each parameter. `used` names those that the job has placeholders for."""
    drawn = [name for name, values in sweep.items() if isinstance(values, Range)]
    if drawn and not samples:
        raise ValueError(f"{drawn[0]} has min and max, so say how many values to draw, like `samples: 20`")
    sizes = (len(values) for values in sweep.values() if not isinstance(values, Range))
    if math.prod(sizes) * (samples or 1) > MAX_RUNS:
        raise ValueError(f"the grid {_TOO_LARGE}")
    parameters: dict[str, tuple[str, ...]] = {}
    for name, values in sweep.items():
        parameters |= (
            {name: _draw(name, values, samples or 0)} if isinstance(values, Range) else _columns(name, values, used)
        )
    _check_variables(parameters)
    return parameters


def _columns(name: str, values: Collection[str | dict[str, str]], used: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Make a parameter of a list of values, or one for each key of a list of mappings."""
    entries = [
        {name: each} if isinstance(each, str) else {f"{name}.{k}": v for k, v in each.items()} for each in values
    ]
    names = dict.fromkeys(key for entry in entries for key in entry)
    if len(names) > _MAX_KEYS:
        raise ValueError(f"the mappings of {name} have more keys than the limit of {_MAX_KEYS}")
    if both := next((key for key in names if any(other.startswith(f"{key}.") for other in names)), None):
        raise ValueError(f"{both} is a mapping in some entries and a single value in others")
    for number, entry in enumerate(entries, 1):
        if lacking := next((key for key in names if key in used and key not in entry), None):
            raise ValueError(f"entry {number} of {name} has no value for ${{{{ {lacking} }}}}; '' is an empty one")
    return {key: tuple(entry.get(key, "") for entry in entries) for key in names}


def _draw(name: str, span: Range, count: int) -> tuple[str, ...]:
    """Draw values that depend on the parameter's name alone, so more samples or parameters keep the earlier ones."""
    import random  # Only `Random.random` is promised to give the same numbers in every Python.

    generator = random.Random(name)
    low, high = span.min, span.max + span.integer
    values = []
    for _ in range(count):
        part = generator.random()
        value = (
            math.exp((1 - part) * math.log(low) + part * math.log(high)) if span.log else (1 - part) * low + part * high
        )
        value = min(max(value, span.min), span.max)
        values.append(str(math.floor(value)) if span.integer else _shortened(value, span))
    return tuple(values)


def _shortened(value: float, span: Range) -> str:
    """Round to about a ten-thousandth of the range or of the value, whichever is finer, and stay within the range."""
    finer = max(0, math.ceil(math.log10(max(abs(value) / (span.max - span.min), 1))))
    text = f"{value:.{min(5 + finer, 17)}g}"
    return text if span.min <= float(text) <= span.max else repr(value)


def _check_variables(parameters: Collection[str]) -> None:
    names: dict[str, str] = {}
    for name in parameters:
        if (other := names.setdefault(variable_for(name), name)) != name:
            raise ValueError(f"{other} and {name} would share the variable {variable_for(name)}; rename one")
        if name == "job.id":
            raise ValueError(f"${{{{ job.id }}}} is the run's id, so give {sweep_key(name)} another name")


def _one_value(text: str) -> tuple[str]:
    if "," in text and "(" in text:
        raise ValueError("takes a list, or a range like {from: 0, to: 9} or {min: 0.1, max: 0.5}")
    if "," in text:
        raise ValueError(f"write several values as a list: [{text}]")
    return (text,)


def _read_mapping(nodes: dict[str, Node], node: Node, key: str) -> dict[str, str]:
    """Read one entry of a list of mappings, with nested keys under dotted names."""
    entry: dict[str, str] = {}
    for name, value in mapping_of(_NAME, either(TEXT, _MAPPING)).read(node, key).items():
        entry |= {name: value} if isinstance(value, str) else {f"{name}.{k}": v for k, v in value.items()}
    if not entry:
        raise ValueError("is an empty mapping")
    return entry


def _listed(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise ValueError("has no values")
    if len(set(map(type, values))) > 1:
        raise ValueError("mixes mappings and single values")
    return values


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None
    if not abs(number) < 1e100:
        raise ValueError(f"{text!r} is not a number between -1e100 and 1e100")
    return number


def _steps(values: dict[str, int]) -> tuple[str, ...]:
    numbers = range(values["from"], values["to"] + 1, values.get("step", 1))
    if not numbers:
        raise ValueError(f"from is {values['from']}, which is more than to")
    if len(numbers) > MAX_RUNS:
        raise ValueError(_TOO_LARGE)
    return Steps(map(str, numbers))


def _range(values: dict[str, Any]) -> Range:
    span = Range(**values)
    if span.min >= span.max:
        raise ValueError("min must be less than max")
    if span.log and span.min <= 0:
        raise ValueError("with log, min must be more than 0")
    if span.integer and not (span.min.is_integer() and span.max.is_integer()):
        raise ValueError("with integer, min and max must be whole numbers")
    return span


def _read_range(nodes: dict[str, Node], node: Node, key: str) -> Any:
    if nodes.keys() & {"min", "max"}:
        return _DRAWN.read(node, key)
    if nodes.keys() & {"from", "to"}:
        return _STEPS.read(node, key)
    hint = "Write {from: 0, to: 9}, or {min: 0.1, max: 0.5}. Mappings that are values go in a list."
    raise node.error(f"{key} is a mapping, but not a range", hint)


_MAPPING = Shape({dict: _read_mapping}, {"type": "object"})
_NUMBER = scalar(_number, type=["number", "string"])  # YAML 1.1, and so many an editor, takes 1e-5 for text.
_STEPS = keys(("from", "to"), **{"from": _WHOLE, "to": _WHOLE, "step": integer(1, 10**9)}).then(_steps)
_DRAWN = keys(("min", "max"), min=_NUMBER, max=_NUMBER, log=BOOLEAN, integer=BOOLEAN).then(_range)
_RANGES = Shape({dict: _read_range}, {"anyOf": [_STEPS.schema, _DRAWN.schema]})

SWEEP = mapping_of(_NAME, either(scalar(_one_value), list_of(either(TEXT, _MAPPING)).then(_listed), _RANGES))
