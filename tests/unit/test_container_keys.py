"""`env_file`, `entrypoint`, `devices`, `cap_add`, `tmpfs` and `ulimits`, as far as they need no engine."""

import os
import stat
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml

from launcher.errors import LaunchError
from launcher.job import env_file
from launcher.job.advice import file_warnings
from launcher.job.command import arguments, entrypoint_for_other_commands
from launcher.job.definition import Device, Ulimit
from launcher.job.keys import json_schema
from launcher.job.load import check_again, load


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, env=None):
        if env is not None:
            Path(".env").write_bytes(env if isinstance(env, bytes) else env.encode())
        Path("job.yaml").write_text(text if text.startswith("command") else f"command: x\n{text}")
        return load("job.yaml")

    return read


def refusal(read, *args):
    with pytest.raises(LaunchError) as raised:
        read(*args)
    assert raised.value.exit_code == 65
    return f"{raised.value.message} {raised.value.hint}"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("entrypoint: conda run -n 'my env'", ("conda", "run", "-n", "my env")),
        ("entrypoint: [a b, c]", ("a b", "c")),
        ("entrypoint: ''", ()),
        ("entrypoint: []", ()),
        ("entrypoint: ['']", ()),
        ("devices: [/dev/infiniband/]", (Device("/dev/infiniband", "/dev/infiniband"),)),
        ("devices: /dev/null:r", (Device("/dev/null", "/dev/null", "r"),)),
        ("devices: ['/dev/null:/dev/x:rw']", (Device("/dev/null", "/dev/x", "rw"),)),
        ("devices: [{source: /dev/null, target: /dev/x}]", (Device("/dev/null", "/dev/x"),)),
        ("cap_add: [ipc_lock, CAP_SYS_ADMIN, SYS_PTRACE]", ("IPC_LOCK", "SYS_ADMIN", "SYS_PTRACE")),
        ("tmpfs: /run", {"/run": ""}),
        ("tmpfs: ['/a/:mode=755,uid=1009', '/b:size=2GiB']", {"/a": "mode=755,uid=1009", "/b": "size=2G"}),
        ("ulimits: {memlock: -1, core: unlimited}", {"memlock": Ulimit(-1, -1), "core": Ulimit(-1, -1)}),
        ("ulimits: {nofile: {soft: 20000, hard: 40000}}", {"nofile": Ulimit(20000, 40000)}),
    ],
)
def test_the_forms_of_compose_are_taken_by_the_loader_and_the_schema(read, text, value):
    assert getattr(read(text), text.partition(":")[0]) == value
    jsonschema.validate(yaml.safe_load(Path("job.yaml").read_text()), json_schema())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("entrypoint: a 'b", "No closing quotation"),
        ("entrypoint: a && b", "no shell runs it"),
        ("entrypoint: a ${{ job.id }}", "put that into command"),
        ("command: train.py | tee log\nentrypoint: python", "takes only arguments"),
        ("devices: [/dev/nothing]", "does not exist"),
        ("devices: [/etc]", "neither a device"),
        ("devices: [null0]", "not an absolute path"),
        ("devices: ['/dev/null:/dev/x:rx']", "permissions"),
        ("cap_add: [IPC_LOK]", "like IPC_LOCK"),
        ("tmpfs: [scratch]", "not an absolute path"),
        ("tmpfs: ['/a:size=much']", "not an option of tmpfs"),
        ("tmpfs: [/a:exec,size=1g]", "quote an item"),
        ("tmpfs: [/a, /a/]", "twice"),
        ("tmpfs: [/workspace/output]", "already taken"),
        ("tmpfs: [/dev]", "the container needs"),
        ("ulimits: {files: 1}", "nofile"),
        ("ulimits: {nofile: 1k}", "neither a whole number"),
        ("ulimits: {nofile: {soft: 2, hard: 1}}", "soft is more than hard"),
        ("ulimits: {nofile: {soft: -1, hard: 1}}", "soft is more than hard"),
        ("ulimits: {nofile: {soft: 1}}", "hard` is required"),
        ("env_file: none.env", "required: false"),
        ("env_file: .", "not a plain file"),
    ],
)
def test_a_wrong_value_is_refused(read, text, said):
    assert said in refusal(read, text)


@pytest.mark.parametrize(
    "path",
    ["/dev", "/dev/", "//dev/./nvidia0", "/dev/nvidia-uvm", "/dev/nvidia-caps", "/dev/dri/card0", "/dev/shm/../dri"],
)
@pytest.mark.parametrize("through_link", [False, True])
def test_no_path_leads_to_a_gpu(read, path, through_link):
    Path("link").symlink_to(path)
    assert "not reserved" in refusal(read, f"devices: ['{Path('link').absolute() if through_link else path}:/x']")


@pytest.mark.parametrize(
    "text",
    [
        "devices: [nvidia.com/gpu=all]",
        "devices: ['nvidia.com/gpu=0:1']",
        "devices: [{source: nvidia.com/gpu=0}]",
        "cap_add: [all]",
        "cap_add: [CAP_SYS_MODULE]",
        "mounts: ['/dev/null:/var/run/nvidia-container-devices/all']",
    ],
)
def test_no_name_leads_to_a_gpu(read, text):
    assert "not reserved" in refusal(read, text)


@pytest.mark.skipif(os.getuid() != 0, reason="only root makes device nodes")
def test_a_gpus_node_is_known_under_another_name(read):
    os.mknod("card", stat.S_IFCHR, os.makedev(195, 0))
    assert "not reserved" in refusal(read, f"devices: [{Path('card').absolute()}]")


def test_a_link_that_now_leads_to_a_gpu_is_refused_when_the_job_is_submitted_again(read):
    (link := Path("link").absolute()).symlink_to("/dev/null")
    job = read(f"devices: [{link}]")
    link.unlink(), link.symlink_to("/dev/nvidia0")
    with pytest.raises(LaunchError, match="not reserved"):
        check_again(job)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("export A = b c  # note", "b c"),
        ("A=b#c", "b#c"),
        ('A="b # c" # note', "b # c"),
        (r'A="{\"b\":\t1}"', '{"b":\t1}'),
        (r"A='Let\'s \\ \t $OUTER ${OUTER}'", r"Let's \\ \t $OUTER ${OUTER}"),
        ('A="b\nc"', "b\nc"),
        ("A=", ""),
        ("B=1\nA=${B}$OUTER${NONE:-${B}}${B:+x}", "1o1x"),
        (r'A="\$OUTER $$OUTER"', "$OUTER $OUTER"),
        ("A=pa$sword=é", "pa$sword=é"),
        ("A", "inherited"),
    ],
)
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_env_file_is_read_as_people_write_it(read, monkeypatch, line, value, encoding, end):
    monkeypatch.setenv("OUTER", "o"), monkeypatch.setenv("A", "inherited")
    job = read("env_file: .env", f"# note\n\n{line}\n".replace("\n", end).encode(encoding))
    assert env_file.read_for_run(job).values["A"] == value


def test_later_files_win_and_env_wins_over_all(read):
    Path("raw.env").write_text('B="$b"\nC=2\nLAUNCH_JOB_ID=x')
    files = "[.env, {path: raw.env, format: raw}, {path: none, required: false}]"
    job = read(f"env_file: {files}\nenv: {{C: 3}}", "A=1\nB=1")
    assert env_file.read_for_run(job).values == {"A": "1", "B": '"$b"'}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("export CUDA_VISIBLE_DEVICES=hunter2", "gpus.ids"),
        ("'NVIDIA_VISIBLE_DEVICES'=hunter2", "gpus.ids"),
        ('A="hunter2', "not NAME=value"),
        ("hunter2/x=", "a variable's name"),
        ("A=${hunter2:?hunter2}", "not set"),
        ("A=hunter2\0", "NUL"),
    ],
)
def test_a_wrong_line_is_named_but_not_quoted(read, line, said):
    message = refusal(read, "env_file: .env", f"B=1\n\n{line}\n")
    assert (".env:3: " in message, said in message, "hunter2" in message) == (True, True, False), message


@pytest.mark.parametrize(("text", "suits"), [("# c\r\nA=b c\r\n", True), ("A='b'", False), ("export A=b", False)])
def test_only_a_plain_file_suits_docker_run(read, text, suits):
    assert env_file.read_for_run(read("env_file: .env", text)).suits_docker == suits


@pytest.mark.parametrize(
    ("entrypoint", "command", "printed"),
    [
        ("[printf, '%s,']", "a 'b c'", "a,b c,$x,"),
        ("[printf, '%s,']", "[a, b c]", "a,b c,$x,"),
        ("[printf, '%s,']", "$A ${{ p }}", "1,;p,$x,"),
        ("[bash, -c]", "printf %s, $A ${{ p }}", "1,;p,$x,"),
        ("[bash, -ec]", "['printf %s, $A']", "1,$x,"),
        ("[env, A=2]", "printf $A && printf %s, $A", "22,$x,"),
        ("[env, A=2]", "B=3 printenv A B", "2\n3\n"),
    ],
)
def test_the_command_follows_the_entrypoint(read, entrypoint, command, printed):
    job = read(f"command: {command}\nentrypoint: {entrypoint}\nsweep: {{p: [;p]}}")
    words = arguments(job.command, ["$x"], job.parameters, entrypoint=job.entrypoint)
    env = os.environ | {"A": "1", "LAUNCH_PARAM_p": ";p"}
    assert subprocess.run(words, env=env, capture_output=True, text=True).stdout == printed


@pytest.mark.parametrize(
    ("entrypoint", "kept"),
    [("./env.sh", True), ("bash env.sh", True), ("python -u", False), ("/bin/bash", False), ("bash -lc", False)],
)
def test_prepare_and_shells_keep_an_entrypoint_that_can_run_them(read, entrypoint, kept):
    job = read(f"entrypoint: {entrypoint}")
    assert entrypoint_for_other_commands(job) == (job.entrypoint if kept else ())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("cap_add: [SYS_ADMIN]", "user: root"),
        ("tmpfs: /tmp", "exec"),
        ("devices: [/dev/infiniband/uverbs99]", "this machine has no"),
        ("env_file: .env", ".env:1 uses a variable that is not set"),
    ],
)
def test_what_will_not_work_as_meant_gets_a_warning(read, text, said):
    (warning,) = file_warnings(read(text, "A=${NOT_SET}"))
    assert said in warning


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("mounts: [/dev:/dev]", "gives the job no GPU"),
        ("pip: ['torch_scatter -f https://data.pyg.org/whl/torch-2.1.0.html']", "-f has no effect"),
        ("pip: ['ogb==1.3.6 -i https://mirror/simple']", "-i has no effect"),
        ("pip: ['ogb --no-binary ogb']", "--no-binary has no effect"),
    ],
)
def test_what_version_0_1_accepted_to_no_effect_gets_only_a_warning(read, text, warning):
    assert warning in " ".join(file_warnings(read(text)))


def test_a_comment_behind_a_bare_name_is_no_value(read, monkeypatch):
    monkeypatch.setenv("MODE", "offline")
    assert env_file.read_for_run(read("env_file: .env", "MODE  # default='online'")).values == {"MODE": "offline"}
