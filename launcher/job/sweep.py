"""The `sweep` key: lists of values or of mappings, files, ranges of integers, and ranges to draw from."""

import math
import os
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from launcher.document import Node
from launcher.document.shapes import (
    BOOLEAN,
    LINE,
    TEXT,
    Shape,
    choice,
    either,
    integer,
    keys,
    list_of,
    mapping_of,
    matching,
    scalar,
)
from launcher.job.command import variable_for
from launcher.job.definition import MAX_RUNS, Range, sweep_key


class Glob(NamedTuple):
    """A pattern of files, as the command sees them."""

    pattern: str


Values = tuple[str, ...] | tuple[dict[str, str], ...] | Range

_MAX_KEYS = 100
_TOO_LARGE = f"has more runs than the limit of {MAX_RUNS:,}"
_NAME = matching(r"[A-Za-z_][A-Za-z0-9_]*", "a name of letters, digits and underscores")
_KEY = matching(r"[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z0-9_]+)*", "a name of letters, digits and underscores")
_KEYS_OF_RANGES = ("min", "max", "log", "integer", "q", "from", "to", "step", "glob", "values", "value", "distribution")
_DISTRIBUTIONS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "int_uniform": {"integer": True},
    "q_uniform": {"q": 1.0},
    "log_uniform": {"log": True},
    "log_uniform_values": {"log": True},
    "q_log_uniform": {"log": True, "q": 1.0},
    "q_log_uniform_values": {"log": True, "q": 1.0},
    "inv_log_uniform": {"log": True},
    "inv_log_uniform_values": {"log": True},
}
"""W&B's, as src/sweeps/params.py of github.com/wandb/sweeps draws them."""
_WHOLE = integer(-(10**12) + 1, 10**12 - 1)


class Steps(tuple[str, ...]):
    """The whole numbers of `{from, to}`."""


class Choices(tuple[Any, ...]):
    """The list of `{values}`, which a search draws from."""

    def as_range(self) -> Range:
        """Return the range that draws one of them."""
        if _has_mappings(self):
            raise ValueError("mappings cannot be drawn; write them as a plain list, to run each of them")
        return Range(0, len(self) - 1, integer=True, values=tuple(self))


def expand(sweep: Mapping[str, Values], samples: int | None, used: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Return the values of each parameter. `used` names those that the job has placeholders for."""
    drawn = [name for name, values in sweep.items() if isinstance(values, Range)]
    if drawn and not samples:
        raise ValueError(f"{drawn[0]} is drawn at random, so say how often: `samples: 20`, or --set samples=20")
    _check_dotted(sweep)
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


def _check_dotted(sweep: Mapping[str, Values]) -> None:
    """Refuse a key with a dot that looks like a part of another key, or that would be taken for one."""
    for name in (name for name in sweep if "." in name):
        (outer, _, last), first = name.rpartition("."), sweep.get(sweep_key(name))
        if outer in sweep and last in _KEYS_OF_RANGES:
            raise ValueError(f"{name} would be a new parameter; to change {outer}, give all of it")
        if _has_mappings(first):
            raise ValueError(f"{name} would be a new parameter; put it into each mapping of {sweep_key(name)}")
        if _has_mappings(sweep[name]):
            raise ValueError(f"{name} has mappings, so its name may not have a dot")


def _has_mappings(values: Values | None) -> bool:
    return isinstance(values, tuple) and isinstance(values[0], dict)


def matches(pattern: str, workdir: str, folders: Mapping[str, str]) -> tuple[str, ...]:
    """Return the paths that a pattern finds, with numbers in order. `folders` has the host's for the container's."""
    import glob

    whole = posixpath.normpath(posixpath.join(glob.escape(workdir), pattern))
    if not (
        target := max((each for each in folders if whole.startswith(f"{glob.escape(each)}/")), key=len, default="")
    ):
        raise ValueError(f"{pattern} lies outside the project and the job's mounts, as the container sees them")
    found = glob.glob(whole.removeprefix(f"{glob.escape(target)}/"), root_dir=folders[target], recursive=True)
    paths = {posixpath.join(target, each) for each in found if os.path.exists(os.path.join(folders[target], each))}
    if not paths:
        raise ValueError(f"{pattern} matches nothing; it was looked for as {folders[target]}{whole[len(target) :]}")
    names = paths if pattern.startswith("/") else {posixpath.relpath(path, workdir) for path in paths}
    return tuple(sorted(names, key=lambda name: (re.sub(r"[0-9]+", lambda n: n[0].zfill(20), name), name)))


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
        values.append(as_text(min(max(value, span.min), span.max), span))
    return tuple(values)


def as_text(value: float, span: Range) -> str:
    """Write a number that was drawn from a range as the value of its parameter."""
    if span.values:
        return span.values[math.floor(value)]
    if span.q:
        return f"{round(value / span.q) * span.q:.15g}"
    return str(math.floor(value)) if span.integer else _shortened(value, span)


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
    if name := values.pop("distribution", None):
        values = _DISTRIBUTIONS[name] | values
        if name.endswith("log_uniform"):
            values |= _from_exponents(name, values["min"], values["max"])
    span = Range(**values)
    if span.q is not None and (span.q < 1e-100 or span.integer):
        raise ValueError("q must be more than 0, and does not go with integer")
    if span.min >= span.max:
        raise ValueError("min must be less than max")
    if span.log and span.min <= 0:
        raise ValueError("with log, min must be more than 0")
    if span.integer and not (span.min.is_integer() and span.max.is_integer()):
        raise ValueError("with integer, min and max must be whole numbers")
    return span


def _from_exponents(distribution: str, low: float, high: float) -> dict[str, float]:
    if 0 < low < high <= 1 or max(abs(low), abs(high)) > 100:
        raise ValueError(
            f"{distribution} takes exponents of e; for values from min to max, write {distribution}_values"
        )
    low, high = (-high, -low) if distribution.startswith("inv_") else (low, high)
    return {"min": math.exp(low), "max": math.exp(high)}


def _choices(typed: dict[str, Any]) -> Values:
    values: tuple[Any, ...] = typed["values"]
    if len(values) == 1:
        return values
    return Choices(values).as_range() if "distribution" in typed else Choices(values)


def _read_sweep(nodes: dict[str, Node], node: Node, key: str) -> Any:
    """Read the parameters. W&B draws integers from `{min: 1, max: 4}` and we do not, so beside its forms, ask."""
    forms = {name: each.value for name, each in nodes.items() if isinstance(each.value, dict)}
    if any(form.keys() & {"values", "value", "distribution"} for form in forms.values()):
        for name, form in forms.items():
            if form.keys() == {"min", "max"} and all(re.fullmatch(r"-?[0-9]+", str(n.value)) for n in form.values()):
                hint = "Add `integer: true`, which is what W&B does, or `integer: false`."
                raise nodes[name].error(f"{key}.{name}: it is unclear whether to draw whole numbers", hint)
    return _PARAMETERS.read(node, key)


def _read_range(nodes: dict[str, Node], node: Node, key: str) -> Any:
    for name, shape in (("glob", _GLOB), ("values", _VALUES), ("value", _VALUE)):
        if name in nodes:
            return shape.read(node, key)
    if "distribution" in nodes:
        _DISTRIBUTION.read(nodes["distribution"], f"{key}.distribution")
    if nodes.keys() & {"min", "max"}:
        return _DRAWN.read(node, key)
    if nodes.keys() & {"from", "to"}:
        return _STEPS.read(node, key)
    hint = "Write {from: 0, to: 9}, {min: 0.1, max: 0.5} or {glob: '*.yaml'}. Mappings that are values go in a list."
    hint += " A nested parameter has a name like optim.lr."
    raise node.error(f"{key} is a mapping, but not a range", hint)


_MAPPING = Shape({dict: _read_mapping}, {"type": "object"})
_NUMBER = scalar(_number, type=["number", "string"])  # YAML 1.1, and so many an editor, takes 1e-5 for text.
_STEPS = keys(("from", "to"), **{"from": _WHOLE, "to": _WHOLE, "step": integer(1, 10**9)}).then(_steps)
_DISTRIBUTION = choice(*_DISTRIBUTIONS)
_DRAWN = keys(
    ("min", "max"), min=_NUMBER, max=_NUMBER, log=BOOLEAN, integer=BOOLEAN, q=_NUMBER, distribution=_DISTRIBUTION
).then(_range)
_LIST = list_of(either(TEXT, _MAPPING)).then(_listed)
_GLOB = keys(("glob",), glob=LINE).then(lambda typed: Glob(typed["glob"]))
_VALUES = keys(("values",), values=_LIST, distribution=choice("categorical")).then(_choices)
_VALUE = keys(("value",), value=either(TEXT, _MAPPING), distribution=choice("constant")).then(lambda v: (v["value"],))
_RANGES = Shape({dict: _read_range}, {"anyOf": [each.schema for each in (_STEPS, _DRAWN, _GLOB, _VALUES, _VALUE)]})
_PARAMETERS = mapping_of(_KEY, either(scalar(_one_value), _LIST, _RANGES))

SWEEP = Shape({dict: _read_sweep}, _PARAMETERS.schema)
