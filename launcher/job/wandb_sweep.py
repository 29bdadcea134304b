"""Says which job file a W&B sweep file should be.

The meanings are those of github.com/wandb/sweeps, and of `create_sweep_command_args` in W&B's client.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from launcher.document import DocumentError, Node, from_value
from launcher.job.definition import MAX_RUNS, Range
from launcher.job.export import as_yaml
from launcher.job.sweep import SWEEP

_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_DEFAULT_SAMPLES = "20"
_CONVERTED = ("program", "command", "method", "metric", "parameters", "run_cap", "name", "description")


def advice(nodes: Mapping[str, Node]) -> str:
    """Return the text of the job file, with comments on what is left out."""
    typed = {key: _plain(node) for key, node in nodes.items()}
    is_grid, notes = typed.get("method") == "grid", []
    sweep, names = {}, {}
    for name, form in _flattened(typed["parameters"]):
        ours = re.sub(r"^(?=[0-9])|[^\w.]", "_", name.lstrip("+-"), flags=re.ASCII)
        try:
            sweep[ours], names[name] = _parameter(ours, form, is_grid), ours
        except (DocumentError, ValueError, yaml.YAMLError) as error:
            notes.append(f"Left out: the parameter {name}, {as_yaml([form])[1:-1]}: {' '.join(str(error).split())}")
    command = _command(typed, names, sweep, notes)
    lines = [f"name: {as_yaml([typed['name']])[1:-1]}"] if typed.get("name") else []
    lines += [f"command: {as_yaml(command)}", "sweep:", *(f"  {name}: {as_yaml(each)}" for name, each in sweep.items())]
    if is_drawn := any(isinstance(each, dict) and "from" not in each for each in sweep.values()):
        lines.append(f"samples: {typed.get('run_cap') or _DEFAULT_SAMPLES}")
    elif typed.get("run_cap"):
        notes.append("Left out: run_cap. Every combination runs.")
    metric = typed["metric"] if isinstance(typed.get("metric"), dict) else {}
    if has_objective := isinstance(goal := metric.get("name", 0), str):
        lines.append(f"objective: {as_yaml({'max' if metric.get('goal') == 'maximize' else 'min': goal})}")
        lines.append(f"metrics: {as_yaml({goal: f'{re.escape(goal)}: {{number}}'})}")
        notes.append("Metrics are read from what the script prints, not from wandb.log: fit the pattern to that.")
    if any(name not in typed["parameters"] for name in names):
        notes.append("Each nested parameter is an argument of its own, with a name like optimizer.lr.")
    asked = {"search: tpe": typed.get("method") == "bayes", "prune: true": "early_terminate" in typed}
    for line in filter(asked.get, asked):
        if is_drawn and has_objective:
            lines.append(line)
        else:
            notes.append(f"Left out: `{line}`, which needs an objective and a parameter to draw.")
    if rest := [key for key in typed if key not in (*_CONVERTED, "early_terminate")]:
        notes.append(f"Left out: {', '.join(rest)}.")
    notes.append("The script must read its parameters from its arguments: nothing fills wandb.config.")
    return "\n".join(["Save this job file beside the program, and launch that:", *lines, *(f"# {n}" for n in notes)])


def _plain(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {key: _plain(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return list(map(_plain, node.value))
    return None if node.null else node.value


def _flattened(parameters: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, form in parameters.items() if isinstance(parameters, dict) else ():
        if isinstance(form, dict) and "parameters" in form:
            yield from _flattened(form["parameters"], f"{prefix}{name}.")
        else:
            yield prefix + name, form


def _as_passed(value: Any) -> str:
    """Write a value as W&B's agent does: Python's `str` of what YAML reads. Numbers stay, since they may be quoted."""
    if isinstance(value, str) and value.lower() not in ("true", "false", "yes", "no", "on", "off"):
        return value
    return str(yaml.safe_load(as_yaml([value]))[0])


def _parameter(name: str, form: Any, is_grid: bool) -> Any:
    """Return a parameter as a job file writes it, or raise if it has no such form."""
    if not isinstance(form, dict) or "probabilities" in form:
        raise ValueError("write a list, or a range like {min: 0.1, max: 0.5}")
    if "value" in form or isinstance(form.get("values"), list):
        values = list(map(_as_passed, form.get("values", [form.get("value")])))
        return values if is_grid or len(values) == 1 else {"distribution": "categorical", "values": values}
    if form.keys() == {"min", "max"} and all(re.fullmatch(r"-?[0-9]+", str(each)) for each in form.values()):
        form = form | {"distribution": "int_uniform"}
    span = SWEEP.read(from_value({name: form}, "it cannot be drawn"), "sweep")[name]
    if is_grid and isinstance(span, Range) and span.integer:
        return {"from": int(span.min), "to": int(span.max)}
    if is_grid and isinstance(span, Range) and span.q and not span.log:  # A grid stops short of max.
        count = min(math.ceil((span.max - span.min) / span.q), MAX_RUNS + 1)
        return [f"{span.min + step * span.q:.15g}" for step in range(count)]
    return form


def _command(
    typed: Mapping[str, Any], names: Mapping[str, str], sweep: Mapping[str, Any], notes: list[str]
) -> list[str]:
    """Return the command's words. `names` has our name for each of W&B's parameters."""
    values = {name: f"${{{{ {ours} }}}}" for name, ours in names.items()}
    listed = {ours: each.get("values", ()) if isinstance(each, dict) else each for ours, each in sweep.items()}
    flags = {name for name, ours in names.items() if {"True", "False"} & set(listed[ours])}
    macros = {
        "${env}": [],
        "${interpreter}": ["python"],
        "${program}": [str(typed.get("program") or "train.py")],
        "${args}": [f"--{name}={value}" for name, value in values.items()],
        "${args_no_hyphens}": [f"{name}={value}" for name, value in values.items()],
        "${args_no_equals}": [word for name, value in values.items() for word in (f"--{name}", value)],
        "${args_no_boolean_flags}": [f"--{name}={value}" for name, value in values.items() if name not in flags]
        + (["${{ args }}"] if flags else []),
    }
    command = typed.get("command") or _DEFAULT_COMMAND
    words = []
    for word in map(str, command.split() if isinstance(command, str) else command):
        if word not in macros and re.search(r"\$\{(args_|envvar:)", word):
            notes.append(f"Left out: {word} in the command. Write the arguments in its place, like --lr=${{{{ lr }}}}.")
        else:
            words += macros.get(word, [word])
    return ["env", *words] if words and "=" in words[0] else words
