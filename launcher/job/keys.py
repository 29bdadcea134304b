"""The keys of a job file. This one table reads files and makes their JSON Schema."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from launcher.document import Node
from launcher.document.shapes import (
    BOOLEAN,
    DURATION,
    LINE,
    SIZE,
    TEXT,
    Shape,
    choice,
    either,
    integer,
    keys,
    list_of,
    mapping_of,
    matching,
    one_or_more,
    scalar,
    truth,
    whole_number,
)
from launcher.job import container
from launcher.job.command import with_commas
from launcher.job.definition import (
    MAX_RUNS,
    OUTPUT_DIR,
    PROJECT_DIR,
    SET_BY_LAUNCHER,
    VARIABLE_NAME,
    Command,
    EnvFile,
    Gpus,
    Mount,
    Objective,
    Port,
    Prepare,
    Slurm,
)
from launcher.job.paths import expand_path
from launcher.job.patterns import MAX_PATTERNS, compile_pattern
from launcher.job.sweep import SWEEP
from launcher.units import parse_size

MAX_GPUS = 1024
MAX_PORTS = 32


def image_reference(text: str) -> str:
    """Check an image's name, and expand a release such as `23.11` to NVIDIA's PyG image."""
    if release := re.fullmatch(r"([0-9]{2}\.[0-9]{2})(-py3)?", text):
        return f"nvcr.io/nvidia/pyg:{release[1]}-py3"
    if re.fullmatch(r"[0-9.]+", text):
        raise ValueError(f"{text} is not a release; they are written YY.MM, like 23.11")
    if not re.fullmatch(r"[A-Za-z0-9_/][A-Za-z0-9_./:@+-]{0,511}", text) or "//" in text:
        raise ValueError(f"{text!r} is not an image name")
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(VARIABLE_NAME, name):
        # Not echoed: `secrets: [KEY=value]` is an easy slip.
        raise ValueError("a variable's name has only letters, digits and underscores")
    if name in SET_BY_LAUNCHER:
        raise ValueError(f"{name} is set by the launcher; {SET_BY_LAUNCHER[name]}")
    return name


def env_as_mapping(node: Node) -> Node:
    """Convert Compose's `[A=1, B=2]` to `{A: 1, B: 2}`."""
    if not isinstance(node.value, list):
        return node
    variables: dict[str, Node] = {}
    for item in node.value:
        if isinstance(item.value, dict):
            raise item.error("each item of env must be NAME=value", "Or write a mapping, like env: {NAME: value}.")
        name, equals, value = TEXT.read(item, "each item of env").partition("=")
        if not equals:
            raise item.error(f"env: {name} has no value", "Write NAME=value, or list it under `secrets`.")
        if name in variables:
            raise item.error(f"env: {name} is set twice")
        variables[name] = Node(value, item.where)
    return Node(variables, node.where)


def _command(command: Command) -> Command:
    if not (command.strip() if isinstance(command, str) else command and command[0]):
        raise ValueError("is empty")
    return command


def _gpu_ids(items: tuple[str, ...]) -> tuple[str, ...]:
    ids = tuple(part for item in items for part in item.replace(",", " ").split())
    for each in ids:
        if not re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,2})?|(GPU|MIG)-[0-9A-Za-z/-]+", each):
            raise ValueError(f"{each!r} is neither a number from nvidia-smi nor a UUID")
    if len(set(ids)) < len(ids):
        raise ValueError("names a GPU twice")
    return ids


def _refuse_cards(ids: Sequence[str]) -> NoReturn:
    raise ValueError(f"is a count; to choose cards, write gpus: {{ids: [{', '.join(ids)}]}}")


def _count(text: str) -> int | str:
    if "," in text or text.strip('"').startswith("device="):
        _refuse_cards([text.strip('"').removeprefix("device=")])
    if named := re.fullmatch(r"(?:gpu:)?(?!gpu:)([A-Za-z][\w -]*[0-9][\w-]*)(?::([0-9]+))?", text):
        raise ValueError(f"is a count; to choose a model, write gpus: {{model: {named[1]}, count: {named[2] or 1}}}")
    if re.fullmatch(r"0?\.[0-9]+|[0-9.]+ ?[MGT]i?B?", text, re.IGNORECASE):
        raise ValueError("is a count; for a share of a card, write its size, like gpus: {memory: 10GiB}")
    return "all" if text.lower() == "all" else whole_number(text, 0, MAX_GPUS)


def _gpus(values: dict[str, Any]) -> Gpus:
    ids = values.get("ids", ())
    count = values.pop("count", len(ids) or 1)
    if ids and count != "all" and count > len(ids):
        raise ValueError(f"count is {count}, but ids names only {len(ids)}")
    if count == 0 and values:
        raise ValueError(f"count is 0, so {next(iter(values))} has no meaning")
    if values.get("exclusive") and values.get("memory") == "auto":
        raise ValueError("memory: auto is there to share cards; drop it or exclusive")
    values.setdefault("order", "ids" if ids else "pci")
    return Gpus(count=count, memory_mib=values.pop("memory", None), **values)


def _mount(values: dict[str, Any]) -> Mount:
    values.pop("type", None)
    if values["target"].startswith("$"):
        values["target"] = expand_path(values["target"])
    if not values["source"] or not values["target"].startswith("/") or not values["target"].strip("/"):
        raise ValueError("needs a source, and a target that is an absolute path below /")
    return Mount(**values | {"target": posixpath.normpath("/" + values["target"].lstrip("/"))})


def _split_mount(text: str) -> dict[str, Any]:
    parts = re.fullmatch(r"((?:\$\{\w+:[-+?][^:}]*\}|[^:])*):([^:]*)(?::(ro|rw|cached|delegated))?", text)
    if not parts:
        raise ValueError(f"{text!r} is not SOURCE:TARGET or SOURCE:TARGET:ro")
    return {"source": parts[1], "target": parts[2], "read_only": parts[3] == "ro"}


def _cache_folder(text: str) -> str:
    folder = posixpath.normpath(text)
    if folder.startswith(("/", ".")):
        raise ValueError(f"{text!r} is not a folder inside the dataset cache, like Reddit")
    return folder


def _place_of_data(text: str) -> str:
    if text.startswith("~"):
        raise ValueError("is a place in the container, like data; the setting data_dir moves the cache on the host")
    return posixpath.normpath("/" + posixpath.join(PROJECT_DIR, text).lstrip("/"))


def _metrics_file(text: str) -> str:
    file = posixpath.normpath(text).removeprefix(f"{OUTPUT_DIR}/")
    if file.split("/")[0] in ("", ".", ".."):
        raise ValueError(f"{text!r} is not a file inside the output folder, {OUTPUT_DIR}")
    if re.search(r"\(.*[\\\[+].*\)|\{number\}", file):
        raise ValueError(f"names a file; a pattern needs its metric's name, like metrics: {{test: '{text}'}}")
    if "**" in file:
        raise ValueError("takes * for one folder or file, but not **")
    return file


def _objective(typed: dict[str, str]) -> Objective:
    if len(typed) != 1:
        raise ValueError("takes one metric, like {max: val} or {min: val_loss}")
    return Objective("max", typed["max"]) if "max" in typed else Objective("min", typed["min"])


def _patterns(patterns: dict[str, str]) -> dict[str, str] | None:
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"has more patterns than the limit of {MAX_PATTERNS}")
    return patterns or None


def _pattern(text: str) -> str:
    compile_pattern(text)
    return text


def _port(text: str) -> Port:
    found = re.fullmatch(r"(?:(?:(.+):)?([0-9]*):)?([0-9]+)(?:/tcp)?", text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a TCP port, like 6006, or 16006:6006 for another number on the host")
    if found[1] not in (None, "127.0.0.1", "localhost"):
        raise ValueError("a port is opened on 127.0.0.1 alone; other machines reach it with `ssh -L`")
    return Port(whole_number(found[3], 1, 65535), whole_number(found[2], 1, 65535) if found[2] else None)


def _ports(ports: tuple[Port, ...]) -> tuple[Port, ...]:
    for numbers in ([port.container for port in ports], [port.host for port in ports if port.host]):
        if len(set(numbers)) < len(numbers):
            raise ValueError("names a port twice")
    if len(ports) > MAX_PORTS:
        raise ValueError(f"has more than the limit of {MAX_PORTS} ports")
    return ports


def _ram(mib: int) -> int:
    if mib < 6:
        raise ValueError("the engine needs at least 6MiB")
    return mib


def _torchrun(text: str) -> bool | int:
    return whole_number(text, 1, MAX_GPUS) if text.isdigit() else truth(text)


_WORDS = either(TEXT, list_of(TEXT))
COMMAND = _WORDS.then(_command).then(with_commas)
GPU_IDS = one_or_more(TEXT).then(_gpu_ids)
MOUNTS = one_or_more(
    either(
        scalar(_split_mount, type="string"),
        keys(("source", "target"), type=choice("bind"), source=LINE, target=LINE, read_only=BOOLEAN),
    ).then(_mount)
)
SLURM = keys(
    partition=LINE,
    account=LINE,
    qos=LINE,
    constraint=LINE,
    setup_partition=LINE,
    runtime=choice("pyxis", "apptainer"),
    tasks=choice("per-node", "per-gpu"),
).then(lambda values: Slurm(**values))

_IMAGE = scalar(image_reference)
_ENV = mapping_of(scalar(_variable), TEXT)
_ENV_LIST = Shape({list: lambda _, node, key: _ENV.read(env_as_mapping(node), key)}, list_of(TEXT).schema)
_BUILD = keys(
    ("build",),
    build=LINE.about("The folder of the build."),
    dockerfile=LINE.about("From that folder. Default: Dockerfile."),
    args=mapping_of(matching(r"\w+", "the name of an ARG"), TEXT).about("Values for its ARG lines."),
)
_COUNT = scalar(_count, anyOf=[{"type": "integer", "minimum": 0}, {"const": "all"}])
_LIST_OF_CARDS = Shape(list_of(TEXT).then(_refuse_cards).forms, {"not": {}})
_GPUS = keys(
    count=_COUNT.about("How many GPUs."),
    memory=scalar(lambda text: "auto" if text.lower() == "auto" else parse_size(text), type="string").about(
        "Memory on each GPU, which makes it a share; auto learns it from earlier runs."
    ),
    exclusive=BOOLEAN.about("With memory: a whole GPU of at least that size."),
    ids=GPU_IDS.about("Cards to choose from, as nvidia-smi numbers them, or UUIDs."),
    model=LINE.about("Part of the card's name."),
    order=choice("pci", "fastest").about("Which card becomes cuda:0."),
)
_ENV_FILE = either(
    LINE.then(EnvFile),
    keys(("path",), path=LINE, required=BOOLEAN, format=choice("raw")).then(lambda values: EnvFile(**values)),
)
_DEVICE = either(LINE.then(container.split_device), keys(("source",), source=LINE, target=LINE, permissions=LINE)).then(
    container.device
)
_LIMIT = scalar(container.ulimit_value, type=["integer", "string"])
_ULIMIT = either(_LIMIT, keys(("soft", "hard"), soft=_LIMIT, hard=_LIMIT)).then(container.ulimit)

JOB = keys(
    ("command",),
    name=LINE.about("Shown in status and history. Default: the file's name."),
    image=either(_IMAGE, _BUILD).about("An NGC PyG release such as 23.11, any image, or a Dockerfile to build."),
    command=_WORDS.then(_command).about("A string runs in bash -e -o pipefail; a list runs as it is."),
    code=LINE.about("The folder mounted at /workspace/project. Default: the job file's."),
    snapshot=BOOLEAN.about(
        "true keeps what a run writes out of the project; false puts every run in the project as it is."
    ),
    workdir=LINE.then(lambda path: posixpath.normpath(posixpath.join(PROJECT_DIR, path))).about(
        "The working folder in the container."
    ),
    gpus=either(_COUNT.then(lambda count: {"count": count}), _GPUS, _LIST_OF_CARDS)
    .then(_gpus)
    .about("A number of whole GPUs, all, or a mapping."),
    guard=BOOLEAN.about("Hold torch to the job's limit of GPU memory, and learn what its tensors need. Default: true."),
    cpu_fallback=_IMAGE.about("The image to run where the host has no NVIDIA GPU at all."),
    env=either(_ENV, _ENV_LIST).about("Variables. Values reach the job as typed."),
    secrets=one_or_more(scalar(_variable)).about("Variables taken from the caller and never stored."),
    env_file=one_or_more(_ENV_FILE).about("Files of NAME=value lines, whose values are never shown or stored."),
    mounts=MOUNTS.about("SOURCE:TARGET or SOURCE:TARGET:ro."),
    entrypoint=_WORDS.then(container.entrypoint).about("Takes the place of the image's entrypoint; [] for none."),
    devices=one_or_more(_DEVICE).about("Devices other than GPUs, or folders of them: SOURCE[:TARGET][:PERMISSIONS]."),
    cap_add=one_or_more(scalar(container.capability, type="string")).about("Linux capabilities, like IPC_LOCK."),
    tmpfs=one_or_more(LINE).then(container.tmpfs).about("Folders in RAM: PATH or PATH:OPTIONS."),
    ulimits=mapping_of(matching("|".join(container.ULIMITS), f"one of {', '.join(container.ULIMITS)}"), _ULIMIT).about(
        "Limits: a number, or {soft, hard}; -1 for none."
    ),
    pip=either(LINE, list_of(LINE)).about(
        "Extra packages: a list like [ogb, -e .], a requirements file or a pyproject.toml."
    ),
    data_at=one_or_more(LINE.then(_place_of_data)).about(
        "Where the dataset cache also appears, from the code's folder."
    ),
    metrics=either(LINE.then(_metrics_file), mapping_of(LINE, LINE.then(_pattern)).then(_patterns)).about(
        "A file that the job writes, or patterns over its output, like {val: 'Val: {number}'}."
    ),
    objective=keys(max=LINE, min=LINE)
    .then(_objective)
    .about("The metric by which the best step and setting are chosen."),
    ports=one_or_more(scalar(_port))
    .then(_ports)
    .about("Ports to open on the host's 127.0.0.1: 6006, or HOST:CONTAINER."),
    prepare=either(
        COMMAND.then(Prepare),
        keys(("command",), command=COMMAND, creates=scalar(_cache_folder)).then(lambda v: Prepare(**v)),
    ).about("Runs once, without a GPU, to fill the dataset cache."),
    timeout=DURATION.about("The time limit of each attempt; 0 for none."),
    idle_timeout=DURATION.about("Stop the job once it has had no output, CPU time or GPU work for so long."),
    stop_grace=DURATION.about("Time between SIGTERM and SIGKILL."),
    retries=integer(0, 100).about("Further attempts after failures that a retry can fix."),
    priority=integer(-1000, 1000).about("Higher goes first among your own waiting jobs."),
    preemptible=BOOLEAN.about("Take only room that no other job wants, and give way to any that does."),
    cpus=integer(1, 4096).about("Cores to reserve."),
    ram=SIZE.then(_ram).about("RAM to reserve; also the limit."),
    ipc=choice("host", "private").about("The IPC namespace."),
    shm_size=SIZE.about("The size of /dev/shm, with ipc: private."),
    network=matching(r"[A-Za-z0-9][A-Za-z0-9_.-]*", "a network's name").about("host, none, or a network."),
    user=matching(r"caller|root|[0-9]{1,10}:[0-9]{1,10}", "caller, root or UID:GID").about("Who runs it."),
    torchrun=scalar(_torchrun, type=["boolean", "integer"]).about(
        "Start `python X` through torchrun: true for a process per GPU, or a number of processes."
    ),
    sweep=SWEEP.about("Values, mappings, files or ranges for each parameter, used as ${{ name }}."),
    samples=integer(1, MAX_RUNS).about(
        "How many times to draw the parameters that have min and max, or a distribution."
    ),
    search=choice("random", "tpe").about("How the draws are chosen; tpe follows the results. Default: random."),
    prune=BOOLEAN.about("Stop the draws whose objective lags behind the others'."),
    parallel=integer(1, MAX_RUNS).about("The most runs of a sweep at one time."),
    fail_fast=BOOLEAN.about("Skip the rest of a sweep that can only fail. Default: true."),
    nodes=integer(1, 10_000).about("Nodes, on Slurm."),
    slurm=SLURM.about("Settings for --on slurm."),
    log_limit=SIZE.about("Keep only the start and the end of a log that grows beyond this."),
    notify=COMMAND.about("Runs on the host when the job ends, with the record on stdin."),
)


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of job files."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "pyg-launch job", **JOB.schema}
