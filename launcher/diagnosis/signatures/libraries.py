"""Failures of Python's packages: missing, of another version, or used wrongly."""

from launcher.diagnosis import hints, modules
from launcher.diagnosis.signatures.signature import GITHUB, OGB, PYG, TORCH, Signature

_EXTENSION = modules.EXTENSION
_EDGE_INDEX_HINT = (
    "An index, most often in edge_index, points beyond the nodes. Number each graph's nodes from 0, and check it "
    "with data.validate().\n"
    "A layer with cached=True keeps the first graph that it saw, so it cannot take batches."
)
_LIBRARY = "(?:torch|torch_geometric|numpy|scipy|sklearn|networkx)"

LIBRARIES = (
    Signature(
        "pyg_extension",
        rf"{_EXTENSION}.{{0,200}}(?:undefined symbol|cannot open shared object file)"
        rf"|GLIBC\w{{0,3}}_.{{1,400}}{_EXTENSION}"
        rf"|undefined symbol.{{0,300}}{_EXTENSION}|Could not load this library: .{{0,200}}{_EXTENSION}"
        rf"|requires (?:either )?(?:the )?['`]{_EXTENSION}|No module named '{_EXTENSION}['.]"
        rf"|and {_EXTENSION} were compiled with different CUDA",
        modules.extension_hint,
        f"{PYG}: docs/source/install/installation.rst, torch_geometric/sampler/neighbor_sampler.py",
    ),
    Signature(
        "pyg_extension",
        r"has no attribute 'origin'|cannot open shared object file|undefined symbol"
        r"|Not compiled with CUDA support",
        modules.extension_hint,
        f"{GITHUB}/rusty1s/pytorch_scatter/issues/216",
        within=rf"/{_EXTENSION}/",
    ),
    # OGB hides the ImportError of its PyG classes.
    Signature(
        "missing_module",
        r"cannot import name 'Pyg\w{1,40}' from 'ogb\.",
        "OGB could not import PyG. Add `pip: [torch-geometric]`; if the image has it, "
        "`import torch_geometric` shows what is wrong with it.",
        f"{OGB}/issues/115",
    ),
    Signature(
        "library_version",
        r"undefined symbol: _ZNK?(?:2at|3c10|5torch)|operator torchvision::nms does not exist",
        "A compiled package was built for another torch than the one that is installed.\n"
        "Keep the image's own torch, and build that package against it with `pip install --no-build-isolation`.",
        f"{TORCH}/issues/90377",
    ),
    Signature(
        "library_version",
        r"compiled using NumPy 1\.x cannot be run|numpy\.dtype size changed|numpy\.core\.multiarray failed to import"
        r"|RuntimeError: Numpy is not available",
        "A package was built for another NumPy than the one that is installed.\n"
        'Keep the image\'s own NumPy: for an image that came with NumPy 1, add "numpy<2" to `pip`.',
        f"{GITHUB}/opencv/opencv-python/issues/1149",
    ),
    Signature(
        "library_version",
        rf"No module named '{_LIBRARY}\.|cannot import name '\w{{1,80}}' from '{_LIBRARY}[.']"
        rf"|module '{_LIBRARY}[\w.]{{0,80}}' has no attribute|was removed in the NumPy 2\.0 release"
        r"|'GCNConv' object has no attribute 'weight'|Conv' object has no attribute '__(?:user_args|explain)__'",
        "The code uses a name that the installed version of a library does not have. Unless that is a typing error, "
        "it was written for another version.\n"
        "Update the code, pin the version that it needs in `pip`, or choose an `image` of its time.",
        f"{PYG}/issues/2755; {PYG}/issues/3868; {GITHUB}/divelab/DIG/issues/54",
    ),
    Signature("missing_module", modules.MISSING, modules.hint, "Python: ModuleNotFoundError, runpy"),
    Signature(
        "weights_only",
        r"Weights only load failed",
        "From torch 2.6 on, torch.load refuses files with objects in them, such as OGB's processed graphs.\n"
        "If you trust the file, set `env: {TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD: 1}`.",
        f"{TORCH}: torch/serialization.py",
    ),
    Signature(
        "data_list_loader",
        r"'tuple' object has no attribute 'num_nodes'",
        "PyG's DataParallel takes a list of graphs, not a batch: "
        "use `torch_geometric.loader.DataListLoader` in place of DataLoader.",
        f"{PYG}: torch_geometric/nn/data_parallel.py",
    ),
    Signature(
        "pyg_loader",
        r"batch must contain tensors.{0,100}found <class 'torch_geometric\.",
        "torch's own DataLoader cannot batch graphs. Use `torch_geometric.loader.DataLoader`.",
        f"{PYG}/issues/8475",
    ),
    Signature(
        "pyg_loader",
        r"torch_geometric/data/storage\.py.{1,40}in __getitem__.{0,80}\nKeyError: [0-9]",
        "A DataLoader takes a dataset or a list of graphs, and it got a single graph.\n"
        "Pass the dataset, or use NeighborLoader for batches from one graph.",
        f"{PYG}/issues/6580",
        within=r"/_utils/fetch\.py.{1,80}\n.{1,300}torch_geometric/data/data\.py",
    ),
    Signature(
        "edge_index",
        r"indices in 'edge_index' (?:point to valid|that are larger)|Found negative indices in 'edge_index'"
        r"|'edge_index' contains (?:larger|negative) indices",
        _EDGE_INDEX_HINT,
        f"{PYG}/issues/8902; {PYG}/issues/2373",
    ),
    Signature(
        "edge_index",
        r"index -?[0-9]{1,20} is out of bounds for dimension|index out of range in self",
        _EDGE_INDEX_HINT,
        f"{PYG}/issues/2900; {PYG}/issues/2373",
        within=r"/torch_geometric/nn/conv/.{0,100}, in (?:gcn_norm|_{1,2}lift|_index_select|aggregate)",
    ),
    Signature(
        "edge_index",
        r"`MessagePassing\.propagate` only supports|Expected 'edge_index' to (?:be|have)",
        "edge_index must be a tensor of integers with the shape [2, num_edges].\n"
        "For a list of pairs, that is torch.tensor(pairs, dtype=torch.long).t().contiguous().",
        f"{GITHUB}/AI-nstein/hoppity/issues/15; {PYG}: torch_geometric/nn/conv/message_passing.py",
    ),
    Signature(
        "missing_library",
        r"\.so[.0-9]{0,20}: cannot open shared object file",
        hints.missing_library,
        f"{TORCH}/issues/3221; {GITHUB}/fireform-core/FireForm/issues/184; {GITHUB}/kuelumbus/rdkit-pypi/issues/71",
    ),
    Signature(
        "missing_compiler",
        r"'which', '[cg]\+\+'|nvcc was not found|Failed to find C compiler|No working C\+\+ compiler found"
        r"|CUDA_HOME environment variable is not set|Ninja is required to load",
        "The job compiles code, as torch.compile and extensions do, and its image lacks the tools.\n"
        "Use an NGC image or one whose tag has `devel`, or add g++, ninja and nvcc with `image: {build: .}`.",
        f"{GITHUB}/chemprop/chemprop/issues/704; {GITHUB}/NVIDIA/semantic-segmentation/issues/108",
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
