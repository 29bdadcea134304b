"""How each kind of engine is asked for GPUs, and by which names."""

import json
import sys

import pytest

from launcher.errors import LaunchError, TransientError
from launcher.host import Gpu
from launcher.runtime import cdi
from launcher.runtime.docker import gpu_methods
from launcher.runtime.docker.endpoint import Endpoint
from launcher.runtime.docker.info import engine_info
from launcher.runtime.errors import engine_error
from launcher.runtime.gpu_access import GpuAccess, GpuMethod

HOOK, CDI, RUNTIME = GpuMethod
CARD = Gpu(3, "GPU-a", "A100", device_nodes=("/dev/nvidia1",))
OTHER = Gpu(4, "GPU-b", "A100", device_nodes=("/dev/nvidia0",))
DOCKER = {"ServerVersion": "28.5.2", "DockerRootDir": "/var/lib/docker", "NCPU": 4, "MemTotal": 2**30}
NVIDIA = {"Runtimes": {"runc": {}, "nvidia": {}}}
OLD, CURRENT = {"ServerVersion": "20.10.24", "CDISpecDirs": None}, {"ServerVersion": "29.2.0"}
PODMAN = {"ServerVersion": "5.8.0", "BuildahVersion": "1.43.0"}
SNAP = {"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}
RIGHT, SWAPPED, MOVED = {"3": 1, "GPU-a": 1}, {"3": 0, "GPU-a": 0, "4": 1, "GPU-b": 1}, {"GPU-a": 0}
NO_HOOK = 'could not select device driver "" with capabilities: [[gpu]]'
WRONG_MODE = "invoking the NVIDIA Container Runtime Hook directly"
UNRESOLVABLE = "unresolvable CDI devices"


def write_spec(file, minors):
    edits = {name: {"deviceNodes": [{"path": f"/dev/nvidia{minor}"}]} for name, minor in minors.items()}
    devices = [{"name": name, "containerEdits": each} for name, each in edits.items()]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"kind": "nvidia.com/gpu", "devices": devices}))


@pytest.fixture
def methods(tmp_path, monkeypatch):
    """Makes the `GpuMethods` of a host with these facts, specification and mode, with or without the hook."""
    monkeypatch.setattr(cdi, "FOLDERS", (str(tmp_path),))
    monkeypatch.setattr(gpu_methods, "_SNAP_SPEC_FOLDER", tmp_path)
    monkeypatch.setattr(gpu_methods, "_TOOLKIT_CONFIG", tmp_path / "config.toml")
    monkeypatch.setattr(gpu_methods, "_TEGRA_RELEASE", tmp_path / "nv_tegra_release")
    monkeypatch.setenv("PATH", str(tmp_path))

    def make(facts, spec=None, mode="auto", hook=True):
        if spec:
            write_spec(tmp_path / "nvidia.json", spec)
        if mode:
            (tmp_path / "config.toml").write_text(f'#mode = "csv"\ncuda-compat-mode = "ldconfig"\nmode = "{mode}"\n')
        if hook:
            (tmp_path / "nvidia-container-runtime-hook").touch(0o755)
        facts = DOCKER | {"CDISpecDirs": [str(tmp_path), "/no/such"]} | facts
        return gpu_methods.GpuMethods(gpu_methods.possible_accesses(engine_info(facts, Endpoint("tcp://x:1")), facts))

    return make


def listing(*names):
    return {"DiscoveredDevices": [{"Source": "cdi", "ID": name} for name in names]}


@pytest.mark.parametrize(
    ("facts", "host", "method", "name"),
    [
        (OLD, {}, HOOK, "GPU-a"),
        (OLD, {"hook": False}, HOOK, "GPU-a"),
        (OLD | NVIDIA, {"hook": False}, RUNTIME, "GPU-a"),
        (OLD | NVIDIA, {"spec": MOVED}, HOOK, "GPU-a"),
        (OLD | NVIDIA, {"mode": "csv"}, RUNTIME, "3"),
        (OLD | NVIDIA, {"mode": "cdi", "spec": RIGHT}, RUNTIME, "GPU-a"),
        (OLD | NVIDIA, {"mode": "cdi", "spec": SWAPPED}, RUNTIME, "4"),
        (NVIDIA, {"spec": SWAPPED}, HOOK, "GPU-a"),
        (NVIDIA, {"spec": RIGHT, "mode": "cdi"}, CDI, "GPU-a"),
        ({}, {"spec": RIGHT, "hook": False}, CDI, "GPU-a"),
        (listing("nvidia.com/gpu=GPU-a", "nvidia.com/gpu=3"), {"hook": False}, CDI, "GPU-a"),
        (listing("nvidia.com/gpu=3"), {"hook": False}, CDI, "3"),
        (listing("amd.com/gpu=3"), {"hook": False}, HOOK, "GPU-a"),
        (CURRENT, {"spec": RIGHT}, HOOK, "GPU-a"),
        (CURRENT, {"spec": SWAPPED}, CDI, "4"),
        (CURRENT | NVIDIA, {"spec": MOVED}, RUNTIME, "GPU-a"),
        (PODMAN, {}, CDI, "GPU-a"),
        (PODMAN, {"spec": {"3": 1, "all": 1}}, CDI, "3"),
        (PODMAN, {"spec": {"gpu0": 0, "gpu1": 1}}, CDI, "gpu1"),
        (PODMAN, {"spec": {"GPU-b": 0}}, CDI, "GPU-a"),
        (SNAP | NVIDIA, {"spec": {"3": 1}}, RUNTIME, "3"),
        (SNAP | NVIDIA, {"spec": RIGHT}, RUNTIME, "GPU-a"),
        (SNAP, {}, HOOK, "GPU-a"),
    ],
)
def test_the_first_request(methods, facts, host, method, name):
    request = methods(facts, **host).request([CARD])
    assert (request.method, request.names) == (method, (name,))


def test_tegra_is_in_the_csv_mode_by_itself(methods, tmp_path):
    (tmp_path / "nv_tegra_release").touch()
    assert methods(NVIDIA).request([CARD]).method is RUNTIME


@pytest.mark.parametrize(
    ("facts", "host"),
    [
        (CURRENT, {"spec": MOVED}),
        (PODMAN, {"spec": MOVED}),
        (PODMAN, {"spec": {"3": 0}}),
        (OLD | NVIDIA | {"DefaultRuntime": "nvidia"}, {"spec": MOVED, "mode": "cdi"}),
        (OLD | NVIDIA | {"DefaultRuntime": "nvidia"}, {"spec": MOVED, "mode": None}),
    ],
)
def test_no_request_is_made_that_gives_another_card(methods, facts, host):
    with pytest.raises(LaunchError, match="gives /dev/nvidia0, and that card is now /dev/nvidia1"):
        methods(facts, **host).request([CARD])


def test_a_podman_that_ignores_cdi_requests_is_refused(methods):
    with pytest.raises(LaunchError, match=r"Podman 4\.9\.3 gives a container no GPU"):
        methods(PODMAN | {"ServerVersion": "4.9.3"})


def test_the_usual_launch_parses_no_specification(methods, monkeypatch):
    monkeypatch.setattr(cdi, "_parse", None)
    assert methods(NVIDIA, RIGHT).request([CARD]).method is HOOK


def test_a_later_folder_wins_and_is_read_again_for_each_request(tmp_path):
    specs = cdi.Specs((f"{tmp_path}/etc", f"{tmp_path}/run"))
    write_spec(tmp_path / "etc/nvidia.yaml", RIGHT)
    assert specs.names([CARD]) == ("GPU-a",)
    write_spec(tmp_path / "run/nvidia.yaml", SWAPPED)
    assert specs.names([CARD, OTHER]) == ("4", "3")


# Up to 1.17 nvidia-ctk sorts the keys. See its cmd/nvidia-ctk/cdi/generate/generate_test.go for the later form.
SORTED = """---
cdiVersion: 0.5.0
containerEdits:
  deviceNodes:
  - path: /dev/nvidiactl
devices:
- containerEdits:
    deviceNodes:
    - path: /dev/nvidia0
  name: GPU-a
- containerEdits:
    deviceNodes:
    - path: /dev/nvidia1
    - path: /dev/dri/card1
    hooks:
    - hookName: createContainer
      path: /usr/bin/nvidia-ctk
  name: "4"
kind: nvidia.com/gpu
"""
LATER = """---
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
    - name: GPU-a
      containerEdits:
        deviceNodes:
            - path: /dev/nvidia0
              hostPath: /run/nvidia/driver/dev/nvidia0
    - name: "4"
      containerEdits:
        deviceNodes:
            - path: /dev/nvidia1
              major: 195
containerEdits:
    deviceNodes:
        - path: /dev/nvidiactl
"""


@pytest.mark.parametrize("text", [SORTED, LATER], ids=["sorted", "later"])
def test_what_nvidia_ctk_writes_is_read_without_pyyaml(tmp_path, monkeypatch, text):
    monkeypatch.setitem(sys.modules, "yaml", None)
    (tmp_path / "nvidia.yaml").write_text(text)
    assert cdi.Specs((str(tmp_path),)).names([CARD, OTHER]) == ("4", "GPU-a")


@pytest.mark.parametrize(
    "edited",
    [
        '\n    - name: "4"',
        '# Mine.\n    - name: "4"',
        '    -\n      name: "4"',
        '    - name:   "4"',
        "    - name: 4 # x",
    ],
)
def test_a_specification_that_was_edited_by_hand(tmp_path, edited):
    (tmp_path / "nvidia.yaml").write_text(LATER.replace('    - name: "4"', edited))
    assert cdi.Specs((str(tmp_path),)).names([CARD, OTHER]) == ("4", "GPU-a")


@pytest.mark.parametrize("rest", ["devices: [", "devices: 3", "devices: [{name: a, containerEdits: b}]", "", "\0"])
def test_a_malformed_specification_is_left_out(tmp_path, rest):
    (tmp_path / "nvidia.yaml").write_text(f"kind: nvidia.com/gpu\n{rest}")
    assert cdi.Specs((str(tmp_path),)).names([CARD]) == ("GPU-a",)


def refuse(methods, said, card=CARD):
    return methods.note_failed_start(methods.request([card]), engine_error("start", said))


def test_each_way_is_tried_once_and_the_last_error_is_the_one_to_act_on(methods):
    host = methods(NVIDIA, RIGHT)
    errors = [refuse(host, said) for said in (WRONG_MODE, UNRESOLVABLE, NO_HOOK)]
    assert [isinstance(error, TransientError) for error in errors] == [True, True, False]
    assert errors[-1].kind == "cdi_outdated"


def test_a_card_that_the_specification_lacks_does_not_spoil_the_way_for_others(methods):
    host = methods({}, RIGHT, hook=False)
    refuse(host, UNRESOLVABLE, OTHER)
    assert host.request([CARD]).method is CDI


def test_another_error_changes_nothing(methods):
    host = methods(NVIDIA)
    assert (refuse(host, "no space left on device").kind, host.request([CARD]).method) == ("disk_full", HOOK)


@pytest.mark.parametrize(
    ("method", "options", "visible"),
    [
        (HOOK, [("gpus", '"device=GPU-a,GPU-b"')], "GPU-a,GPU-b"),
        (CDI, [("device", "nvidia.com/gpu=GPU-a"), ("device", "nvidia.com/gpu=GPU-b")], "void"),
        (RUNTIME, [("runtime", "nvidia")], "GPU-a,GPU-b"),
    ],
)
def test_the_options_of_docker_run(method, options, visible):
    request, empty = GpuAccess(method).request([CARD, OTHER]), GpuAccess(method).request([])
    assert (request.options(), request.visible_devices) == (options, visible)
    assert (empty.options(), empty.visible_devices) == ([], "void")
