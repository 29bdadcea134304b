"""From a laptop to two hosts, over a real ssh."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from urllib.request import ProxyHandler, build_opener

import pexpect
import pytest

from tests.bench import A100, until
from tests.bench.runs import read_until
from tests.bench.ssh import Laptop

ODD = 'it\'s "$HOME" `x` é'


@pytest.fixture
def laptop(engine):
    with closing(Laptop(engine)) as laptop:
        yield laptop


@pytest.fixture
def a(laptop):
    return laptop.hosts["a"]


def succeed(laptop, *words, **options):
    result = laptop.launch(*words, **options)
    assert result.returncode == 0, result.stderr
    return result


def page(url):
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read()


def git(folder, *words):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", folder, *words], check=True)


def test_a_job_runs_there_with_its_project_its_words_and_its_secrets(laptop, a):
    (a.home / ".bashrc").write_text("echo Welcome; printf 'no line end'")
    (a.home / "datasets").mkdir()
    (a.home / "datasets/graph").write_text("of the host\n")
    laptop.job("one\n", f"{ODD}/file")
    laptop.job("KEY=from-the-file\n", ".env")
    script = 'cat */file /d/graph; echo "$1"; echo $TOKEN$KEY | wc -c; echo error >&2; find * .env -prune; exit 3'
    keys = {"command": ["sh", "-c", script, "sh"], "secrets": "TOKEN", "env_file": ".env", "mounts": "~/datasets:/d"}
    job = laptop.job(json.dumps(keys))
    result = laptop.launch("--host", "a", job, "--name", ODD, "--", ODD, env={"TOKEN": "from-the-shell"})
    assert (result.returncode, result.stdout) == (3, f"one\nof the host\n{ODD}\n28\n{ODD}\njob.yaml\n"), result.stderr
    assert "error\n" in result.stderr
    record = succeed(laptop, "show", ODD, "--host=a", "--json").json
    assert (record["host"], record["user"], len(record["gpus"])) == ("a", "a", 1)
    stored = subprocess.run(["grep", "-rl", "from-the-", a.root, laptop.root / "home-0"], capture_output=True)
    assert stored.stdout == b""
    assert laptop.launch("rerun", record["id"], env={"TOKEN": "short-token"}).stdout.splitlines()[3] == "25"
    assert a.link.logins == 1


def test_only_what_changed_travels_and_each_job_keeps_its_own_code(laptop, a):
    laptop.job("echo first\n", "train.sh")
    laptop.job("big.bin\n", ".gitignore")
    laptop.job("inner", "library/notes.md")
    (laptop.dir / "tracked.bin").write_bytes(os.urandom(2**20))
    os.truncate(laptop.job("", "big.bin"), 2**25)
    job = laptop.job("command: sh train.sh; mkdir -p data; echo . >>data/runs; cat data/runs library/notes.md")
    for folder in (laptop.dir / "library", laptop.dir):
        for words in (["init", "-q"], ["add", "--no-warn-embedded-repo", "."], ["commit", "-qm", "."]):
            git(folder, *words)
    occupants = [a.occupy(uuid, 39_000) for uuid in a.uuids]
    first = succeed(laptop, job, "--host", "a", "--detach")
    assert "git ignores big.bin" in first.stderr

    sent = a.link.passed["up"]
    laptop.job("echo second\n", "train.sh")
    (laptop.dir / "tracked.bin").unlink()
    second = succeed(laptop, job, "--host", "a", "--gpus", "0", "--json")
    assert (a.link.passed["up"] - sent < 20_000, "big.bin" in second.stderr) == (True, False)
    assert ({"big.bin", "tracked.bin"} & set(os.listdir(a.project)), second.json["git_dirty"]) == (set(), True)
    for occupant in occupants:
        occupant.release()
    assert succeed(laptop, "logs", "-f", first.stdout.strip()).stdout == "first\n.\n.\ninner"


def test_listings_cover_all_hosts_and_name_one_that_is_down(laptop, a):
    laptop.config.write_text("hosts: [a, b]")
    a.describe(gpus=[A100])
    a.occupy(a.uuids[0], 39_000)
    keys = "metrics: {epoch: 'Epoch: {number}', val: 'Val: {number}'}\nsweep: {seed: [1]}"
    job = laptop.job(f"{keys}\ncommand: |\n  echo Epoch: 1 Val: 0; echo Epoch: 2 Val: ${{{{ seed }}}}")
    assert "chose b: the job fits there now" in succeed(laptop, job, "--host", "any").stderr
    succeed(laptop, job, "--host", "a", "--set", "sweep.seed=[3]", "--gpus", "0")
    for file in laptop.root.glob("home-0/state/sent/" + "?" * 8):  # As on another laptop.
        file.unlink()

    jobs = succeed(laptop, "history", "--json").json
    assert [(each["host"], len(each["runs"])) for each in jobs] == [("a", 1), ("b", 1)]
    ids = [each["id"] for each in jobs]
    (row,) = succeed(laptop, "results", *ids, "--mean-over", "seed", "--json").json
    assert (row["metrics"]["val"]["mean"], row["metrics"]["val"]["n"]) == (2, 2)
    assert [each["value"] for each in succeed(laptop, "curves", *ids, "--mean-over", "seed", "--json").json] == [0, 2]
    assert re.search(r"(?s)── a ──.*GPU 0.*── b ──.*GPU 3", succeed(laptop, "status").stdout)

    a.link.is_silent = True
    a.link.cut()
    status = succeed(laptop, "status", "--json").json
    assert (status["warnings"], {gpu["host"] for gpu in status["gpus"]}) == (
        ["cannot reach a: no answer within 2.5s"],
        {"b"},
    )


def test_ctrl_c_stops_the_job_and_a_broken_link_does_not(laptop, a):
    job = laptop.job("command: for n in $(seq 600); do echo $n; sleep 0.1; done")
    viewer = laptop.start(job, "--host", "a")
    seen = read_until(viewer.stdout, "3\n")
    a.link.cut()
    until(lambda: a.link.logins == 2)
    seen += read_until(viewer.stdout, "20\n")
    os.killpg(viewer.pid, signal.SIGINT)
    seen += viewer.stdout.read()
    assert viewer.wait(60) == 130
    assert seen == a.own("logs", "job").stdout


def test_one_login_through_a_jump_host_outlasts_ctrl_c_and_ctrl_c_says_when_the_host_is_gone(laptop, a):
    asked = laptop.lock_key()
    laptop.config.write_text("hosts: [a]")
    laptop.configure_ssh("Host a\nProxyJump b\nRequestTTY force\nRemoteCommand tmux")
    assert succeed(laptop, "history", "--json").stderr == ""
    script = "trap 'echo caught' TERM INT; echo up; while :; do sleep 0.1; done"
    viewer = laptop.start(laptop.job(f"command: {script}\ngpus: 0\nstop_grace: 1h"), "--host", "a")
    read_until(viewer.stdout, "up")
    os.killpg(viewer.pid, signal.SIGINT)
    read_until(viewer.stdout, "caught")
    assert (len(asked.read_text().splitlines()), a.link.logins) == (2, 1)
    a.link.close()
    read_until(viewer.stderr, "Trying again")
    os.killpg(viewer.pid, signal.SIGINT)
    assert (viewer.wait(60), "`launch cancel " in viewer.stderr.read()) == (69, True)
    assert "cannot reach a" in laptop.launch("cancel", "job").stderr
    assert laptop.launch("tensorboard", "job", "--host", "a").returncode == 69


def test_a_link_that_breaks_in_the_upload_or_the_submission_starts_the_job_once(laptop, a):
    (laptop.dir / "graph.bin").write_bytes(content := os.urandom(20 * 2**20))
    a.link.cut_after("up", 12 * 2**20)
    # The link breaks as soon as the host has a job, and before its answer has left.
    viewer = laptop.start("--host", "a", "--gpus", "0", "--", "wc", "-c", "graph.bin")
    while not list(a.home.glob("state/runs/*")) and viewer.poll() is None:
        time.sleep(0.001)
    a.link.cut()
    assert (viewer.communicate(timeout=120)[0], viewer.returncode) == (f"{len(content)} graph.bin\n", 0)
    assert ((a.project / "graph.bin").read_bytes() == content, a.link.passed["up"] < 30 * 2**20) == (True, True)
    assert (len(a.own("history", "--json").json), a.link.logins) == (1, 3)


def test_fetch_goes_on_after_a_break_and_overwrites_nothing_of_the_users(laptop, a):
    script = (
        "echo run $0; echo w >best.pt; cd /workspace/output; head -c 6000000 /dev/urandom >big; ln -s /etc/passwd link"
    )
    job = laptop.job(json.dumps({"command": ["sh", "-c", script, "${{ n }}"], "sweep": {"n": [1, 2]}, "gpus": 0}))
    sweep = succeed(laptop, job, "--host", "a", "--json").json
    mine = laptop.job("mine", "out/2/big")
    a.link.cut_after("down", 4 * 2**20)
    before = a.link.passed["down"]
    done = succeed(laptop, "fetch", sweep["id"], "out", "--json").json
    assert (done["kept"], sorted(done["left_out"]), mine.read_text()) == (["2/big"], ["1/link", "2/link"], "mine")
    assert a.link.passed["down"] - before < 8 * 2**20
    folder = laptop.dir / "out/1"
    assert sorted(os.listdir(folder)) == ["big", "launch.log", "project", "run.json"]
    assert (folder / "big").read_bytes() == (a.home / f"state/runs/{sweep['id']}/output/1/big").read_bytes()
    assert ((folder / "project/best.pt").read_text(), "run 1\n" in (folder / "launch.log").read_text()) == ("w\n", True)
    assert succeed(laptop, "fetch", sweep["id"], "out", "--json").json["copied"] == []


def test_the_terminal_and_a_jobs_ports_come_through(laptop, a):
    job = laptop.job("command: 'read word; echo got $word $TOKEN | wc -c; exit 4'\nsecrets: TOKEN\ngpus: 0")
    words, env = ["-m", "launcher", "--host", "a"], laptop.env | {"TOKEN": "12345678"}
    with pexpect.spawn(sys.executable, [*words, str(job), "-i"], env=env, cwd=laptop.dir, timeout=60) as child:
        child.expect("starting")
        child.sendline("abc")
        child.expect("17")
        child.expect(pexpect.EOF)
    assert child.exitstatus == 4

    laptop.job("served", "index.html")
    server = laptop.start(
        laptop.job("command: httpd -f -p 127.0.0.1:18765\nports: 18765\nnetwork: host\ngpus: 0"), "--host", "a"
    )
    url = re.search(r"http://\S+", read_until(server.stderr, "is at"))[0]
    until(lambda: page(url) == b"served")
    assert succeed(laptop, "exec", "job", "--host", "a", "--", "cat", input=ODD).stdout == ODD
    assert laptop.launch("cancel", "other", "--host", "a", "--json").json["error"]["kind"] == "unknown_job"
    script = '"$0" -m launcher cancel --all --host a --json >cancelled; cat'
    assert laptop.run(["sh", "-c", script, sys.executable], input="left unread").stdout == "left unread"
    assert (json.loads((laptop.dir / "cancelled").read_text())[0]["state"], server.wait(60)) == ("cancelled", 143)


def test_a_notebook_comes_through_once_it_is_up_and_again_after_a_break(laptop, a):
    script = "#!/bin/sh\nsleep 0.5; echo served >/tmp/lab; exec httpd -f -h /tmp -p 127.0.0.1:${3#--port=}"
    laptop.job(script, "jupyter").chmod(0o755)
    job = laptop.job("command: x\ngpus: 0\nenv: {PATH: '/workspace/project:/bin:/usr/bin'}")
    assert laptop.launch("notebook", job, "--host", "a", "--port", a.link.port).returncode == 2
    assert a.link.logins == 0
    server = laptop.start("notebook", job, "--host", "a")
    url = re.search(r"http://\S+", read_until(server.stderr, "is at"))[0]
    assert page(url) == b"served\n"
    a.link.cut()
    until(lambda: a.link.logins == 2 and page(url))
    os.killpg(server.pid, signal.SIGINT)
    assert (server.wait(60), "ssh -N" in server.stderr.read(), page(url)) == (130, False, None)


def test_doctor_names_what_is_wrong_on_the_way_and_finds_a_launcher_on_the_login_path(laptop, a):
    def first_failure(host="a"):
        return next(
            (
                each
                for each in laptop.launch("doctor", "--host", host, "--json").json["checks"]
                if each["status"] == "failed"
            ),
            None,
        )

    (a.home / "env").mkdir()
    program = a.program.rename(a.home / "env/launch")
    assert "has no `launch` that ssh can find" in first_failure()["detail"]
    (a.home / ".bash_profile").write_text("echo Welcome; PATH=$PATH:~/env")
    job = laptop.job("command: x\nmounts: /only/there:/d")
    assert succeed(laptop, "check", job, "--host", "a", "--json").json["ok"]
    a.config.write_text("backend: slurm")
    program.write_text(
        re.sub(r"DOCKER_HOST=\S+", f"DOCKER_HOST=unix://{a.root}/none PATH={a.root}", program.read_text())
    )
    assert first_failure()["detail"] == "there is no sbatch on the PATH"
    program.write_text("#!/bin/sh\necho \"No such command 'serve'.\" >&2; exit 2")
    assert "Install the same release" in first_failure()["hint"]
    laptop.hosts["b"].link.close()
    assert (first_failure("b")["name"], laptop.launch("--host", "b", "status").returncode) == ("ssh", 69)


AS_ON_A_MAC = """
    import os, select, signal, socket, sys

    sys.platform = "darwin"
    for module, names in {
        os: "sched_getaffinity posix_fallocate pipe2 memfd_create pidfd_open getxattr setxattr O_PATH O_TMPFILE",
        signal: "sigwaitinfo sigtimedwait",
        select: "epoll",
        socket: "SO_PEERCRED",
    }.items():
        for name in names.split():
            delattr(module, name)
    sys.modules.update(dict.fromkeys(["pynvml", "docker"]))

    def refuse_linux(event, arguments):
        if event in ("open", "os.listdir", "os.scandir", "socket.bind"):
            assert not str(arguments[event == "socket.bind"]).startswith(("/proc", "/sys", "\\\\0")), arguments

    sys.addaudithook(refuse_linux)
"""


def test_the_api_and_the_command_need_nothing_that_a_mac_lacks(laptop):
    laptop.config.write_text("hosts: [a]")
    program = """
    import launcher
    from launcher.__main__ import main

    run = launcher.submit(launcher.load({"command": "echo $((6 * 7))", "gpus": 0}), host="a")
    print(run.wait().host, [data for stream, data in run.logs() if stream is launcher.Stream.STDOUT])
    print(len(launcher.status().gpus), len(launcher.records()), len(launcher.results(run.id)))
    print(sorted(launcher.fetch(run.id).copied))
    with launcher.use_host("a"):
        print(len(launcher.usage()), launcher.dry_run(launcher.load({"command": "true"})).gpus[0].index, flush=True)
    sys.argv[1:] = "--gpus", "0", "--host", "any", "--", "echo", "done"
    main()
    """
    result = laptop.run([sys.executable, laptop.job(AS_ON_A_MAC + program, "../mac.py")])
    lines = ["a [b'42\\n']", "4 1 1", "['launch.log', 'run.json']", "1 0", "done"]
    assert result.stdout.splitlines() == lines, result.stderr
