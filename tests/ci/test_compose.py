"""compose.yaml under real Compose, and with it a launcher that is itself in a container."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import requires
from urllib.request import ProxyHandler, build_opener
from uuid import uuid4

import pytest

from tests.bench import NGC_IMAGE, programs, until
from tests.bench.programs import REPOSITORY

pytestmark = [pytest.mark.xdist_group("compose"), pytest.mark.usefixtures("cpu_image")]


class Compose:
    """A project of its own, with `changes` to its services."""

    def __init__(self, tools, folder, env, changes):
        self._env = {name: str(value) for name, value in env.items()}
        override = folder / f"test-{uuid4().hex[:12]}.json"
        override.write_text(json.dumps({"services": changes}))
        files = ["--file", REPOSITORY / "compose.yaml", "--file", override]
        self._command = [
            tools / "docker-compose",
            "--project-name",
            override.stem,
            "--profile",
            "cpu",
            *files,
        ]

    def __call__(self, *words, code=0):
        command = [*self._command, *words]
        result = subprocess.run(command, env=self._env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("down", "--volumes", "--remove-orphans", "--timeout", "0")


@pytest.fixture(scope="module")
def launcher_image(engine, tools, tmp_path_factory):
    """Where the CPU image had to do without a registry, so does this: the same base, and the host's wheels."""
    folder = tmp_path_factory.mktemp("wheels")
    tag = f"pyg-launch-bench/launcher:{uuid4().hex[:12]}"
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        arguments = {}
        for base in engine.docker.images("pyg-launch-cpu-base")[:1]:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, "hatchling"]
            subprocess.run([*download, *requires("pyg-launch")], check=True)
            arguments = {"BASE": base["RepoTags"][0], "WHEELS": f"http://127.0.0.1:{server.server_port}/"}
            arguments["APT_PACKAGES"] = ""
        changes = {"launcher": {"image": tag, "build": {"network": "host", "args": arguments}}}
        env = {**os.environ, "DOCKER_HOST": engine.url, "DOCKER_BUILDKIT": "0"}
        threading.Thread(target=server.serve_forever).start()
        try:
            Compose(tools, folder, env, changes)("build", "launcher")
        finally:
            server.shutdown()
    yield tag
    engine.docker.remove_image(tag, force=True)


@pytest.fixture
def launcher(box, tools, launcher_image):
    """The launcher's services on the stand-in host, whose library stands for the one that the toolkit mounts."""
    (box.root / "etc").mkdir()
    settings = ("/etc/pyg-launch", "/etc/nvidia-container-runtime", "/etc/cdi", "/var/run/cdi")
    own = {
        "image": launcher_image,
        "volumes": [f"{box.root}/tmp:/var/tmp", *(f"{box.root}/etc:{folder}" for folder in settings)],
    }
    host = box.env["STAND_IN_HOST"]
    with_driver = own | {
        "tmpfs": ["/project/scratch"],
        "environment": {"STAND_IN_HOST": host, "LD_LIBRARY_PATH": "/driver"},
        "volumes": [*own["volumes"], f"{host}:{host}", f"{programs.driver().parent}:/driver:ro"],
    }
    env = box.env | {"DOCKER_SOCKET": box.engine.socket, "PROJECT_DIR": box.dir}
    with Compose(tools, box.root, env, {"launcher": with_driver, "launcher-cpu": own}) as compose:
        yield compose


def test_the_gpu_services_ask_for_what_nvidias_image_needs(box, tools):
    compose = Compose(tools, box.root, box.env | {"GPU": "2"}, {})
    services = json.loads(compose("config", "--format", "json").stdout)["services"]
    for service in (services["smoke"], services["notebook"]):
        assert (service["image"], service["ipc"], service["network_mode"]) == (NGC_IMAGE, "host", "host")
        assert service["ulimits"] == {"memlock": -1, "stack": 64 * 2**20}
        assert service["deploy"]["resources"]["reservations"]["devices"] == [
            {"driver": "nvidia", "device_ids": ["2"], "capabilities": ["gpu"]}
        ]
        assert service.get("entrypoint") is None


def test_smoke_fails_without_cuda_and_the_cpu_profile_trains(box, tools):
    offline = {"network_mode": "none"}
    changes = {
        "smoke": offline | {"image": "pyg-launch-cpu", "ulimits": {"memlock": 65536}},
        "smoke-cpu": offline,
    }
    with Compose(tools, box.root, box.env, changes) as compose:
        assert "CUDA" in compose("run", "--rm", "smoke", code=1).stderr
        command = json.loads(compose("config", "--format", "json").stdout)["services"]["smoke-cpu"]["command"]
        output = compose("run", "--rm", "smoke-cpu", *command, "--epochs", "30").stdout
    assert float(re.findall(r"Test: ([\d.]+)", output)[-1]) > 0.6


def test_the_notebook_answers_at_the_address_that_it_prints(box, tools):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Compose(tools, box.root, box.env | {"NOTEBOOK_PORT": port}, {}) as compose:
        compose("up", "--detach", "notebook-cpu")
        address = rf"(http://127\.0\.0\.1:{port})/lab\?(token=\w+)"
        server, token = until(lambda: re.search(address, compose("logs").stdout), 90).groups()
        with socket.socket() as client:  # Jupyter prints its address before it listens.
            until(lambda: client.connect_ex(("127.0.0.1", port)) == 0)
        get = build_opener(ProxyHandler({})).open
        assert json.load(get(f"{server}/api/kernels?{token}")) == []
        with pytest.raises(OSError, match="403"):
            get(f"{server}/api/kernels")


def test_the_launcher_service_runs_a_job_on_the_hosts_paths(box, launcher):
    box.occupy(0, 20000)
    (box.dir / "graphs").mkdir()
    (box.dir / "graphs/edges").write_text("0 1\n")
    box.job("""
        command: gpu-alloc 3000; cp /graphs/edges .; echo '{"loss":1}' >/workspace/output/metrics.json; sleep 1.5
        gpus: {ids: [0, 1], count: 1}
        mounts: [graphs:/graphs:ro]
    """)
    record = json.loads(launcher("run", "--rm", "launcher", "job.yaml", "--json").stdout)
    assert ([gpu["index"] for gpu in record["gpus"]], record["peak_gpu_memory_mib"]) == ([1], 3000)
    assert (box.dir / "edges").read_text() == "0 1\n"
    assert record["metrics"] == {"loss": 1}
    assert (box.root / "tmp/pyg-launch").is_dir()
    assert record["id"] in launcher("run", "--rm", "launcher", "history").stdout


def test_the_launcher_service_falls_back_to_the_cpu(box, launcher):
    box.job(f"command: echo ran\ncpu_fallback: {NGC_IMAGE}")
    assert launcher("run", "--rm", "launcher-cpu", "job.yaml").stdout == "ran\n"


@pytest.mark.parametrize(
    ("option", "path"),
    [
        ("--set=mounts=[scratch:/scratch]", "/project/scratch"),
        ("--set=code=link", "/usr/src"),
        ("--output=/tmp/results", "/tmp/results"),
    ],
)
def test_a_path_that_only_the_launchers_container_has_is_refused(box, launcher, option, path):
    (box.dir / "link").symlink_to("/usr/src")
    box.job("command: 'true'")
    result = launcher("run", "--rm", "launcher", "job.yaml", option, "--json", code=69)
    error = json.loads(result.stdout)["error"]
    assert error["kind"] == "path_not_shared"
    assert path in error["message"]
    assert box.referee().starts == []
