"""Failures of CUDA, of the driver and of the cards."""

from launcher.diagnosis import cuda_errors, hints
from launcher.diagnosis.oom import had_full_card, may_have_had_full_card
from launcher.diagnosis.signatures.signature import GITHUB, NCCL, PYG, TORCH, Signature

_NVML_GONE = "Failed to initialize NVML: Unknown Error|Can't initialize NVML"
_FORK = (
    "A forked process, most often a loader's worker, used CUDA after its parent had.\n"
    "Keep the loader's data on the CPU and move each batch in the training loop, or set num_workers=0. "
    'Start processes of your own with the "spawn" method.'
)

# After these, torch finds no GPU and most scripts go on without one. NGC's entrypoint prints the first two.
# Where it cannot parse the driver's version it complains with a blank for it, and CUDA works all the same.
NO_CUDA = (
    r"(?<!version  was detected and )compatibility mode is UNAVAILABLE"
    r"|Driver is present, but CUDA failed to initialize|unsatisfied condition: cuda ?>="
    r"|\(error 80[234]\)|(?:CUDA|cuda).{0,200}[Ee]rror 80[234]\b|NVIDIA driver on your system is too old"
    r"|(?i:forward compatibility was attempted on non supported HW|unsupported display driver / cuda driver)"
)

CUDA = (
    Signature(
        "device_assert",
        cuda_errors.ASSERTION,
        "A kernel's own check failed, most often on an index: edge_index beyond num_nodes, or a label beyond "
        "the number of classes.\n"
        "Call data.validate(), or set `env: {CUDA_LAUNCH_BLOCKING: 1}` for a traceback that shows the place.",
        f"CUDA runtime: cudaErrorAssert; {TORCH}/issues/24838",
    ),
    Signature(
        "cuda_oom",
        cuda_errors.OUT_OF_MEMORY,
        hints.cuda_oom,
        f"{TORCH}: the messages of its CUDA allocators; {GITHUB}/rapidsai/cugraph/issues/2769; {NCCL}/issues/1235",
    ),
    # cuBLAS says this whenever it cannot create its handle, as after a kernel has failed.
    Signature(
        "cuda_oom",
        r"CU(?:BLAS|SPARSE|DNN|SOLVER)_STATUS_ALLOC_FAILED|cublas runtime error : resource allocation failed"
        r"|std::bad_alloc: CUDA error",
        hints.cuda_oom,
        f"{GITHUB}/huggingface/transformers/issues/12935; {GITHUB}/QwenLM/Qwen3/issues/873",
        condition=may_have_had_full_card,
    ),
    Signature(
        "cuda_oom",
        r"CU(?:BLAS|SPARSE|DNN|SOLVER)_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR|INSUFFICIENT_RESOURCES)"
        r"|Unable to find a valid cuDNN algorithm",
        hints.cuda_oom,
        f"{GITHUB}/awslabs/sockeye/issues/897",
        condition=had_full_card,
    ),
    Signature(
        "illegal_memory_access",
        cuda_errors.ILLEGAL_ACCESS,
        "A kernel reached outside its memory. PyG's extensions do not check indices, so look at edge_index first, "
        "with data.validate(), and then for tensors on different cards.\n"
        "`env: {CUDA_LAUNCH_BLOCKING: 1}` gives a traceback that shows the place.",
        f"CUDA runtime: cudaErrorIllegalAddress; {PYG}/issues/9933",
    ),
    Signature(
        "cuda_fork", r"Cannot re-initialize CUDA in forked subprocess", _FORK, f"{TORCH}: torch/cuda/__init__.py"
    ),
    Signature(
        "cuda_fork",
        r"(?:CUDA error|cuda runtime error \(3\) ): initialization error",
        _FORK,
        f"{PYG}/issues/5340; {PYG}/issues/131",
        context=r"in DataLoader worker process|DataLoader worker \(pid|multiprocessing/process\.py",
    ),
    Signature(
        "gpu_access_lost",
        "NVML: Unknown Error|No CUDA GPUs are available|no CUDA-capable device is detected|torch finds no CUDA device",
        "The running container lost its GPUs, as happens when systemd reloads (`systemctl daemon-reload`).\n"
        "A new attempt gets them back. To prevent it, run "
        "`sudo nvidia-ctk system create-dev-char-symlinks --create-all` at each boot.",
        "https://github.com/NVIDIA/nvidia-container-toolkit/issues/48",
        context=_NVML_GONE,
        condition=lambda evidence: bool(evidence.gpus),
    ),
    Signature(
        "device_ordinal",
        r"invalid device ordinal|Invalid device id|No CUDA GPUs are available"
        r"|Attempting to deserialize object on (?:a )?CUDA device|You requested (?i:gpus?): \[",
        hints.device_ordinal,
        f"{TORCH}: torch/serialization.py, torch/cuda/__init__.py; Lightning: utilities/device_parser.py",
    ),
    Signature(
        "device_ordinal",
        r"Found no NVIDIA driver on your system",
        hints.device_ordinal,
        f"{TORCH}: c10/cuda/CUDAFunctions.cpp",
        condition=lambda evidence: not evidence.gpus,
    ),
    Signature(
        "gpu_architecture",
        cuda_errors.NO_KERNEL,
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
        "gpu_fault",
        cuda_errors.HARDWARE_FAULT,
        hints.gpu_fault,
        "CUDA runtime: cudaErrorECCUncorrectable, cudaErrorNvlinkUncorrectable",
    ),
    Signature(
        "gpu_busy",
        r"CUDA-capable device(?:s are|\(s\) is/are) busy or unavailable",
        "The GPU admits one process at a time and another had it. `launch status` shows who.",
        "CUDA runtime: cudaErrorDevicesUnavailable",
    ),
)
