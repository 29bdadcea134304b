"""The hints for a module that Python cannot find, and for a compiled extension of PyG's that does not work."""

import re
from collections.abc import Iterable

from launcher.diagnosis.evidence import Evidence
from launcher.job import PROJECT_DIR

# A hint repeats the name, so it must be a short identifier. With a dot, the package is there and only a part is not.
_NAME = r"[A-Za-z][A-Za-z0-9_]{0,29}|google\.protobuf"
MISSING = rf"(?m)(?:Error: No module named '({_NAME})'|python[0-9.]{{0,5}}: No module named ({_NAME})$)"
EXTENSION = "(?:torch[_-](?:scatter|sparse|cluster|spline[_-]conv)|pyg[_-]lib|libpyg)"

# Source: each project's page on pypi.org.
_PIP_NAMES = {
    "Bio": "biopython",
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "community": "python-louvain",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "distutils": "setuptools",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "git": "gitpython",
    "google.protobuf": "protobuf",
    "hydra": "hydra-core",
    "ot": "pot",
    "pkg_resources": '"setuptools<81"',
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "tdc": "pytdc",
    "tgb": "py-tgb",
    "torch_frame": "pytorch-frame",
    "umap": "umap-learn",
    "yaml": "pyyaml",
} | {
    name: name.replace("_", "-")
    for name in re.findall(
        r"\w+",
        "ase captum dgl e3nn einops gdown gensim h5py huggingface_hub igraph lightning lmdb matplotlib mlflow networkx "
        "numba numpy ogb omegaconf optuna pandas pymatgen pytorch_lightning rdkit scipy seaborn tabulate tensorboard "
        "tensorboardX torch_geometric torch_geometric_temporal torchmetrics tqdm transformers wandb yacs",
    )
}
# Strangers own most of these names on PyPI.
_OWN_CODE = re.compile(r"src|lib|core|common|train|main|(?:util|model|config|layer|script|tool|module)s?|data(?:set)?")
_PATH = (
    "set `workdir` or `env: {PYTHONPATH: /workspace/project}` so that Python finds it, and keep it in the code's folder"
)


def missing_module_hint(evidence: Evidence, text: str) -> str:
    """Say which package to add to `pip`, or how to make the project's own module importable."""
    name = "".join(re.findall(MISSING, text)[-1])
    found = f"Python finds no module `{name}`."
    if name == "torch":
        return f"{found} Choose an `image` that has torch, and run that image's own `python`."
    if (folder := _folder_with(name, evidence.code_files)) is not None:
        path = f"{PROJECT_DIR}/{folder}".rstrip("/")
        return (
            f"{found} It is your own, in {f'the folder `{folder}`' if folder else 'the top folder'} of the project.\n"
            f"Python looks only beside the script that it runs: add `env: {{PYTHONPATH: {path}}}` to the job file."
        )
    if name in _PIP_NAMES:
        return f"{found} Add `pip: [{_PIP_NAMES[name]}]` to the job file."
    if _OWN_CODE.fullmatch(name):
        return f"{found} It looks like your own code: {_PATH}."
    return (
        f"{found} If it is a package, add it to the job file by its name on PyPI, which may be `pip: [{name}]`.\n"
        f"If it is your own code, {_PATH}."
    )


def extension_hint(evidence: Evidence, text: str) -> str:
    """Name the extension that is missing or unfit, which `pip` installs for the image's torch and the cards."""
    name = re.findall(EXTENSION, text)[-1].replace("_", "-").replace("libpyg", "pyg-lib")
    return (
        f"PyG's extension {name} is missing, or was built for another torch, for another system or without CUDA.\n"
        f"Add `pip: [{name}]` to the job file, which installs one that fits the image's torch, and take any "
        "`pip install` of it out of the command."
    )


def _folder_with(name: str, files: Iterable[str]) -> str | None:
    """Return the folder nearest to the top that holds a module or package of that name."""
    found = (re.fullmatch(rf"(?:(.*?)/)??{re.escape(name)}(?:/.*)?\.py", file) for file in files if name in file)
    return min((each[1] or "" for each in found if each), key=lambda folder: (folder.count("/"), folder), default=None)
