"""The failures that we recognise in a job's output. Data only; the first row that matches wins.

Every repeat in a pattern is bounded, so that matching takes linear time on any text.
"""

from collections.abc import Callable

from msgspec import Struct

from launcher.diagnosis import hints
from launcher.diagnosis.evidence import Evidence


class Signature(Struct, frozen=True):
    """A known failure: the pattern that shows it, the hint for it, and where it was reported."""

    cause: str
    pattern: str
    hint: str | Callable[[Evidence, str], str]
    source: str
    context: str = ""
    """A pattern that must also occur, anywhere in the output."""


_TORCH = "https://github.com/pytorch/pytorch"
_PYG = "https://github.com/pyg-team/pytorch_geometric"
_OGB = "https://github.com/snap-stanford/ogb"
_EXTENSION = "(?:torch[_-](?:scatter|sparse|cluster|spline[_-]conv)|pyg[_-]lib|libpyg)"
_NCCL = "https://github.com/NVIDIA/nccl"
_NVML_GONE = "Failed to initialize NVML: Unknown Error"
_NCCL_SHM = "Error while (?:creating|attaching to) shared memory segment|failed to extend /dev/shm/nccl"

# After these, torch finds no GPU and most scripts go on without one. NGC's entrypoint prints the first two.
# Where it cannot parse the driver's version it complains with a blank for it, and CUDA works all the same.
NO_CUDA = (
    r"(?<!version  was detected and )compatibility mode is UNAVAILABLE"
    r"|Driver is present, but CUDA failed to initialize|unsatisfied condition: cuda ?>="
    r"|\(error 80[234]\)|(?:CUDA|cuda).{0,200}[Ee]rror 80[234]\b|NVIDIA driver on your system is too old"
    r"|(?i:forward compatibility was attempted on non supported HW|unsupported display driver / cuda driver)"
)

SIGNATURES = (
    Signature(
        "cuda_oom",
        r"CUDA out of memory|CUDA error: out of memory|would exceed allowed memory"
        r"|CU(?:BLAS|SPARSE|DNN)_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
        r"|Cuda failure .{0,4}out of memory",
        hints.cuda_oom,
        f"{_TORCH}: the messages of its CUDA allocators",
    ),
    Signature(
        "gpu_access_lost",
        f"{_NVML_GONE}|No CUDA GPUs are available|no CUDA-capable device is detected",
        "The running container lost its GPUs, as happens when systemd reloads (`systemctl daemon-reload`).\n"
        "A new attempt gets them back. To prevent it, run "
        "`sudo nvidia-ctk system create-dev-char-symlinks --create-all` at each boot.",
        "https://github.com/NVIDIA/nvidia-container-toolkit/issues/48",
        context=_NVML_GONE,
    ),
    Signature(
        "device_ordinal",
        r"invalid device ordinal|Invalid device id|No CUDA GPUs are available"
        r"|Attempting to deserialize object on (?:a )?CUDA device",
        hints.device_ordinal,
        f"{_TORCH}: torch/serialization.py, torch/cuda/__init__.py",
    ),
    Signature(
        "device_mismatch",
        r"Expected all tensors to be on the same device|must have its parameters and buffers on device",
        "Tensors on different devices met in one operation. Move the model and each batch with .to(device).\n"
        "Under DataParallel the model must be on the first of its `device_ids`, normally cuda:0.",
        f"{_TORCH}: torch/nn/parallel/data_parallel.py",
    ),
    Signature(
        "data_list_loader",
        r"'tuple' object has no attribute 'num_nodes'",
        "PyG's DataParallel takes a list of graphs, not a batch: "
        "use `torch_geometric.loader.DataListLoader` in place of DataLoader.",
        f"{_PYG}: torch_geometric/nn/data_parallel.py",
    ),
    Signature(
        "gpu_architecture",
        r"no kernel image is available",
        hints.gpu_architecture,
        "CUDA runtime: cudaErrorNoKernelImageForDevice",
    ),
    Signature(
        "driver",
        r"CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain",
        "The image's CUDA is too new for this host's driver.\n"
        "Install a newer driver or use an older image; `launch check IMAGE` says which.",
        "CUDA runtime: cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion",
    ),
    Signature(
        "shared_memory",
        r"killed by signal: Bus error|Unexpected bus error|unable to write to file </torch_"
        r"|unable to (?:open shared memory object|allocate shared memory)(?!.{0,200}Too many open files)",
        hints.shared_memory,
        f"{_TORCH}: the messages of DataLoader's workers and of its shared-memory allocator",
    ),
    Signature(
        "shared_memory",
        f"{_NCCL_SHM}|NCCL error|ncclSystemError",
        hints.shared_memory,
        f"{_NCCL}/issues/342",
        context=_NCCL_SHM,
    ),
    Signature(
        "host_oom",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        hints.host_oom,
        f"{_TORCH}: the message of its CPU allocator",
    ),
    Signature(
        "pyg_extension",
        rf"{_EXTENSION}.{{0,200}}(?:undefined symbol|cannot open shared object file)"
        rf"|undefined symbol.{{0,300}}{_EXTENSION}|Could not load this library: .{{0,200}}{_EXTENSION}"
        rf"|requires (?:either )?(?:the )?'{_EXTENSION}|No module named '{_EXTENSION}'"
        rf"|and {_EXTENSION} were compiled with different CUDA",
        "One of PyG's compiled extensions (pyg-lib, torch-scatter, torch-sparse) is missing, or its wheel "
        "was built for another torch.\n"
        "Keep the image's own torch and extensions; build a missing one against that torch, "
        "with `pip install --no-build-isolation`.",
        f"{_PYG}: docs/source/install/installation.rst, torch_geometric/sampler/neighbor_sampler.py",
    ),
    Signature(
        "dataset_download",
        r"URLError|ContentTooShortError|Stopped downloading due to interruption",
        hints.dataset_download,
        f"{_PYG}: torch_geometric/data/download.py; {_OGB}: ogb/utils/url.py",
    ),
    Signature(
        "dataset_download",
        r"ClientConnector\w{0,20}Error|FSTimeoutError|HTTPError|IncompleteRead|Connection(?:Reset)?Error"
        r"|FileNotFoundError: https?://",
        hints.dataset_download,
        f"{_PYG}: torch_geometric/io/fs.py",
        context=r", in (?:download_url|_?download)\b",
    ),
    Signature(
        "dataset_download",
        r"EOFError: EOF when reading a line",
        hints.dataset_download,
        f"{_OGB}: ogb/utils/url.py",
        context=r"/ogb/|decide_download|Will you (?:proceed|update the dataset)",
    ),
    Signature(
        "dataset_corrupt",
        r"BadZipFile|Compressed file ended before|pickle data was truncated|EOFError: Ran out of input",
        hints.dataset_corrupt,
        f"{_OGB}: ogb/utils/url.py; {_PYG}: torch_geometric/data/download.py",
        context=r"/ogb/|/torch_geometric/(?:datasets|io)/",
    ),
    Signature(
        "port_in_use",
        r"(?i:address already in use)|EADDRINUSE",
        "A port that the job listens on is taken. On `network: host` two jobs cannot share a MASTER_PORT.\n"
        "Use `torchrun: true`, which finds a free one, or give each job its own port or network.",
        f"{_TORCH}: the message of TCPStore",
    ),
    Signature(
        "weights_only",
        r"Weights only load failed",
        "From torch 2.6 on, torch.load refuses files with objects in them, such as OGB's processed graphs.\n"
        "If you trust the file, set `env: {TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1}`.",
        f"{_TORCH}: torch/serialization.py",
    ),
    Signature(
        "device_assert",
        r"device-side assert triggered",
        "A kernel's own check failed, most often on an index: edge_index beyond num_nodes, or a label beyond "
        "the number of classes.\n"
        "Call data.validate(), or set `env: {CUDA_LAUNCH_BLOCKING: 1}` for a traceback that shows the place.",
        "CUDA runtime: cudaErrorAssert",
    ),
    Signature(
        "open_files",
        r"received 0 items of ancdata|Too many open files",
        "The job ran out of file descriptors; each tensor from a loader's worker holds one.\n"
        'Use fewer workers, or call torch.multiprocessing.set_sharing_strategy("file_system").',
        f"{_TORCH}: torch/utils/data/dataloader.py",
    ),
    Signature(
        "disk_full",
        r"No space left on device|Disk quota exceeded",
        "A disk that the job writes to is full. See `df -h`; `launch clean` removes old runs.",
        "errno: ENOSPC, EDQUOT",
    ),
    Signature(
        "gpu_fault",
        r"uncorrectable (?:ECC|NVLink) error|GPU is lost|fallen off the bus",
        hints.gpu_fault,
        "CUDA runtime: cudaErrorECCUncorrectable, cudaErrorNvlinkUncorrectable",
    ),
    Signature(
        "gpu_busy",
        r"CUDA-capable device(?:s are|\(s\) is/are) busy or unavailable",
        "The GPU admits one process at a time and another had it. `launch status` shows who.",
        "CUDA runtime: cudaErrorDevicesUnavailable",
    ),
    Signature(
        "nccl_timeout",
        r"Watchdog caught collective operation timeout",
        "One rank did not join a collective operation in time. Every rank must run the same number of "
        "batches, and none may evaluate or download alone for long.\n"
        "`env: {NCCL_DEBUG: INFO}` shows more.",
        f"{_TORCH}: the message of its NCCL watchdog",
    ),
)
