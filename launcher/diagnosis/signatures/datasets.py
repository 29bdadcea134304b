"""Failures to download a dataset or to read it."""

from launcher.diagnosis import hints
from launcher.diagnosis.signatures.signature import GITHUB, OGB, PYG, Signature

_DOWNLOADING = r", in (?:\w{0,40}download\w{0,40}|urlretrieve)\b"
_DATASET_CODE = (
    r"/ogb/|/torch_geometric/(?:datasets|io)/|/torch_geometric/data/(?:extract|in_memory_dataset)\.py|, in _?process\b"
)
# 408 and 429 ask the client to come back later.
_REFUSAL = r"4(?!08|29)[0-9]{2}"

DATASETS = (
    Signature(
        "login_needed",
        r"GatedRepoError|LocalTokenNotFoundError|You are trying to access a gated repo",
        "Hugging Face wants a login, and the job does not see the one in your home folder.\n"
        "Export HF_TOKEN, of an account that has access, and add `secrets: [HF_TOKEN]`.",
        f"{GITHUB}/huggingface/huggingface_hub: src/huggingface_hub/errors.py",
    ),
    Signature(
        "download_refused",
        rf"HTTP Error {_REFUSAL}\b|\b{_REFUSAL} Client Error|ClientResponseError: {_REFUSAL}\b",
        hints.download_refused,
        f"{PYG}/issues/1794",
        within=rf"{_DOWNLOADING}|, in urlopen\b|/fsspec/|{_DATASET_CODE}",
    ),
    Signature(
        "download_refused",
        rf"(?m)^[0-9: -]{{0,24}}ERROR {_REFUSAL}: |^curl: \(22\) The requested URL returned error: {_REFUSAL}"
        rf"|Tunnel connection failed: {_REFUSAL}",
        hints.download_refused,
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
        hints.dataset_download,
        f"{PYG}: torch_geometric/data/download.py; {OGB}: ogb/utils/url.py",
    ),
    Signature(
        "dataset_download",
        r"ClientConnector\w{0,20}Error|FSTimeoutError|HTTPError|ClientResponseError|IncompleteRead|Connection(?:Reset)?Error"
        r"|FileNotFoundError: https?://",
        hints.dataset_download,
        f"{PYG}: torch_geometric/io/fs.py",
        within=_DOWNLOADING,
    ),
    Signature(
        "dataset_download",
        r"EOFError: EOF when reading a line",
        hints.dataset_download,
        f"{OGB}: ogb/utils/url.py",
        context=r"decide_download|Will you proceed",
    ),
    Signature(
        "dataset_outdated",
        r"EOFError: EOF when reading a line",
        "OGB asks whether to update a dataset whose folder lacks this version's RELEASE_v*.txt. Do not answer yes: "
        "that deletes the folder.\n"
        "To keep it, answer with `echo n | python ...`. For the new version, move the folder away first.",
        f"{OGB}: ogb/nodeproppred/dataset_pyg.py",
        context="Will you update the dataset",
    ),
    Signature(
        "dataset_corrupt",
        r"BadZipFile|Compressed file ended before|pickle data was truncated|EOFError: Ran out of input"
        r"|Invalid Magic Number|failed finding central directory|BadGzipFile|tarfile\.ReadError|invalid load key",
        hints.dataset_corrupt,
        f"{OGB}/issues/459; {OGB}/issues/495; {PYG}: torch_geometric/data/download.py",
        within=_DATASET_CODE,
    ),
    Signature(
        "dataset_outdated",
        r"object was created by an older version of PyG",
        hints.dataset_outdated,
        f"{PYG}/issues/3868",
    ),
    Signature(
        "dataset_outdated",
        r"No module named 'torch_geometric\.|Can't get attribute '\w{1,60}' on <module 'torch_geometric\.",
        hints.dataset_outdated,
        f"{GITHUB}/twitter-research/graph-neural-pde/issues/8",
        within=r"torch/serialization\.py",
    ),
)
