"""The keys that name one's own files and ports, jobs without a file, and a job written out again."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import LaunchError, load
from launcher.images import files, from_pip
from launcher.job import Port
from launcher.job.advice import file_warnings
from launcher.job.command import arguments, as_shell_line, variable_for
from launcher.job.export import as_command_line, as_file
from launcher.job.load import from_command_line, with_overrides
from launcher.values import replace

REPOSITORY = Path(__file__).parents[2]
PYPROJECT = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["ogb>=1.3", "tqdm; python_version>\'3\'"]\n'
TEXT = st.text(st.sampled_from("a '\"\\$`!*\n\t\x1b{}[]:,#é-="), max_size=8)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files into the current folder."""

    def write(**files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    monkeypatch.chdir(tmp_path)
    write(**{"pyproject.toml": PYPROJECT})
    return write


def job(**keys):
    return load({"command": "x", **keys})


@pytest.mark.parametrize(
    ("pip", "lines"),
    [
        (["-e ."], ["-e ./"]),
        ("-e .", ["-e ./"]),
        (".", ["./"]),
        (["--editable=.[dev,gpu]", "libs/my lib"], ["-e ./[dev,gpu]", "./libs/my lib"]),
        ("pyproject.toml", ["ogb>=1.3", "tqdm; python_version>'3'"]),
        (["-r req/all.txt", "b"], ["# all", "a==1 \\", "  --hash=sha256:0", "-e ./", "-c ./req/pins.txt", "b"]),
        (["req/base.txt"], ["a==1 \\", "  --hash=sha256:0"]),
        (
            ["--no-index --find-links req", "-e file:.", "-e .#egg=x -C a=b"],
            ["--no-index", "-f ./req", "-e ./", "-e ./ -C a=b"],
        ),
        (["-f req", "--find-links /wheels", "-r /opt/r.txt"], ["-f ./req", "--find-links /wheels", "-r /opt/r.txt"]),
        (["-e git+https://h/r.git#egg=r", "a @ https://h/a.whl", "--pre", "a[b] >= 1.0.*, != 2 # c"], None),
        (["torch>=1.8+cu111", "pytz>dev", "a (==1) ; os_name == 'posix' --hash=sha256:0", "b -C x=y", "c-C"], None),
    ],
)
def test_pip_becomes_the_lines_of_one_file(project, pip, lines):
    project(**{"libs/my lib/setup.py": "", "req/pins.txt": "", "req/base.txt": "a==1 \\\r\n  --hash=sha256:0\r\n"})
    project(**{"req/all.txt": "# all\n-r base.txt\n-e .\n-c pins.txt"})
    assert list(job(pip=pip).pip) == (lines or pip)


FROZEN = [
    "certifi @ file:///croot/certifi_1690232220950/work/certifi",
    "six @ file:///home/conda/feedstock_root/build_artifacts/six_1620240208055/work",
    "torch-scatter @ file:///usr/share/miniconda/envs/test/conda-bld/pytorch-scatter_1656404263000/work",
    "idna @ file:///C:/b/abs_bdhbebrioa/croot/idna_1666125572046/work",
    "rich @ file:///Users/me/Library/Caches/pypoetry/artifacts/rich-13.0-py3-none-any.whl",
    "-e d:\\code\\mine",
]


def test_the_paths_of_another_machine_in_a_freeze_are_all_named(project):
    project(**{"r.txt": "\n".join(["ogb==1.3.6", *FROZEN])})
    with pytest.raises(LaunchError) as refusal:
        job(pip="r.txt")
    assert [line.strip() for line in refusal.value.message.splitlines()[1:-1]] == FROZEN
    assert "pip list --format=freeze" in refusal.value.message


def test_a_file_url_may_name_the_code_or_a_path_of_the_image(project):
    of_image = "a @ file:///opt/wheels/a-1-py3-none-any.whl"
    assert job(pip=[f"mine @ file://{Path.cwd()}", of_image]).pip == ("./", of_image)


def test_a_path_of_pip_counts_from_the_code_if_not_from_the_file(project):
    project(**{"jobs/a.yaml": "command: x\ncode: ..\npip: [-e ., -r pyproject.toml]"})
    assert load("jobs/a.yaml").pip[:2] == ("-e ./", "ogb>=1.3")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"pip": ["ogb=1.3"]}, "is not a requirement"),
        ({"pip": ["numpy>=1", "<2"]}, "'<2' is not a requirement"),
        ({"pip": ["a; python_version >"]}, "is not a requirement"),
        ({"pip": ["--no-deps"]}, "no option of a requirements file"),
        ({"pip": ["-e"]}, "lacks its value"),
        ({"pip": ["a==1 --foo"]}, "is not a requirement"),
        ({"pip": ["-i https://${T}@h"], "env": {"T": "1"}}, "a build does not get ${T}"),
        ({"pip": ["-r none.txt"]}, "none.txt: cannot be read"),
        ({"pip": ["-r loop.txt"]}, "includes itself"),
        ({"pip": ["-e ./docker"]}, "no Python project"),
        ({"pip": ["./none"]}, "does not exist"),
        ({"pip": ["-e ."], "code": "docker"}, "outside the job's code"),
        ({"pip": "dynamic.toml"}, "pip: [-e .]"),
        ({"pip": ["-e broken"]}, "not valid TOML"),
        ({"image": {"build": "none"}}, "is not a folder"),
        ({"image": {"build": "."}}, "Dockerfile does not exist"),
        ({"data_at": "."}, "would hide /workspace/project"),
        ({"data_at": "../output"}, "would hide /workspace/output"),
        ({"data_at": "pyproject.toml/x"}, "is a file"),
        ({"data_at": "d", "mounts": "docker:/workspace/project/d"}, "already taken"),
        ({"metrics": "../m.json"}, "not a file inside the output folder"),
        ({"metrics": r"Test: ([\d.]+)"}, "needs its metric's name"),
        ({"metrics": "${{ seed }}.json"}, "is not defined"),
        ({"metrics": {"a": "("}}, "is not a pattern"),
        ({"metrics": {"a": r"Test: \d+"}}, "needs ( )"),
        ({"metrics": {"a": r"(?<=x)(\d)"}}, "no lookarounds"),
        ({"metrics": {"a": "(.{900})"}}, "too large"),
        ({"ports": ["0.0.0.0:80:80"]}, "127.0.0.1 alone"),
        ({"ports": [70000]}, "from 1 to 65535"),
        ({"ports": [1, 1]}, "twice"),
        ({"ports": [1], "network": "none"}, "need a network"),
        ({"ports": ["2:1"], "network": "host"}, "keeps its number"),
        ({"ports": ["2:1"], "sweep": {"a": [1, 2]}}, "cannot all have port 2"),
    ],
)
def test_a_wrong_value_is_refused_when_the_job_loads(project, keys, said):
    project(**{"loop.txt": "-r loop.txt", "dynamic.toml": '[project]\ndynamic = ["dependencies"]'})
    project(**{"broken/pyproject.toml": "[", "docker/a": ""})
    with pytest.raises(LaunchError) as refusal:
        job(**keys)
    assert refusal.value.exit_code == 65
    assert said in refusal.value.message


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (["data"], "Data Data/a.py a.py b.py"),
        (["/[^a]*.py", "*/"], ""),
        (["**/*.py", "!a.p?"], "Data a.py data data/x"),
        (["*", "!*/x", "![a]*"], "a.py data/x"),
        (["x", " ./data/ ", "!data/x", "*.py"], "Data Data/a.py data/x"),
    ],
)
def test_dockerignore_is_read_as_docker_reads_it(project, lines, kept):
    project(**dict.fromkeys(["c/Data/a.py", "c/data/x", "c/a.py", "c/b.py"], ""))
    project(**{"c/.dockerignore": "\r\n".join(["# a.py", "", *lines])})
    assert list(files.of_project(Path("c"))) == kept.split()


@pytest.mark.parametrize("login", ["me:hunter2", "hunter2"], ids=["password", "token"])
def test_a_login_in_pip_is_warned_of_and_not_shown(login):
    made = job(pip=[f"--extra-index-url https://{login}@h/simple"])
    assert ("hunter2" in as_command_line(made), len(list(file_warnings(made)))) == (False, 1)


def test_ports_are_spelt_as_in_compose():
    assert job(ports=[6006, "16006:80", "127.0.0.1:8:9/tcp"]).ports == (Port(6006), Port(80, 16006), Port(9, 8))


def test_data_at_warns_of_what_it_hides(project):
    project(**{"data/mine.csv": ""})
    assert job(data_at=["data", "../data"]).data_at == ("/workspace/project/data", "/workspace/data")
    assert ["hides what is in" in each for each in file_warnings(job(data_at="data"))] == [True]


@pytest.mark.parametrize(("line", "code_counts"), [("-e .", False), (".", True)])
def test_a_project_is_installed_again_only_when_it_must_be(project, line, code_counts):
    def recipe():
        return from_pip.recipe_for(job(pip=[line]).pip, "base", Path)

    project(**{"mine/__init__.py": "", ".env": "KEY=1", "runs/big.pt": "", ".gitignore": "runs/"})
    subprocess.run(["git", "init", "-q"], check=True)
    first = recipe()
    assert {name for name in first.request_on("base").context if name.startswith("project/")} == {
        "project/mine",
        "project/mine/__init__.py",
        "project/pyproject.toml",
    }
    project(**{"mine/__init__.py": "x = 1"})
    assert (recipe().name != first.name) == code_counts
    second = recipe()
    changes = [
        {"pyproject.toml": PYPROJECT + "# lib/deps.in"},
        {"lib/deps.in": "a"},
        {"lib/deps.in": "b"},
        {"new/b.py": ""},
    ]
    assert len({second.name, *(project(**change) or recipe().name for change in changes)}) == 5


@pytest.mark.parametrize(
    ("words", "name", "command", "env"),
    [
        (["python", "-u", "src/train.py", "a b"], "train", ("python", "-u", "src/train.py", "a b"), {}),
        (["LR=1", "python", "-m", "pkg.main", "x=2"], "pkg.main", ("python", "-m", "pkg.main", "x=2"), {"LR": "1"}),
        (["A=1", "nvidia-smi | head"], "nvidia-smi", "nvidia-smi | head", {"A": "1"}),
    ],
)
def test_a_command_line_is_a_job_in_the_current_folder(project, words, name, command, env):
    made = from_command_line(words)
    assert (made.name, made.command, made.env, made.code) == (name, command, env, os.getcwd())


def test_python_values_are_taken_as_a_file_would_have_them(project):
    made = load({"command": ["x", 1e-3], "code": Path(), "snapshot": True, "sweep": {"s": range(2)}, "ram": None})
    assert (made.command, made.snapshot, made.sweep) == (("x", "0.001"), True, {"s": ("0", "1")})
    with pytest.raises(TypeError, match="not set"):
        job(env={"A": {1}})


EVERY_KEY = """
{name: a b, image: {build: ., args: {A: 1}}, command: "x ${{ m.o.lr }}", code: ., snapshot: true, workdir: d,
 gpus: {ids: [1, 0], count: 1, memory: 1500MiB, model: A100, order: pci}, guard: false, cpu_fallback: c, env: {A: ''},
 secrets: [S], mounts: ['/etc:/e:ro'], pip: [-e ., a], prepare: {command: p, creates: C}, data_at: d,
 metrics: {a: 'a: (.*)'}, ports: [1, '3:2'], timeout: 0, idle_timeout: 90m, stop_grace: 0.5s, retries: 1, priority: -1,
 cpus: 2, ram: 2GiB, ipc: private, shm_size: 1G, network: n, user: root, samples: 3, parallel: 1, nodes: 2,
 notify: [n], sweep: {m: [{o: {lr: 1}}, {o: {lr: 2}, h: 'null'}], wd: {min: 0, max: 1e-2}}, slurm: {qos: q},
 log_limit: 1G, env_file: [Dockerfile.env, {path: no, required: false, format: raw}], entrypoint: [], cap_add: kill,
 devices: ['/dev/null:/dev/x:r'], tmpfs: [/a, '/b:size=1g,exec'], ulimits: {core: 0, nofile: {soft: 1, hard: -1}}}
"""


@pytest.mark.parametrize("file", [None, *sorted(REPOSITORY.glob("jobs/*.yaml"))], ids=lambda file: file and file.stem)
def test_a_job_that_is_written_out_loads_as_itself(project, file):
    project(**{"job.yaml": EVERY_KEY, "Dockerfile": "FROM a", "Dockerfile.env": ""})
    first = load(file or "job.yaml")
    assert with_overrides(first, []) == first
    if file is None:
        project(**{"job.yaml": as_file(first)})
        assert (load("job.yaml"), yaml.safe_load(as_file(first))["ram"]) == (first, "2GiB")


def bash(script, **env):
    return subprocess.run(["bash", "-c", script], capture_output=True, env=os.environ | env).stdout


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(TEXT, TEXT, st.booleans())
def test_the_line_to_repeat_a_job_makes_the_same_job(value, argument, is_script):
    command = "[ -d . ] && echo ${{ p }}" if is_script else ["echo", "${{ p }}"]
    first = load({"command": command, "env": {"A": value.replace("{", "")}, "sweep": {"p": [value]}}, args=[argument])
    line = as_command_line(first)
    name, *words = os.fsdecode(bash(f'launch() {{ printf "%s\\0" "$@"; }}; {line}')).split("\0")[:-1]
    options, rest = words[: words.index("--")], words[words.index("--") + 1 :]
    again = from_command_line(rest, [*options[1::2], name.removeprefix("--")])
    assert line.isprintable()
    assert replace(again, command=again.command.strip() if is_script else again.command, file=first.file) == first


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(TEXT, st.sampled_from(["${{ p }}", '"<${{ p }}>"', "'<${{ p }}>'", "${{ p }} | cat; printf %s"]))
def test_a_runs_command_as_shown_does_what_the_run_did(value, use):
    script, args = f"printf '%s,' {use}", [value]
    ran = subprocess.run(arguments(script, args), capture_output=True, env=os.environ | {variable_for("p"): value})
    assert bash(as_shell_line(script, args, {"p": value})) == ran.stdout


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ("ARG R=23.11\nFROM nvcr.io/nvidia/pyg:${R}-py3", "nvcr.io/nvidia/pyg:24.07-py3"),
        ('ARG B="a:1"\nFROM $B\nARG B=c\nRUN <<EOF python\nfrom os import path\nEOF', "a:1"),
        ("from --platform=linux/amd64 a AS One\r\nFROM b\r\nFROM one\r\n", "a"),
        ("FROM a\nFROM b${R:+:${R}}", None),
        ("FROM a\nFROM \\\n b", None),
        ("FROM scratch", None),
    ],
)
def test_the_base_of_a_dockerfile_is_known_before_the_build_where_it_is_plain(project, text, base):
    project(Dockerfile=text)
    assert job(image={"build": ".", "args": {"R": "24.07"}}).build.base == base
