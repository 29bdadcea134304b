"""Failures of training in several processes."""

from launcher.diagnosis import hints
from launcher.diagnosis.signatures.signature import GITHUB, NCCL, TORCH, Signature

DISTRIBUTED = (
    Signature(
        "distributed_setup",
        r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set"
        r"|KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'|Default process group has not been initialized",
        "The script expects torch's process group, and none was set up.\n"
        "Set `torchrun: true`, even for one GPU, and call init_process_group before anything distributed.",
        f"{TORCH}: torch/distributed/rendezvous.py; {GITHUB}/hustvl/MIMDet/issues/28",
    ),
    Signature(
        "distributed_setup",
        r"error: unrecognized arguments: --local[-_]rank",
        "torch.distributed.launch passes the rank as an argument that the script does not take.\n"
        "Run the script with `torchrun: true` instead, and read the variable LOCAL_RANK.",
        f"{GITHUB}/huggingface/pytorch-image-models/issues/1728",
    ),
    Signature(
        "distributed_setup",
        r"host not found|Name or service not known|client socket has (?:failed to connect|timed out)",
        "A rank could not reach the first one at MASTER_ADDR.\n"
        "Take a fixed address out of the script and `env`, and set `torchrun: true`, which supplies one that works.",
        f"{GITHUB}/orca3/MiniAutoML/pull/16",
        within=r"torch/distributed/rendezvous\.py",
    ),
    Signature(
        "ddp_model_mismatch",
        r"DDP expects same model across all ranks",
        hints.ddp_model_mismatch,
        f"{GITHUB}/zhengchen1999/DAT/issues/29",
    ),
    Signature(
        "duplicate_gpu",
        r"Duplicate GPU detected|NCCL error|ncclInvalidUsage",
        hints.duplicate_gpu,
        f"{GITHUB}/Lightning-AI/pytorch-lightning/issues/4420",
        context="Duplicate GPU detected",
    ),
    Signature(
        "nccl_timeout",
        r"Watchdog caught collective operation timeout",
        hints.nccl_timeout,
        f"{TORCH}: the message of its NCCL watchdog",
    ),
    Signature(
        "nccl_error",
        r"NCCL [Ee]rror.{0,200}(?:unhandled (?:system|cuda) error|internal error|invalid usage)"
        r"|nccl(?:System|Internal|UnhandledCuda)Error",
        hints.nccl_error,
        f"{NCCL}/issues/1092; {TORCH}/issues/49095",
    ),
)
