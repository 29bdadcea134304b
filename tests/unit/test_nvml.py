"""The NVML reader, through the real pynvml on the stand-in driver."""

import os
import pwd
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pynvml
import pytest

from launcher.errors import LaunchError
from launcher.host import Gpu, GpuProcess, Host, nvml
from launcher.host.nvml import Driver
from launcher.host.processes import container_of, trace
from tests.bench import A100, A6000, K80, RTX3090, T4, card

MEMORY_CALLS = ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2")


def usage(gpu):
    return {process.pid: process.used_mib for process in gpu.processes}


def pci_bus(folder, *devices):
    for number, (vendor, kind) in enumerate(devices):
        device = folder / f"0000:0{number}:00.0"
        device.mkdir()
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")
    return folder


def test_a_host_with_one_busy_card(machine):
    machine.describe(gpus=[A100])
    occupant = machine.occupy(0, 1000)
    gpu = Gpu(
        index=0,
        uuid=machine.uuids[0],
        name="NVIDIA A100-SXM4-40GB",
        capability=(8, 0),
        total_mib=40960,
        free_mib=40960 - 620 - 1004,
        used_mib=1004,
        processes=(trace(occupant.pid, 1000),),
        brand="nvidia",
        data_centre=True,
        speed=6912 * 1410,
        busy_percent=0,
        memory_bus_percent=0,
        device_nodes=("/dev/nvidia0",),
    )
    host = Driver().read()
    assert (host.driver, host.cuda, host.gpus) == ("535.129.03", (12, 2), (gpu,))
    assert (gpu.processes[0].program, gpu.processes[0].user) == ("sleep", pwd.getpwuid(os.getuid()).pw_name)


def test_a_reading_of_some_cards_has_the_others_as_they_were_last_read(machine):
    driver, only = Driver(), [machine.uuids[1]]
    assert len(driver.read(only).gpus) == 4
    for index in (0, 1):
        machine.occupy(index, 500)
    assert [gpu.used_mib for gpu in driver.read(only).gpus] == [4, 504, 4, 4]
    assert [gpu.used_mib for gpu in driver.read().gpus] == [504, 504, 4, 4]


def test_later_readings_follow_the_host(machine):
    driver = Driver()
    occupant = machine.occupy(1, 500)
    assert usage(driver.read().gpus[1]) == {occupant.pid: 500}
    occupant.release()
    machine.describe(gpus=[card(compute_mode=3), A100, card(lost=True), A100])
    gpus = driver.read().gpus
    assert gpus[0].one_process
    assert (gpus[1].processes, gpus[1].used_mib) == ((), 4)
    assert (gpus[2].uuid, gpus[2].fault) == (machine.uuids[2], "has fallen off the bus")
    machine.describe()
    assert not any(gpu.fault or gpu.one_process for gpu in driver.read().gpus)


def test_threads_share_a_driver(machine):
    machine.occupy(0, 500)
    driver, expected = Driver(), Driver().read()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: driver.read(), range(40))) == [expected] * 40


@pytest.mark.parametrize(
    ("code", "message", "hint"),
    [
        (9, "not loaded", "modprobe"),
        (18, "upgraded", "Reboot"),
        (4, "no permission", "/dev/nvidiactl"),
        (999, "Unknown Error", "nvidia-smi"),
        (12, "libnvidia-ml.so.1 is missing", "Install"),
    ],
)
@pytest.mark.parametrize("kind", ["0x030000", "0x030200"])
def test_a_broken_driver_is_an_error(machine, tmp_path, kind, code, message, hint):
    machine.describe(init_error=code)
    with pytest.raises(LaunchError, match=message) as caught:
        Driver(pci_bus(tmp_path, ("0x10de", kind)))
    assert (caught.value.exit_code, caught.value.kind) == (78, "driver")
    assert hint in caught.value.hint


def test_no_library_and_no_nvidia_card_is_a_host_without_gpus(machine, tmp_path):
    machine.no_driver()
    intel_graphics, nvidia_bridge = ("0x8086", "0x030000"), ("0x10de", "0x060400")
    for bus in (pci_bus(tmp_path, intel_graphics, nvidia_bridge), tmp_path / "no-sysfs"):
        host = Driver(bus).read()
        assert host == Host(machine=os.uname().machine, wsl=host.wsl)


@pytest.mark.parametrize(
    ("release", "wsl"), [("5.15.153.1-microsoft-standard-WSL2", True), ("6.8.0-1013-nvidia-64k", False)]
)
def test_the_kind_of_machine(machine, monkeypatch, release, wsl):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "box", release, "#1", "aarch64")))
    host = Driver().read()
    assert (host.machine, host.wsl) == ("aarch64", wsl)


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (card(lost=True), "has fallen off the bus"),
        (card(compute_mode=2), "is in the compute mode Prohibited"),
        (card(errors={"*": 4}), "is closed to you (no permission)"),
        (card(errors={"nvmlDeviceGetHandleByIndex_v2": 999}), "does not answer (Unknown Error)"),
        (card(errors=dict.fromkeys(MEMORY_CALLS, 16)), "needs a reset"),
        (card(mig=()), "has MIG on, but no instances"),
    ],
)
def test_a_faulty_card_leaves_the_others_alone(machine, broken, fault):
    machine.describe(gpus=[broken, A100, broken])
    gpus = Driver().read().gpus
    assert [(gpu.index, gpu.fault) for gpu in gpus] == [(0, fault), (1, None), (2, fault)]
    assert len({gpu.uuid for gpu in gpus}) == 3


@pytest.mark.parametrize(
    "function",
    [
        "nvmlSystemGetCudaDriverVersion",
        "nvmlDeviceGetName",
        "nvmlDeviceGetBrand",
        "nvmlDeviceGetComputeMode",
        "nvmlDeviceGetCudaComputeCapability",
        "nvmlDeviceGetNumGpuCores",
        "nvmlDeviceGetMaxClockInfo",
        "nvmlDeviceGetMigMode",
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlDeviceGetP2PStatus",
        "nvmlDeviceGetTopologyCommonAncestor",
    ],
)
def test_a_card_is_usable_without_the_answer_to(machine, function):
    machine.describe(errors={function: 3})
    assert [(gpu.fault, gpu.free_mib) for gpu in Driver().read().gpus] == [(None, 40336)] * 4


def test_mig_instances_replace_their_parent(machine):
    machine.describe(gpus=[card(mig=(4864, 19968)), T4])
    occupant = machine.occupy(machine.mig_uuids[0][1], 700)
    host = Driver().read()
    assert [(gpu.number, gpu.uuid, gpu.total_mib, gpu.capability, usage(gpu)) for gpu in host.gpus] == [
        ("0:0", machine.mig_uuids[0][0], 4864, (8, 0), {}),
        ("0:1", machine.mig_uuids[0][1], 19968, (8, 0), {occupant.pid: 700}),
        ("1", machine.uuids[1], 15360, (7, 5), {}),
    ]
    assert host.gpus[0].name.endswith("MIG 1g.5gb")
    assert not any(gpu.fault for gpu in host.gpus)


def test_unified_memory_has_processes_but_no_figures(machine):
    machine.describe(gpus=[card(unified_memory=True)])
    occupant = machine.occupy(0, 700)
    (gpu,) = Driver().read().gpus
    assert (gpu.total_mib, gpu.free_mib, gpu.used_mib, gpu.fault) == (None, None, None, None)
    assert usage(gpu) == {occupant.pid: 700}


@pytest.mark.parametrize("driver", ["450.51.06", "470.82.01", "535.54.03", "535.98", "580.82.07"])
def test_process_lists_of_every_driver_generation(machine, driver):
    machine.describe(driver)
    expected = {machine.occupy(0, mib).pid: mib for mib in (100, 5000, 300)}
    assert usage(Driver().read().gpus[0]) == expected


def test_a_long_process_list(machine):
    expected = {machine.occupy(0, mib).pid: mib for mib in range(40)}
    assert usage(Driver().read().gpus[0]) == expected


def test_hidden_processes_still_count_as_used_memory(machine):
    occupant = machine.occupy(0, 700)
    machine.describe(hidden_pids=True)
    gpu = Driver().read().gpus[0]
    assert (usage(gpu), gpu.used_mib) == ({}, 704)
    machine.describe(process_memory=False)
    assert usage(Driver().read().gpus[0]) == {occupant.pid: None}


def test_no_process_is_credited_with_more_than_the_memory_figures_saw(machine, monkeypatch):
    machine.describe(gpus=[A100])
    growing, shrinking, late = machine.occupy(0, 100), machine.occupy(0, 9000), []
    read_memory = pynvml.nvmlDeviceGetMemoryInfo

    def read_memory_amid_changes(*arguments):
        shrinking.resize(200)
        memory = read_memory(*arguments)
        growing.resize(9000)
        late.append(machine.occupy(0, 9000))
        return memory

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", read_memory_amid_changes)
    (gpu,) = Driver().read().gpus
    assert (usage(gpu), gpu.used_mib) == ({growing.pid: 100, shrinking.pid: 200, late[0].pid: 0}, 304)


@pytest.mark.parametrize(
    ("model", "brand", "data_centre"),
    [
        (A100, "nvidia", True),
        (T4, "nvidia", True),
        (K80, "tesla", True),
        (card(name="NVIDIA H100 80GB HBM3"), "nvidia", True),
        (card(name="NVIDIA L4"), "nvidia", True),
        (card(name="NVIDIA L40"), "nvidia", True),
        (card(name="GRID A100-20C", brand="nvidia_vcs"), "vcs", True),
        (card(errors={"nvmlDeviceGetBrand": 3}), None, True),
        (RTX3090, "geforce", False),
        (A6000, "nvidiartx", False),
        (card(A6000, brand="nvidia"), "nvidia", False),
        (card(name="NVIDIA T1000"), "nvidia", False),
        (card(name="Quadro RTX 8000", brand="quadro_rtx"), "quadrortx", False),
        (card(RTX3090, errors={"nvmlDeviceGetBrand": 3}), None, False),
    ],
)
def test_product_lines(machine, model, brand, data_centre):
    machine.describe(gpus=[model])
    (gpu,) = Driver().read().gpus
    assert (gpu.brand, gpu.data_centre) == (brand, data_centre)


def test_distances(machine):
    machine.describe(gpus=[A100] * 3 + [card(lost=True)], nvlink=[(0, 1)], pcie={(0, 1): 40, (0, 2): 50, (1, 2): 0})
    a, b, c, _ = machine.uuids
    assert Driver().read().distances == {frozenset((a, b)): 0, frozenset((a, c)): 50, frozenset((b, c)): 10}


ID = "0123456789abcdef" * 4


@pytest.mark.parametrize(
    ("cgroups", "container"),
    [
        (f"12:rdma:/\n11:memory:/docker/{ID}\n0::/\n", ID),
        (f"0::/system.slice/docker-{ID}.scope\n", ID),
        (f"0::/system.slice/docker-{ID}.scope/init.scope\n", ID),
        (f"0::/user.slice/user-1000.slice/user@1000.service/user.slice/docker-{ID}.scope\n", ID),
        (f"0::/../docker-{ID}.scope\n", ID),
        (f"3:cpu:/docker/{'f' * 64}/docker/{ID}\n", ID),
        ("0::/user.slice/user-1000.slice/session-3.scope\n", None),
        ("0::/system.slice/docker.service\n", None),
    ],
)
def test_container_ids_in_cgroups(cgroups, container):
    assert container_of(cgroups) == container


def test_a_pid_that_we_cannot_see_is_left_untraced():
    assert trace(2**22 + 1, 5) == GpuProcess(2**22 + 1, 5)


def test_a_program_is_named_without_its_arguments_or_control_characters(tmp_path):
    program = shutil.copy(shutil.which("sh"), tmp_path / "a\x1b[2Jb")
    command = [program, "-c", "echo; read line", "--token=secret"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert trace(process.pid, 5).program == "a?[2Jb"


def test_device_nodes_have_the_minor_number_and_not_the_index(machine):
    machine.describe(gpus=[card(minor=3), card(minor=0), card(errors={"nvmlDeviceGetMinorNumber": 3})])
    assert [gpu.device_nodes for gpu in Driver().read().gpus] == [("/dev/nvidia3",), ("/dev/nvidia0",), ()]


def test_a_mig_instance_has_two_more_nodes(machine, tmp_path, monkeypatch):
    """The table is that of nvidia-container-toolkit 1.20, internal/nvcaps. Here it lacks the second instance."""
    monkeypatch.setattr(nvml, "_MIG_MINORS", tmp_path / "mig-minors")
    (tmp_path / "mig-minors").write_text("config 1\ngpu0/gi1/access 12\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\n")
    machine.describe(gpus=[card(minor=1, mig=(4864, 4864))])
    nodes = ("/dev/nvidia1", "/dev/nvidia-caps/nvidia-cap147", "/dev/nvidia-caps/nvidia-cap148")
    assert [gpu.device_nodes for gpu in Driver().read().gpus] == [nodes, ()]


@pytest.mark.parametrize(
    ("gpu", "is_faulty"),
    [
        (card(ecc_errors={"volatile": 1, "aggregate": 1}), True),
        (card(ecc_errors={"volatile": 1}, mig=(4864,)), True),
        (card(ecc_errors={"aggregate": 3, "corrected": 900}), False),
        (RTX3090, False),
    ],
)
def test_only_uncorrected_ecc_errors_since_the_last_reset_are_a_fault(machine, gpu, is_faulty):
    machine.describe(gpus=[gpu])
    assert ("ECC" in (Driver().read().gpus[0].fault or "")) == is_faulty
