"""Warnings where a job's command or script counts on other cards than the job gets.

Patterns, not `ast`: they serve the shell as well, and the image's Python may be newer than ours.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.job import Job
from launcher.job.command import words_of
from launcher.job.scripts import all_scripts

_MAX_SCRIPT_BYTES = 1024 * 1024

# Strings are matched so that a # inside one opens no comment. No closing quote is required, which keeps
# this linear.
_STRING = r"""(?:"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)"""
_PROSE = rf"""(?s:\"\"\".*?(?:\"\"\"|\Z)|'''.*?(?:'''|\Z))|\bhelp ?= ?f?{_STRING}|(?<![${{])#.*"""

_DEVICE = (
    r"""(?:(?<![\w/])cuda:|\bdevice\( ?["']cuda["'], ?(?:index ?= ?)?"""
    r"|(?:\bset_device|\.cuda|\bcuda\.device)\( ?(?:device ?= ?)?)([0-9]{1,3})(?!\.?\w)"
)
_MASK = "CUDA_VISIBLE_DEVICES"
_SETS_MASK = (
    rf"""environ\[ ?\\?["']{_MASK}\\?["'] ?\] {{0,20}}=(?!=)"""
    rf"""|(?:putenv\(|environ\.update\(\{{) ?["']{_MASK}["']"""
    rf"""|(?<![\w${{]){_MASK}=(?![{{%=]|"?\$\{{?{_MASK})"""
)
_ONLY_PRINTS = r"\s*(?:print|(?:logging|logger|log)\.\w{1,20})\("
_SPAWNS = (
    r"\b(?:mp|multiprocessing)\.spawn(?:\.spawn)?\(|\b(?:start_processes|elastic_launch|notebook_launcher)\("
    r"|from torch\.multiprocessing(?:\.spawn)? import .{0,80}\bspawn\b"
)


def device_warnings(job: Job, gpu_count: int) -> Iterator[str]:
    """Yield warnings about the devices that the job's command and its scripts use."""
    jobs = job.for_each_command()
    commands = [" ".join([*words_of(each.command), *job.args]) for each in jobs]
    texts = {"the command": "\n".join(commands)}
    texts |= {script.name: script.text for each in jobs for script in all_scripts(each)}
    for where, text in texts.items() if gpu_count else ():
        yield from warnings_for_text(text, gpu_count, where)
    for script in filter(None, dict.fromkeys(_entry_script(job, command) for command in commands)):
        source = script.read_text(errors="replace")
        if gpu_count:
            yield from warnings_for_text(source, gpu_count, script.name)
        if job.torchrun and spawns_workers(source):
            yield f"{script.name} spawns its own workers, and under torchrun each process will; drop torchrun"


def _entry_script(job: Job, command: str) -> Path | None:
    named = re.search(r"""-m\s+([\w.]+)|([^\s'"=]+\.py)\b""", command)
    if not named:
        return None
    script = job.on_host(os.path.join(job.workdir, named[2] or named[1].replace(".", "/") + ".py"))
    if script is None:
        return None
    readable = os.path.isfile(script) and os.access(script, os.R_OK)
    return script if readable and script.stat().st_size <= _MAX_SCRIPT_BYTES else None


def warnings_for_text(text: str, gpu_count: int, where: str) -> list[str]:
    """Warn of each device that the text names and the job will not have, and of setting CUDA_VISIBLE_DEVICES."""
    if "cuda" not in text.lower():
        return []
    has = {0: "no GPU", 1: "only cuda:0"}.get(gpu_count, f"cuda:0 to cuda:{gpu_count - 1}")
    lines = _code(text).rstrip().split("\n")
    numbered = len(lines) > 1 or where.endswith(".py")
    places: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if re.match(_ONLY_PRINTS, line) and ".cuda(" not in line and ".to(" not in line:
            continue
        place = f"{where}, line {number}," if numbered else where
        # `"cuda:1" if is_available()` is as wrong on one GPU as a bare "cuda:1", but right on none.
        guarded = "device_count(" in line or (gpu_count == 0 and "is_available(" in line)
        for device in () if guarded else map(int, re.findall(_DEVICE, line)):
            if device >= gpu_count:
                advice = "whichever cards it is given" if gpu_count else "see `gpus` in the job file"
                places.setdefault(f"names cuda:{device}, but the job has {has}, {advice}", place)
        if gpu_count and re.search(_SETS_MASK, line):
            advice = f"which can hide the job's GPUs ({has}); choose cards with `gpus.ids` instead"
            places.setdefault(f"sets {_MASK}, {advice}", place)
    return [f"{place} {mistake}" for mistake, place in places.items()]


def spawns_workers(source: str) -> bool:
    """Tell whether the script starts a process per GPU by itself, so that torchrun would start N times N."""
    code = _code(source)
    by_hand = "init_process_group(" in code and re.search(r"\bProcess\(\s{0,80}target ?=", code)
    return bool(by_hand or re.search(_SPAWNS, code))


def _code(text: str) -> str:
    """Without comments, docstrings and help texts, on the same lines."""
    return re.sub(f"({_PROSE})|{_STRING}", lambda m: "\n" * m[0].count("\n") if m[1] else m[0], text)
