# In the form of first.yaml: the search results that showed an error's text, one for each text.
- source: AntonioLonga/AdvancePyTorchGeometricTutorials#1
  cause: null
  error: "TypeError: register_config() missing 1 required positional argument: 'module'"
- source: ognjenkundacina/graph-neural-network-state-estimation#2
  cause: null
  error: "KeyError: 'voltage'"
- source: chemprop/chemprop#704
  cause: missing_compiler
  error: "subprocess.CalledProcessError: Command '['which', 'g++']' returned non-zero exit status 1."
- source: labdao/diffdock#2
  cause: null
  error: "Exception: ('embeddings are absent: ', 'data/embeddings')"
- source: gcorso/DiffDock#44
  cause: segfault
  before: "Segmentation fault (core dumped)"
  job: {exit_code: 139}
- source: gcorso/DiffDock#201
  cause: pyg_extension
  error: "ModuleNotFoundError: No module named 'torch_cluster'"
- source: snap-stanford/ogb#115
  cause: missing_module
  error: "ImportError: cannot import name 'PygGraphPropPredDataset' from 'ogb.graphproppred'"
  hint: torch-geometric
- source: snap-stanford/ogb#33
  cause: null
  frames: ["ogb/graphproppred/dataset_pyg.py:__init__"]
  error: "ValueError: Invalid dataset name ogbn-arxiv.\nAvailable datasets are as follows:\nogbg-molbace\nogbg-molbbbp\nogbg-molclintox\nogbg-molmuv\nogbg-molpcba\nogbg-molsider\nogbg-moltox21\nogbg-moltoxcast\nogbg-molhiv\nogbg-molesol\nogbg-molfreesolv\nogbg-mollipo\nogbg-molchembl\nogbg-ppa"
- source: ultralytics/yolov5#10410
  cause: null
  frames: ["torch/nn/parallel/distributed.py:forward"]
  error: "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
- source: Albert-Ma/COSTA#2
  cause: null
  error: "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! (when checking argument for argument index in method wrapper_CUDA__index_select)"
- source: zhengchen1999/DAT#29
  cause: ddp_model_mismatch
  error: "RuntimeError: DDP expects same model across all ranks"
- source: snap-stanford/ogb#16
  cause: cuda_oom
  error: "RuntimeError: CUDA out of memory."
- source: CurryTang/Graph-LLM#17
  cause: missing_module
  error: "ModuleNotFoundError: No module named 'ogbn_products'"
  hint: your own code
- source: pytorch/pytorch#3221
  cause: missing_library
  frames: ["torch/__init__.py:<module>"]
  error: "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"
- source: NVIDIA/semantic-segmentation#108
  cause: missing_compiler
  error: "RuntimeError: --cuda_ext was requested, but nvcc was not found."
- source: instructlab/instructlab#1018
  cause: missing_library
  frames: ["torch/__init__.py:<module>"]
  error: "ImportError: libcudnn.so.8: cannot open shared object file: No such file or directory"
- source: pyg-team/pytorch_geometric#2406
  cause: device_ordinal
  error: |-
    RuntimeError: cuda runtime error (101) : invalid device ordinal at torch/csrc/cuda/Module.cpp:59
    Traceback (most recent call last):
      File "/lib/torch/utils/data/dataloader.py", line 779, in _try_get_data
    _queue.Empty

    During handling of the above exception, another exception occurred:

    Traceback (most recent call last):
      File "/lib/torch/utils/data/dataloader.py", line 363, in __next__
    RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly
- source: pytorch/pytorch#5040
  cause: shared_memory
  error: "RuntimeError: DataLoader worker (pid 13) is killed by signal: Bus error."
- source: pytorch/pytorch#8976
  cause: host_oom
  error: "RuntimeError: DataLoader worker (pid 4161) is killed by signal: Killed."
  job: {oom_killed: true}
- source: facebookresearch/detectron2#384
  cause: worker_died
  error: "RuntimeError: DataLoader worker (pid(s) 25) exited unexpectedly"
  job: {ipc: private}
  hint: shm_size
