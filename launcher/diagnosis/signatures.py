"""The failures that we recognise in a job's output, as tables.

Every repeat in a pattern is bounded, so that matching takes linear time on any text.
"""

from collections.abc import Callable

from msgspec import Struct

from launcher.diagnosis import hints
from launcher.diagnosis.cuda_errors import (
    ASSERTION,
    HARDWARE_FAULT,
    ILLEGAL_ACCESS,
    NO_KERNEL,
    OUT_OF_MEMORY,
    had_full_card,
    may_have_had_full_card,
)
from launcher.diagnosis.evidence import Diagnosis, Evidence
from launcher.diagnosis.modules import EXTENSION, MISSING, extension_hint, missing_module_hint

_GITHUB = "https://github.com"
_TORCH = f"{_GITHUB}/pytorch/pytorch"
_PYG = f"{_GITHUB}/pyg-team/pytorch_geometric"
_OGB = f"{_GITHUB}/snap-stanford/ogb"
_NCCL = f"{_GITHUB}/NVIDIA/nccl"


class Signature(Struct, frozen=True):
    """A known failure: the pattern that shows it, the hint for it, and where it was reported."""

    cause: str
    pattern: str
    hint: str | Callable[[Evidence, str], str]
    """A text may have the `$names` of `hints.filled`."""
    source: str
    context: str = ""
    """A pattern that must also occur, anywhere in the output."""
    within: str = ""
    """A pattern that must also occur in the error itself or in its frames."""
    condition: Callable[[Evidence], bool] | None = None
    """What the launcher must have seen of the job, where the text alone has several causes."""

    def diagnosis(self, evidence: Evidence, text: str) -> Diagnosis:
        """Return the cause and its hint, for the text that has matched."""
        hint = hints.filled(self.hint, evidence) if isinstance(self.hint, str) else self.hint(evidence, text)
        return Diagnosis(self.cause, hint)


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

# Failures of CUDA, of the driver and of the cards.
_CUDA = (
    Signature(
        "device_assert",
        ASSERTION,
        "A kernel's own check failed, most often on an index: edge_index beyond num_nodes, or a label beyond "
        "the number of classes.\n"
        "Call data.validate(), or set `env: {CUDA_LAUNCH_BLOCKING: 1}` for a traceback that shows the place.",
        f"CUDA runtime: cudaErrorAssert; {_TORCH}/issues/24838",
    ),
    Signature(
        "cuda_oom",
        OUT_OF_MEMORY,
        hints.cuda_oom,
        f"{_TORCH}: the messages of its CUDA allocators; {_GITHUB}/rapidsai/cugraph/issues/2769; {_NCCL}/issues/1235",
    ),
    # cuBLAS says this whenever it cannot create its handle, as after a kernel has failed.
    Signature(
        "cuda_oom",
        r"CU(?:BLAS|SPARSE|DNN|SOLVER)_STATUS_ALLOC_FAILED|cublas runtime error : resource allocation failed"
        r"|std::bad_alloc: CUDA error",
        hints.cuda_oom,
        f"{_GITHUB}/huggingface/transformers/issues/12935; {_GITHUB}/QwenLM/Qwen3/issues/873",
        condition=may_have_had_full_card,
    ),
    Signature(
        "cuda_oom",
        r"CU(?:BLAS|SPARSE|DNN|SOLVER)_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR|INSUFFICIENT_RESOURCES)"
        r"|Unable to find a valid cuDNN algorithm",
        hints.cuda_oom,
        f"{_GITHUB}/awslabs/sockeye/issues/897",
        condition=had_full_card,
    ),
    Signature(
        "illegal_memory_access",
        ILLEGAL_ACCESS,
        "A kernel reached outside its memory. PyG's extensions do not check indices, so look at edge_index first, "
        "with data.validate(), and then for tensors on different cards.\n"
        "`env: {CUDA_LAUNCH_BLOCKING: 1}` gives a traceback that shows the place.",
        f"CUDA runtime: cudaErrorIllegalAddress; {_PYG}/issues/9933",
    ),
    Signature(
        "cuda_fork", r"Cannot re-initialize CUDA in forked subprocess", _FORK, f"{_TORCH}: torch/cuda/__init__.py"
    ),
    Signature(
        "cuda_fork",
        r"(?:CUDA error|cuda runtime error \(3\) ): initialization error",
        _FORK,
        f"{_PYG}/issues/5340; {_PYG}/issues/131",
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
        f"{_TORCH}: torch/serialization.py, torch/cuda/__init__.py; Lightning: utilities/device_parser.py",
    ),
    Signature(
        "device_ordinal",
        r"Found no NVIDIA driver on your system",
        hints.device_ordinal,
        f"{_TORCH}: c10/cuda/CUDAFunctions.cpp",
        condition=lambda evidence: not evidence.gpus,
    ),
    Signature("gpu_architecture", NO_KERNEL, hints.gpu_architecture, "CUDA runtime: cudaErrorNoKernelImageForDevice"),
    Signature(
        "driver",
        r"CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain",
        "The image's CUDA is too new for this host's driver.\n"
        "Install a newer driver or use an older image; `launch check IMAGE` says which.",
        "CUDA runtime: cudaErrorInsufficientDriver, cudaErrorUnsupportedPtxVersion",
    ),
    Signature(
        "gpu_fault",
        HARDWARE_FAULT,
        "A GPU reported a hardware fault$cards.\n"
        "Look for Xid lines in `dmesg` and at `nvidia-smi -q -d ECC`; `gpus.ids` keeps a job off that card.",
        "CUDA runtime: cudaErrorECCUncorrectable, cudaErrorNvlinkUncorrectable",
    ),
    Signature(
        "gpu_busy",
        r"CUDA-capable device(?:s are|\(s\) is/are) busy or unavailable",
        "The GPU admits one process at a time and another had it. `launch status` shows who.",
        "CUDA runtime: cudaErrorDevicesUnavailable",
    ),
)

_DOWNLOADING = r", in (?:\w{0,40}download\w{0,40}|urlretrieve)\b"
_DATASET_CODE = (
    r"/ogb/|/torch_geometric/(?:datasets|io)/|/torch_geometric/data/(?:extract|in_memory_dataset)\.py|, in _?process\b"
)
# 408 and 429 ask the client to come back later.
_REFUSAL = r"4(?!08|29)[0-9]{2}"
_USE_THE_CACHE = (
    "If the dataset is already in $cache, the script looks elsewhere: name its folder in `data_at`, "
    "which for PyG's examples is `data_at: data`.\n"
    "If not, fetch it once with `prepare`, or put a copy there."
)
_NO_DOWNLOAD = (
    f"A download failed: check the container's `network`, and pass HTTPS_PROXY in `env` if needed.\n{_USE_THE_CACHE}"
)
_REFUSED = (
    "The host refused a download, so trying again will not help: the file has moved, or needs a login, or a proxy "
    f"forbids it. A newer PyG or OGB may know its new address.\n{_USE_THE_CACHE}"
)
_OUTDATED = (
    "A file of graphs was saved by another version of PyG.\n"
    "Delete that dataset's `processed` folder, in $cache or in the project, and it is made again. "
    "If there are no raw files, pin the PyG that saved it in `pip`."
)

# Failures to download a dataset or to read it.
_DATASETS = (
    Signature(
        "login_needed",
        r"GatedRepoError|LocalTokenNotFoundError|You are trying to access a gated repo",
        "Hugging Face wants a login, and the job does not see the one in your home folder.\n"
        "Export HF_TOKEN, of an account that has access, and add `secrets: [HF_TOKEN]`.",
        f"{_GITHUB}/huggingface/huggingface_hub: src/huggingface_hub/errors.py",
    ),
    Signature(
        "download_refused",
        rf"HTTP Error {_REFUSAL}\b|\b{_REFUSAL} Client Error|ClientResponseError: {_REFUSAL}\b",
        _REFUSED,
        f"{_PYG}/issues/1794",
        within=rf"{_DOWNLOADING}|, in urlopen\b|/fsspec/|{_DATASET_CODE}",
    ),
    Signature(
        "download_refused",
        rf"(?m)^[0-9: -]{{0,24}}ERROR {_REFUSAL}: |^curl: \(22\) The requested URL returned error: {_REFUSAL}"
        rf"|Tunnel connection failed: {_REFUSAL}",
        _REFUSED,
        "the messages of wget, curl and Python's http.client",
    ),
    Signature(
        "certificate",
        r"CERTIFICATE_VERIFY_FAILED",
        "The job does not trust a server's certificate: it has expired, or the image lacks a proxy's own.\n"
        "Mount the host's bundle, and name it in `env` as SSL_CERT_FILE and REQUESTS_CA_BUNDLE.",
        "Python's ssl module: SSLCertVerificationError",
    ),
    Signature(
        "dataset_download",
        r"URLError|ContentTooShortError|Stopped downloading due to interruption",
        _NO_DOWNLOAD,
        f"{_PYG}: torch_geometric/data/download.py; {_OGB}: ogb/utils/url.py",
    ),
    Signature(
        "dataset_download",
        r"ClientConnector\w{0,20}Error|FSTimeoutError|HTTPError|ClientResponseError|IncompleteRead|Connection(?:Reset)?Error"
        r"|FileNotFoundError: https?://",
        _NO_DOWNLOAD,
        f"{_PYG}: torch_geometric/io/fs.py",
        within=_DOWNLOADING,
    ),
    Signature(
        "dataset_download",
        r"EOFError: EOF when reading a line",
        f"OGB asks before it downloads, and a job has no terminal: answer with `yes | python ...`.\n{_USE_THE_CACHE}",
        f"{_OGB}: ogb/utils/url.py",
        context=r"decide_download|Will you proceed",
    ),
    Signature(
        "dataset_outdated",
        r"EOFError: EOF when reading a line",
        "OGB asks whether to update a dataset whose folder lacks this version's RELEASE_v*.txt. Do not answer yes: "
        "that deletes the folder.\n"
        "To keep it, answer with `echo n | python ...`. For the new version, move the folder away first.",
        f"{_OGB}: ogb/nodeproppred/dataset_pyg.py",
        context="Will you update the dataset",
    ),
    Signature(
        "dataset_corrupt",
        r"BadZipFile|Compressed file ended before|pickle data was truncated|EOFError: Ran out of input"
        r"|Invalid Magic Number|failed finding central directory|BadGzipFile|tarfile\.ReadError|invalid load key",
        "A dataset's file is cut short; PyG and OGB take a partial download for a whole one.\n"
        "Delete that dataset's folder from $cache, and fetch it with `prepare` and `creates`.",
        f"{_OGB}/issues/459; {_OGB}/issues/495; {_PYG}: torch_geometric/data/download.py",
        within=_DATASET_CODE,
    ),
    Signature(
        "dataset_outdated",
        r"object was created by an older version of PyG",
        _OUTDATED,
        f"{_PYG}/issues/3868",
    ),
    Signature(
        "dataset_outdated",
        r"No module named 'torch_geometric\.|Can't get attribute '\w{1,60}' on <module 'torch_geometric\.",
        _OUTDATED,
        f"{_GITHUB}/twitter-research/graph-neural-pde/issues/8",
        within=r"torch/serialization\.py",
    ),
)

_NCCL_SHM = "Error while (?:creating|attaching to) shared memory segment|failed to extend /dev/shm/nccl"

# Failures that come from the job's container: its memory, files, user and logins.
_CONTAINER = (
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
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|_ArrayMemoryError: Unable to allocate"
        r"|OSError: \[Errno 12\] Cannot allocate memory|Could not allocate bytes object",
        hints.host_oom,
        f"{_TORCH}: the message of its CPU allocator; NumPy's; errno: ENOMEM; {_PYG}/issues/2554",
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
        "port_in_use",
        r"(?i:address already in use)|EADDRINUSE",
        "A port that the job listens on is taken. On `network: host` two jobs cannot share a MASTER_PORT.\n"
        "Use `torchrun: true`, which finds a free one, or give each job its own port or network.",
        f"{_TORCH}: the message of TCPStore",
    ),
    Signature(
        "permission",
        r"(?:PermissionError|OSError): \[Errno (?:13|30)\]"
        r"|(?m:^(?:mkdir|touch|cp|mv|ln|tee): .{1,300}: (?:Permission denied|Read-only file system))"
        r"|E: Could not open lock file .{1,100}Permission denied|are you root\?",
        hints.permission,
        "errno: EACCES, EROFS; the messages of coreutils, pip and apt",
    ),
    Signature(
        "permission",
        r"cannot cache function .{1,200}no locator available",
        "Numba cannot write its cache beside the image's packages. Set `env: {NUMBA_CACHE_DIR: /tmp/numba}`.",
        f"{_GITHUB}/birdnet-team/BirdNET-V1/issues/23",
    ),
    Signature(
        "unknown_user",
        r"getpwuid\(\): uid not found",
        "The program looks up its user in the image's /etc/passwd, which does not have you.\n"
        "Mount the host's with `mounts: [/etc/passwd:/etc/passwd:ro]`, or set `user: root`.",
        f"{_GITHUB}/vectorize-io/hindsight/pull/3934",
    ),
    Signature(
        "login_needed",
        r"api_key not configured|UsageError: No API key configured",
        "Weights & Biases has no key: the job has neither your home folder nor a terminal.\n"
        "Export WANDB_API_KEY and add `secrets: [WANDB_API_KEY]`, or set `env: {WANDB_MODE: offline}`.",
        f"{_GITHUB}/ultralytics/yolov5/issues/2848",
    ),
    Signature(
        "missing_file",
        r"(?:No such file or directory:|can't open file) '/(?:home|mnt|media|scratch|data|datasets|srv|nfs|raid)/",
        "The job opened a path that is not in its container. Of the host, it sees only its code, the dataset cache, "
        "its output folder and its `mounts`.\n"
        "Add the folder as `mounts: [/path:/path]`, or check the path against the mount that it has.",
        "errno: ENOENT",
    ),
)

_EDGE_INDEX_HINT = (
    "An index, most often in edge_index, points beyond the nodes. Number each graph's nodes from 0, and check it "
    "with data.validate().\n"
    "A layer with cached=True keeps the first graph that it saw, so it cannot take batches."
)
_LIBRARY = "(?:torch|torch_geometric|numpy|scipy|sklearn|networkx)"

# Failures of Python's packages: missing, of another version, or used wrongly.
_LIBRARIES = (
    Signature(
        "pyg_extension",
        rf"{EXTENSION}.{{0,200}}(?:undefined symbol|cannot open shared object file)"
        rf"|GLIBC\w{{0,3}}_.{{1,400}}{EXTENSION}"
        rf"|undefined symbol.{{0,300}}{EXTENSION}|Could not load this library: .{{0,200}}{EXTENSION}"
        rf"|requires (?:either )?(?:the )?['`]{EXTENSION}|No module named '{EXTENSION}['.]"
        rf"|and {EXTENSION} were compiled with different CUDA",
        extension_hint,
        f"{_PYG}: docs/source/install/installation.rst, torch_geometric/sampler/neighbor_sampler.py",
    ),
    Signature(
        "pyg_extension",
        r"has no attribute 'origin'|cannot open shared object file|undefined symbol"
        r"|Not compiled with CUDA support",
        extension_hint,
        f"{_GITHUB}/rusty1s/pytorch_scatter/issues/216",
        within=rf"/{EXTENSION}/",
    ),
    # OGB hides the ImportError of its PyG classes.
    Signature(
        "missing_module",
        r"cannot import name 'Pyg\w{1,40}' from 'ogb\.",
        "OGB could not import PyG. Add `pip: [torch-geometric]`; if the image has it, "
        "`import torch_geometric` shows what is wrong with it.",
        f"{_OGB}/issues/115",
    ),
    Signature(
        "library_version",
        r"undefined symbol: _ZNK?(?:2at|3c10|5torch)|operator torchvision::nms does not exist",
        "A compiled package was built for another torch than the one that is installed.\n"
        "Keep the image's own torch, and build that package against it with `pip install --no-build-isolation`.",
        f"{_TORCH}/issues/90377",
    ),
    Signature(
        "library_version",
        r"compiled using NumPy 1\.x cannot be run|numpy\.dtype size changed|numpy\.core\.multiarray failed to import"
        r"|RuntimeError: Numpy is not available",
        "A package was built for another NumPy than the one that is installed.\n"
        'Keep the image\'s own NumPy: for an image that came with NumPy 1, add "numpy<2" to `pip`.',
        f"{_GITHUB}/opencv/opencv-python/issues/1149",
    ),
    Signature(
        "library_version",
        rf"No module named '{_LIBRARY}\.|cannot import name '\w{{1,80}}' from '{_LIBRARY}[.']"
        rf"|module '{_LIBRARY}[\w.]{{0,80}}' has no attribute|was removed in the NumPy 2\.0 release"
        r"|'GCNConv' object has no attribute 'weight'|Conv' object has no attribute '__(?:user_args|explain)__'",
        "The code uses a name that the installed version of a library does not have. Unless that is a typing error, "
        "it was written for another version.\n"
        "Update the code, pin the version that it needs in `pip`, or choose an `image` of its time.",
        f"{_PYG}/issues/2755; {_PYG}/issues/3868; {_GITHUB}/divelab/DIG/issues/54",
    ),
    Signature("missing_module", MISSING, missing_module_hint, "Python: ModuleNotFoundError, runpy"),
    Signature(
        "weights_only",
        r"Weights only load failed",
        "From torch 2.6 on, torch.load refuses files with objects in them, such as OGB's processed graphs.\n"
        "If you trust the file, set `env: {TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1}`.",
        f"{_TORCH}: torch/serialization.py",
    ),
    Signature(
        "data_list_loader",
        r"'tuple' object has no attribute 'num_nodes'",
        "PyG's DataParallel takes a list of graphs, not a batch: "
        "use `torch_geometric.loader.DataListLoader` in place of DataLoader.",
        f"{_PYG}: torch_geometric/nn/data_parallel.py",
    ),
    Signature(
        "pyg_loader",
        r"batch must contain tensors.{0,100}found <class 'torch_geometric\.",
        "torch's own DataLoader cannot batch graphs. Use `torch_geometric.loader.DataLoader`.",
        f"{_PYG}/issues/8475",
    ),
    Signature(
        "pyg_loader",
        r"torch_geometric/data/storage\.py.{1,40}in __getitem__.{0,80}\nKeyError: [0-9]",
        "A DataLoader takes a dataset or a list of graphs, and it got a single graph.\n"
        "Pass the dataset, or use NeighborLoader for batches from one graph.",
        f"{_PYG}/issues/6580",
        within=r"/_utils/fetch\.py.{1,80}\n.{1,300}torch_geometric/data/data\.py",
    ),
    Signature(
        "edge_index",
        r"indices in 'edge_index' (?:point to valid|that are larger)|Found negative indices in 'edge_index'"
        r"|'edge_index' contains (?:larger|negative) indices",
        _EDGE_INDEX_HINT,
        f"{_PYG}/issues/8902; {_PYG}/issues/2373",
    ),
    Signature(
        "edge_index",
        r"index -?[0-9]{1,20} is out of bounds for dimension|index out of range in self",
        _EDGE_INDEX_HINT,
        f"{_PYG}/issues/2900; {_PYG}/issues/2373",
        within=r"/torch_geometric/nn/conv/.{0,100}, in (?:gcn_norm|_{1,2}lift|_index_select|aggregate)",
    ),
    Signature(
        "edge_index",
        r"`MessagePassing\.propagate` only supports|Expected 'edge_index' to (?:be|have)",
        "edge_index must be a tensor of integers with the shape [2, num_edges].\n"
        "For a list of pairs, that is torch.tensor(pairs, dtype=torch.long).t().contiguous().",
        f"{_GITHUB}/AI-nstein/hoppity/issues/15; {_PYG}: torch_geometric/nn/conv/message_passing.py",
    ),
    Signature(
        "missing_library",
        r"\.so[.0-9]{0,20}: cannot open shared object file",
        hints.missing_library,
        f"{_TORCH}/issues/3221; {_GITHUB}/fireform-core/FireForm/issues/184; {_GITHUB}/kuelumbus/rdkit-pypi/issues/71",
    ),
    Signature(
        "missing_compiler",
        r"'which', '[cg]\+\+'|nvcc was not found|Failed to find C compiler|No working C\+\+ compiler found"
        r"|CUDA_HOME environment variable is not set|Ninja is required to load",
        "The job compiles code, as torch.compile and extensions do, and its image lacks the tools.\n"
        "Use an NGC image or one whose tag has `devel`, or add g++, ninja and nvcc with `image: {build: .}`.",
        f"{_GITHUB}/chemprop/chemprop/issues/704; {_GITHUB}/NVIDIA/semantic-segmentation/issues/108",
    ),
    Signature(
        "missing_program",
        r"(?m): (?:command )?not found\r?$|exec .{1,200} failed: No such file or directory",
        "The image has no program of that name on its PATH. Check the spelling; some images have only `python3`.\n"
        "Add a Python tool with `pip`, and any other with `image: {build: DIR}`.",
        "the messages of bash, dash, BusyBox and tini",
        condition=lambda evidence: evidence.exit_code == 127,
    ),
)

# Failures of training in several processes.
_DISTRIBUTED = (
    Signature(
        "distributed_setup",
        r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set"
        r"|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'|Default process group has not been initialized",
        "The script expects torch's process group, and none was set up.\n"
        "Set `torchrun: true`, even for one GPU, and call init_process_group before anything distributed.",
        f"{_TORCH}: torch/distributed/rendezvous.py; {_GITHUB}/hustvl/MIMDet/issues/28",
    ),
    Signature(
        "distributed_setup",
        r"error: unrecognized arguments: --local[-_]rank",
        "torch.distributed.launch passes the rank as an argument that the script does not take.\n"
        "Run the script with `torchrun: true` instead, and read the variable LOCAL_RANK.",
        f"{_GITHUB}/huggingface/pytorch-image-models/issues/1728",
    ),
    Signature(
        "distributed_setup",
        r"host not found|Name or service not known|client socket has (?:failed to connect|timed out)",
        "A rank could not reach the first one at MASTER_ADDR.\n"
        "Take a fixed address out of the script and `env`, and set `torchrun: true`, which supplies one that works.",
        f"{_GITHUB}/orca3/MiniAutoML/pull/16",
        within=r"torch/distributed/rendezvous\.py",
    ),
    Signature(
        "ddp_model_mismatch",
        r"DDP expects same model across all ranks",
        "The ranks disagree about the model. Build the same one in each, with sizes from the whole dataset and not "
        "from a rank's part. A rank that has 0 parameters here did not answer in time.\n$p2p",
        f"{_GITHUB}/zhengchen1999/DAT/issues/29",
    ),
    Signature(
        "duplicate_gpu",
        r"Duplicate GPU detected|NCCL error|ncclInvalidUsage",
        "Two ranks used the same one of the job's GPUs$cards. NCCL needs one for each rank.\n"
        'Start no more ranks than `gpus`, and call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first.',
        f"{_GITHUB}/Lightning-AI/pytorch-lightning/issues/4420",
        context="Duplicate GPU detected",
    ),
    Signature(
        "nccl_timeout",
        r"Watchdog caught collective operation timeout",
        hints.nccl_timeout,
        f"{_TORCH}: the message of its NCCL watchdog",
    ),
    Signature(
        "nccl_error",
        r"NCCL [Ee]rror.{0,200}(?:unhandled (?:system|cuda) error|internal error|invalid usage)"
        r"|nccl(?:System|Internal|UnhandledCuda)Error",
        "NCCL failed. Its reason is in the lines with `NCCL WARN`, which `env: {NCCL_DEBUG: WARN}` turns on.\n"
        "$small_shm\n$p2p\n$interface",
        f"{_NCCL}/issues/1092; {_TORCH}/issues/49095",
    ),
)

_SIGSEGV_EXIT = 139
_SEGV_HINT = (
    "Compiled code crashed. At import, that is most often an extension that was built for another torch.\n"
    "`env: {PYTHONFAULTHANDLER: 1}` makes Python print where it was."
)
_SEGV_SOURCE = f"{_GITHUB}/gcorso/DiffDock/issues/44"

# Processes that died without an error of their own.
_CRASHES = (
    Signature(
        "shared_memory",
        r"failed \(exitcode: -7\)|Signal 7 \(SIGBUS\)|terminated with signal SIGBUS",
        hints.shared_memory,
        f"{_GITHUB}/open-mmlab/mmsegmentation/issues/3186; {_GITHUB}/hiyouga/LlamaFactory/issues/322",
        # A file that is cut short while it is mapped gives this signal too. The host's /dev/shm is seldom full.
        condition=lambda evidence: evidence.ipc != "host",
    ),
    Signature("segfault", r"Segmentation fault|SIGSEGV", _SEGV_HINT, _SEGV_SOURCE),
    Signature("segfault", "", _SEGV_HINT, _SEGV_SOURCE, condition=lambda evidence: evidence.exit_code == _SIGSEGV_EXIT),
    Signature(
        "worker_died",
        r"DataLoader worker \(pid.{1,200}(?:exited unexpectedly|is killed by signal)",
        "A loader's worker died. With num_workers=0 its work runs in the main process, which shows the error.\n"
        "$small_shm",
        f"{_GITHUB}/facebookresearch/detectron2/issues/384",
    ),
)

# The first row that matches wins.
# Specific causes come before their symptoms: a stale dataset also shows as a missing module, and anything as a crash.
SIGNATURES = (*_CUDA, *_DATASETS, *_CONTAINER, *_LIBRARIES, *_DISTRIBUTED, *_CRASHES)
