"""What the keys of other tools are called in a job file. A key that is not here gets a guess only by its spelling.

Most are from Compose, `docker run`, Kubernetes, sbatch, pyxis, SkyPilot, dstack, Ray, GitHub Actions and GitLab CI.
"""

import re

from launcher.spelling import closest

_KEYS_BY_ANSWER = {
    "Did you mean `command`? Several steps go into one string, joined with &&.": (
        "commands run steps script wrap cmd program executable"
    ),
    "Arguments are a part of `command`, or follow `launch job.yaml --`.": "args arguments",
    "Did you mean `mounts`? Write it like mounts: [./data:/data:ro].": (
        "volumes volumes_from configs volume v mount file_mounts files volumeMounts hostPath container-mounts bind "
        "binds bind_mounts"
    ),
    "Did you mean `env`?": "environment envs e variables env_vars",
    "Did you mean `env_file`?": "envFrom dotenv",
    "Set variables with `env`, and take them from your environment with `secrets`.": "export",
    "Ask for resources with `gpus`, `cpus` and `ram` at the top level, like gpus: {count: 2, memory: 10GiB}.": (
        "resources deploy limits requests instance_type"
    ),
    "Did you mean `gpus`? It takes a count, or a mapping like {count: 2, model: A100}.": (
        "accelerators gres gpus-per-node gpus-per-task nvidia.com/gpu num_gpus n_gpus gpu_count runtime nv"
    ),
    "Did you mean `gpus.ids`?": "device_ids gpu_ids cuda_visible_devices",
    "Did you mean `gpus.memory`?": "gpu-memory gpu_mem vram",
    "Did you mean `gpus.model`?": "accelerator_type gpu_type gpu_model",
    "Did you mean `gpus.memory`? That is the card's memory; the host's is `ram`.": "memory",
    "Did you mean `ram`? It is for the whole job, and allows no swap.": (
        "mem_limit mem_reservation memswap_limit mem mem-per-cpu mem-per-gpu memory-swap"
    ),
    "Did you mean `cpus`? It takes a number of cores.": (
        "cpus-per-task cpus-per-gpu mincpus cpu_count cpuset cpu_shares cpu_quota cpuset-cpus num_cpus cores threads"
    ),
    "Packages go under `pip`, like pip: [ogb], and the download of a dataset under `prepare`.": (
        "setup before_script install initContainers"
    ),
    "Python comes with the `image`. Add packages with `pip`, or build an image with image: {build: .}.": (
        "conda conda_env python_env python nvcc channels module modules"
    ),
    "Did you mean `pip`?": "dependencies requirements packages python_packages",
    "Write image: {build: DIR}, with `dockerfile` and `args` beside `build`.": "build dockerfile context",
    "Did you mean `image`?": "container image_id container-image docker_env docker_image",
    "Did you mean `timeout`? It takes a unit, like 90m or 12:30:00.": (
        "time time_limit walltime max_duration timeout-minutes activeDeadlineSeconds"
    ),
    "Did you mean `idle_timeout`?": "idle_duration inactivity_duration utilization_policy autostop",
    "Did you mean `stop_grace`? It is the time from SIGTERM to SIGKILL.": (
        "stop_grace_period stop_signal stop-timeout terminationGracePeriodSeconds stop_duration signal"
    ),
    "Did you mean `retries`? It takes a number of further attempts.": (
        "restart retry backoffLimit restartPolicy requeue job_recovery max_retries max_restarts"
    ),
    "Did you mean `workdir`?": "working_dir working-directory chdir container-workdir w cwd",
    "Did you mean `code`? It names the folder that the job gets.": "repos repo source_dir",
    "Did you mean `name`?": "container_name job-name run-name",
    "Did you mean `sweep`? Write it like sweep: {lr: [0.1, 0.01], seed: {from: 0, to: 9}}.": (
        "strategy matrix array parameters hyperparameters completions"
    ),
    "Did you mean `parallel`?": "max-parallel parallelism",
    "Did you mean `nodes`?": "num_nodes nnodes",
    "For a process on each GPU, write `torchrun: true`, or on Slurm slurm: {tasks: per-gpu}.": (
        "ntasks ntasks-per-node nproc_per_node"
    ),
    "Did you mean `slurm.partition`?": "queue",
    "Did you mean `priority`? A higher one goes first.": "nice priorityClassName",
    "Did you mean `preemptible`?": "use_spot spot_policy",
    "Did you mean `network`?": "network_mode networks net hostNetwork",
    "Did you mean `ipc`?": "hostIPC",
    "Did you mean `shm_size`?": "shm",
    "Did you mean `ports`?": "expose publish p containerPort",
    "Did you mean `user`? By default the job runs as you, with your groups.": "runAsUser group_add u uid gid",
    "A job is never privileged. Name what it needs with `cap_add` and `devices`.": (
        "privileged security_opt device_cgroup_rules securityContext capabilities"
    ),
    "Did you mean `notify`? It takes a command that runs when the job ends.": "mail-user mail-type",
    "Order jobs on the command line: `launch job.yaml --after ID`.": "depends_on after dependency needs",
    "`launch logs` has what a job prints. Its files go to /workspace/output, which `--output` places on the host.": (
        "output error logging outputs artifacts"
    ),
    "A job has no terminal; `launch -i` or `launch shell` gives you one.": "tty stdin_open interactive it ide",
    "Detach on the command line: `launch job.yaml --detach`.": "detach d",
    "A job runs on this host, or with `--on slurm` on a cluster. Choose cards with `gpus`.": (
        "runs-on cloud infra region zone backends regions fleets nodeSelector affinity tolerations nodelist"
    ),
    "A job file describes one container, with `image`, `command` and `gpus` at the top level.": (
        "services jobs on apiVersion kind metadata spec containers template"
    ),
    "Drop it: a job needs no such key.": (
        "version init labels hostname healthcheck platform pull_policy profiles cap_drop rm type imagePullPolicy "
        "namespace disk_size gpus.driver gpus.capabilities gpus.vendor"
    ),
    # Keys inside ours.
    "Did you mean `memory`?": "gpus.mem gpus.vram gpus.size",
    "Did you mean `model`?": "gpus.name gpus.type",
    "Did you mean `ids`?": "gpus.device_ids gpus.device gpus.devices",
    "Did you mean `build`?": "image.context",
    "Did you mean `source`?": "mounts.src mounts.hostPath mounts.instance_path",
    "Did you mean `target`?": "mounts.dst mounts.destination mounts.mountPath mounts.path",
}


def _plain(key: str) -> str:
    """Return a key without what differs between `--job-name`, `job_name` and `jobName`."""
    return re.sub(r"[-_ ]", "", key.lower())


ANSWER_FOR = {_plain(key): answer for answer, keys in _KEYS_BY_ANSWER.items() for key in keys.split()}


def answer_for(key: str, or_misspelt: bool = False) -> str | None:
    """Say what to write for a key of another tool, if it is a known one. A key inside another has a dotted name."""
    outer, _, inner = key.partition(".")
    # sbatch's options are often all put under `slurm`, though most are keys of the job itself.
    name = _plain(inner if outer == "slurm" else key)
    if or_misspelt and "." not in name:
        name = closest(name, [known for known in ANSWER_FOR if len(known) > 4 and "." not in known]) or name
    answer = ANSWER_FOR.get(name)
    return f"{answer} That goes at the top level, not under `slurm`." if answer and outer == "slurm" else answer
