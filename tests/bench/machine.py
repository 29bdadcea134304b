"""A stand-in host as NVML shows it. c/host.h describes the folder that this writes."""

import ctypes
import json
import shutil
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pynvml

from tests.bench import programs
from tests.bench.cards import A100

# The CUDA that each driver branch came with.
CUDA = {410: 10000, 418: 10010, 440: 10020, 450: 11000, 460: 11020, 470: 11040, 510: 11060, 515: 11070}
CUDA |= {520: 11080, 525: 12000, 530: 12010, 535: 12020, 545: 12030, 550: 12040, 555: 12050, 560: 12060}
CUDA |= {570: 12080, 575: 12090, 580: 13000, 590: 13010}
FIRST_DRIVER = {
    "nvmlDeviceGetComputeRunningProcesses_v2": (450, 66),
    "nvmlDeviceGetComputeRunningProcesses_v3": (510,),
    "nvmlDeviceGetMemoryInfo_v2": (510,),
    "nvmlDeviceGetNumGpuCores": (510,),
}


@dataclass(frozen=True)
class Event:
    container: str
    uuids: list[str]
    mib: int
    time: float


@dataclass(frozen=True)
class Referee:
    starts: list[Event]
    """What the hook saw. That includes a start that the engine then fails, say over a ulimit."""
    granted: list[Event]
    refused: list[Event]
    """Allocations and restores that lacked room."""
    restored: list[Event]


class Occupant:
    """A process outside any container that holds GPU memory."""

    def __init__(self, folder, mib):
        self._process = subprocess.Popen(["sleep", "86400"])
        self.pid = self._process.pid
        started = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[19]
        self._file = folder / f"{self.pid}-{started}"
        self.resize(mib)

    def resize(self, mib):
        _publish(self._file, str(mib))

    def work(self, kind):
        """Starts `light` or `heavy` work, or with None stops it."""
        use = self._file.parent
        _publish(use.parent.with_name("work") / use.name / self._file.name, str([None, "light", "heavy"].index(kind)))

    def release(self):
        self._process.kill()
        self._process.wait()


class Machine:
    def __init__(self, folder):
        self._folder = folder
        self._occupants = []
        self._uuids = defaultdict(uuid4)
        self.env = {"STAND_IN_HOST": str(folder), "LD_LIBRARY_PATH": f"{programs.driver().parent}:{folder}"}
        (folder / "use").mkdir(parents=True)
        (folder / "cuda").mkdir()
        (folder / "cuda").chmod(0o777)
        (folder / "referee").touch()
        (folder / "referee").chmod(0o666)
        self.describe()

    def describe(
        self,
        driver="535.129.03",
        gpus=(A100,) * 4,
        *,
        nvlink=(),
        pcie=None,
        errors=None,
        init_error=0,
        hidden_pids=False,
        process_memory=True,
    ):
        """Replaces the host. The card at an index keeps its UUID and its processes.

        `nvlink` lists pairs of indices, and `pcie` gives pairs a level other than 30. `errors` are as a
        card's, for all cards and for libcuda. Without `process_memory`, NVML lists processes but not what they use.
        """
        version = tuple(map(int, driver.split(".")))
        host = {name: 13 for name, first in FIRST_DRIVER.items() if version < first}
        if version >= (570,) and not (self._folder / "libcuda.so.1").exists():
            shutil.copy(programs.libcuda(), self._folder)
            (self._folder / "libcuda.so.1").chmod(0o755)
        # The quirks of R535 are from https://github.com/XuehaiPan/nvitop/pull/89.
        if version == (535, 98):
            host["nvmlDeviceGetComputeRunningProcesses_v3"] = 13
        host |= {
            "driver": driver,
            "cuda": max((cuda for branch, cuda in CUDA.items() if branch <= version[0]), default=9000),
            "count": len(gpus),
            "nvmlInitWithFlags": init_error,
            "hidden_pids": int(hidden_pids),
            "process_memory": int(process_memory),
            "process_v3_size": 32 if (535,) <= version < (535, 98) else 24,
            **(errors or {}),
        }
        self.uuids = [f"GPU-{self._uuids[index]}" for index in range(len(gpus))]
        self.mig_uuids = [
            [f"MIG-{self._uuids[index, slot]}" for slot in range(len(gpu.mig or ()))] for index, gpu in enumerate(gpus)
        ]
        self.minors = [index if gpu.minor is None else gpu.minor for index, gpu in enumerate(gpus)]
        levels = {frozenset(pair): level for pair, level in (pcie or {}).items()}
        scopes = {"host": host}
        for index, gpu in enumerate(gpus):
            scopes |= self._card(index, gpu)
            for other in range(len(gpus)):
                pair = frozenset((index, other))
                scopes[self.uuids[index]] |= {
                    f"pcie.{other}": levels.get(pair, 30),
                    f"nvlink.{other}": 0 if pair in map(frozenset, nvlink) else 5,
                }
        lines = (f"\n{scope} {key} {value}" for scope, facts in scopes.items() for key, value in facts.items())
        _publish(self._folder / "description", "".join(lines) + "\n")

    def _card(self, index, gpu):
        handle = (index + 1) << 8
        ecc = {} if gpu.brand == "geforce" else {"volatile": 0, **gpu.ecc_errors}
        facts = {
            "handle": handle,
            "name": gpu.name,
            "total": gpu.total_mib,
            "reserved": gpu.reserved_mib,
            "idle": gpu.idle_mib,
            "major": gpu.capability[0],
            "minor": gpu.capability[1],
            "brand": getattr(pynvml, f"NVML_BRAND_{gpu.brand.upper()}"),
            "cores": gpu.cores,
            "clock": gpu.clock_mhz,
            "node": self.minors[index],
            **{f"ecc_{kind}": count for kind, count in ecc.items()},
            "compute_mode": gpu.compute_mode,
            "unified": int(gpu.unified_memory),
            "*": pynvml.NVML_ERROR_GPU_IS_LOST if gpu.lost else 0,
            **({} if gpu.mig is None else {"mig": 1}),
            **gpu.errors,
        }
        scopes = {str(index): {"uuid": self.uuids[index]}, self.uuids[index]: facts}
        scopes[f"/dev/nvidia{self.minors[index]}"] = {"uuid": self.uuids[index]}
        for slot, (uuid, mib) in enumerate(zip(self.mig_uuids[index], gpu.mig or (), strict=True)):
            name = f"{gpu.name} MIG {max(1, 8 * mib // gpu.total_mib)}g.{round(mib / 1024)}gb"
            scopes[f"{index}:{slot}"] = {"uuid": uuid}
            scopes[uuid] = {"handle": handle + slot + 1, "name": name, "total": mib, "idle": gpu.idle_mib}
        for uuid in (self.uuids[index], *self.mig_uuids[index]):
            self._install(uuid)
        return scopes

    def _install(self, uuid):
        for table in ("use", "work", "saved"):
            (self._folder / table / uuid).mkdir(parents=True, exist_ok=True)
            (self._folder / table / uuid).chmod(0o777)

    def cdi_specification(self, hook, naming=("index", "uuid")):
        """As `nvidia-ctk cdi generate` writes it, for the cards as they are now. Before 1.15 it named them by index.

        See nvidia-container-toolkit 1.20: cmd/nvidia-ctk/cdi/generate/generate_test.go, pkg/nvcdi/namer.go.
        `hook` takes the place of its mounts and hooks, and learns the host from a variable.
        """

        def edits(uuids, minors):
            nodes = [{"path": f"/dev/nvidia{n}", "type": "c", "major": 195, "minor": n} for n in minors]
            env = [f"STAND_IN_CDI_{uuid.replace('-', '_')}={uuid}" for uuid in uuids]
            return {"env": env, "deviceNodes": [node | {"hostPath": "/dev/null"} for node in nodes]}

        devices = []
        for index, (uuid, minor) in enumerate(zip(self.uuids, self.minors, strict=True)):
            instances = {f"{index}:{slot}": each for slot, each in enumerate(self.mig_uuids[index])}
            for number, each in (instances or {str(index): uuid}).items():
                names = ({"index": number, "uuid": each}[kind] for kind in naming)
                devices += [{"name": name, "containerEdits": edits([each], [minor])} for name in names]
        if "index" in naming:
            devices.append({"name": "all", "containerEdits": edits(self.uuids, self.minors)})
        return {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": devices,
            "containerEdits": {"hooks": [{"hookName": "prestart", **hook}]},
        }

    def no_driver(self):
        self.describe(gpus=[], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    @contextmanager
    def hung_driver(self):
        """Every call to NVML blocks."""
        (self._folder / "hung").touch()
        try:
            yield
        finally:
            (self._folder / "hung").unlink()

    def occupy(self, index, mib):
        """`index` may also be a UUID, as for a MIG instance."""
        uuid = self.uuids[index] if isinstance(index, int) else index
        self._occupants.append(Occupant(self._folder / "use" / uuid, mib))
        return self._occupants[-1]

    def referee(self):
        events = defaultdict(list)
        for line in map(json.loads, (self._folder / "referee").read_text().splitlines()):
            event = Event(line["container"], line["uuids"].split(","), line["mib"], line["time"])
            events[line["event"]].append(event)
        return Referee(events["start"], events["granted"], events["refused"], events["restored"])

    def enter(self, monkeypatch):
        """Puts the test's own process on this host. pynvml then finds the loaded library by its soname."""
        ctypes.CDLL(str(programs.driver()))
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def close(self):
        for occupant in self._occupants:
            occupant.release()


def _publish(path, text):
    draft = path.with_name(f"draft-{path.name}")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)
