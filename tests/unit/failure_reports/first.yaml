# Public reports, restated: the libraries' error texts, with the files and functions that matter.
# `cause` is model-labelled from the thread. It is null where the output and the cards show no cure that we can state.
# `frames` are "file:function". `before` is printed ahead of the traceback. `job` sets fields of the evidence.
- source: LiuShihHung/GICN#6
  cause: device_assert
  error: "RuntimeError: CUDA error: device-side assert triggered"
- source: pyg-team/pytorch_geometric#9933
  cause: illegal_memory_access
  error: "RuntimeError: CUDA error: an illegal memory access was encountered"
- source: snap-stanford/ogb#459
  cause: dataset_corrupt
  frames: ["ogb/nodeproppred/dataset_pyg.py:__init__", "torch/serialization.py:load"]
  error: "EOFError: Ran out of input"
- source: snap-stanford/ogb#17
  cause: host_oom
  before: "Loading necessary files..."
  job: {exit_code: 137, oom_killed: true}
- source: snap-stanford/ogb#410
  cause: null
  before: "Downloading http://snap.stanford.edu/ogb/data/nodeproppred/products.zip\nProcessing...\nDone!"
  error: "AttributeError: 'Namespace' object has no attribute 'dataset'"
- source: pytorch/pytorch#39388
  cause: nccl_error
  before: "box:1755:1755 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]"
  error: "RuntimeError: NCCL error in: /pytorch/torch/lib/c10d/ProcessGroupNCCL.cpp:514, unhandled system error, NCCL version 2.4.8"
- source: HRNet/DEKR#18
  cause: nccl_error
  error: |-
    RuntimeError: NCCL error in: /pytorch/torch/lib/c10d/ProcessGroupNCCL.cpp:825, unhandled system error, NCCL version 2.7.8
    ncclSystemError: System call (socket, malloc, munmap, etc) failed.
  job: {ipc: private}
  hint: shm_size
- source: Lightning-AI/pytorch-lightning#4420
  cause: duplicate_gpu
  before: "box:9:9 [0] NCCL WARN Duplicate GPU detected : rank 0 and rank 3 both on CUDA device 0"
  error: "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:784, invalid usage, NCCL version 2.7.8"
- source: ShichangZh/GStarX#2
  cause: library_version
  error: "AttributeError: 'GCNConv' object has no attribute 'weight'"
- source: AI-nstein/hoppity#15
  cause: edge_index
  error: "ValueError: `MessagePassing.propagate` only supports `torch.LongTensor` of shape `[2, num_messages]` or `torch_sparse.SparseTensor` for argument `edge_index`."
- source: pyg-team/pytorch_geometric#5863
  cause: null
  frames: ["torch_geometric/nn/conv/graph_conv.py:forward"]
  error: "RuntimeError: output with shape [128] doesn't match the broadcast shape [2239, 128]"
- source: pyg-team/pytorch_geometric#2482
  cause: library_version
  frames: ["torch_geometric/data/dataloader.py:<module>"]
  error: "ImportError: cannot import name 'container_abcs' from 'torch._six' (/lib/torch/_six.py)"
- source: pyg-team/pytorch_geometric#1409
  cause: dataset_download
  frames: ["torch_geometric/data/download.py:download_url"]
  error: "urllib.error.URLError: <urlopen error [Errno 11004] getaddrinfo failed>"
- source: pyg-team/pytorch_geometric#1794
  cause: download_refused
  frames: ["torch_geometric/datasets/qm9.py:download", "torch_geometric/data/download.py:download_url"]
  error: "urllib.error.HTTPError: HTTP Error 403: Forbidden"
- source: pyg-team/pytorch_geometric#5340
  cause: cuda_fork
  error: |-
    RuntimeError: Caught RuntimeError in DataLoader worker process 0.
    Original Traceback (most recent call last):
      File "/lib/torch/utils/data/_utils/worker.py", line 302, in _worker_loop
        data = fetcher.fetch(index)
    RuntimeError: CUDA error: initialization error
- source: pyg-team/pytorch_geometric#2205
  cause: null
  frames: ["torch/utils/data/dataloader.py:_process_data", "torch/_utils.py:reraise"]
  error: "TypeError: __init__() missing 2 required positional arguments: 'tracker' and 'tracker_grad_orig'"
- source: pyg-team/pyg-lib#144
  cause: null
  frames: ["multiprocessing/util.py:spawnv_passfds"]
  error: "ValueError: bad value(s) in fds_to_keep"
- source: birdnet-team/BirdNET-V1#23
  cause: permission
  error: "RuntimeError: cannot cache function '__shear_dense': no locator available for file '/usr/local/lib/python3.7/site-packages/librosa/util/utils.py'"
  hint: NUMBA_CACHE_DIR
- source: vectorize-io/hindsight#3934
  cause: unknown_user
  frames: ["getpass.py:getuser"]
  error: "KeyError: 'getpwuid(): uid not found: 1042'"
- source: snap-stanford/ogb#178
  cause: host_oom
  error: "RuntimeError: [enforce fail at CPUAllocator.cpp:67] . DefaultCPUAllocator: can't allocate memory"
- source: snap-stanford/ogb#495
  cause: dataset_corrupt
  frames: ["ogb/nodeproppred/dataset_dgl.py:pre_process", "dgl/data/graph_serialize.py:load_graphs"]
  error: "dgl._ffi.base.DGLError: [17:10:57] /opt/dgl/src/graph/heterograph.cc:568: Check failed: fs->Read(&magicNum): Invalid Magic Number"
- source: NVIDIA/nccl#1235
  cause: cuda_oom
  before: |-
    box:28:52 [3] include/alloc.h:178 NCCL WARN Cuda failure 'out of memory'
    box:28:52 [3] include/alloc.h:185 NCCL WARN Failed to CUDA calloc 6291456 bytes
  error: "torch.distributed.DistBackendError: NCCL error"
- source: vllm-project/vllm#10453
  cause: nccl_error
  error: |-
    torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/NCCLUtils.hpp:317, internal error - please report this issue to the NCCL developers, NCCL version 2.21.5
    ncclInternalError: Internal check failed.
    Last error:
- source: pyg-team/pytorch_geometric#131
  cause: cuda_fork
  frames: ["multiprocessing/process.py:_bootstrap"]
  error: "RuntimeError: cuda runtime error (3) : initialization error at aten/src/THC/THCGeneral.cpp:51"
- source: pyg-team/pytorch_geometric#8475
  cause: pyg_loader
  error: "TypeError: default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found <class 'torch_geometric.data.data.Data'>"
- source: pyg-team/pytorch_geometric#5850
  cause: gpu_architecture
  error: "RuntimeError: CUDA error: no kernel image is available for execution on the device"
- source: benedekrozemberczki/pytorch_geometric_temporal#156
  cause: null
  error: "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
- source: snap-stanford/pretrain-gnns#67
  cause: dataset_outdated
  error: "RuntimeError: The 'data' object was created by an older version of PyG. If this error occurred while loading an already existing dataset, remove the 'processed/' directory in the dataset's root folder and try again."
- source: pyg-team/pytorch_geometric#3868
  cause: library_version
  error: "ModuleNotFoundError: No module named 'torch_geometric.loader'"
- source: pyg-team/pytorch_geometric#8902
  cause: edge_index
  error: "IndexError: Found indices in 'edge_index' that are larger than 0 (got 145). Please ensure that all indices in 'edge_index' point to valid indices in the interval [0, 1)"
- source: pyg-team/pytorch_geometric#2900
  cause: edge_index
  frames: ["torch_geometric/nn/conv/gcn_conv.py:gcn_norm", "torch_scatter/scatter.py:scatter_sum"]
  error: "RuntimeError: index 264 is out of bounds for dimension 0 with size 264"
- source: GraphNAS/GraphNAS#8
  cause: pyg_extension
  error: "ModuleNotFoundError: No module named 'torch_scatter.scatter_cuda'"
- source: rusty1s/pytorch_scatter#216
  cause: pyg_extension
  frames: ["torch_scatter/__init__.py:<module>"]
  error: "AttributeError: 'NoneType' object has no attribute 'origin'"
- source: twitter-research/graph-neural-pde#8
  cause: dataset_outdated
  frames: ["torch_geometric/datasets/planetoid.py:__init__", "torch/serialization.py:_load"]
  error: "ModuleNotFoundError: No module named 'torch_geometric.data.storage'"
- source: hustvl/MIMDet#28
  cause: distributed_setup
  error: "RuntimeError: Default process group has not been initialized, please make sure to call init_process_group."
- source: huggingface/transformers#12935
  cause: null  # An index was out of range, on a card with plenty of room.
  error: "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
