"""Judges each GPU against an image, and says what to change where the answer is no."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from launcher.compat.needs import Needs, needs_of, release_needs, stated_requirements
from launcher.compat.releases import RELEASES
from launcher.compat.rules import RuleResult, check_driver, check_generation, check_requirements
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, Host
from launcher.values import replace


class GpuVerdict(Struct, frozen=True):
    """Whether an image can use one GPU, and why."""

    gpu: Gpu
    ok: bool
    reason: str
    hint: str = ""
    warning: str | None = None
    """Matters only to a job that gets this card, and names it."""
    checked: bool = True
    """False where the image's needs are not known."""


class Verdict(Struct, frozen=True):
    """Whether an image can use each of a host's GPUs."""

    gpus: tuple[GpuVerdict, ...]
    warnings: tuple[str, ...] = ()
    """About the host or the image as a whole."""
    image: str = "the image"

    @property
    def usable(self) -> tuple[Gpu, ...]:
        """The GPUs that the image can use."""
        return tuple(verdict.gpu for verdict in self.gpus if verdict.ok)

    def overridden(self) -> "Verdict":
        """Apply --skip-compat: refused cards become usable, with a warning. Broken ones stay out."""
        cards = [
            each
            if each.ok or each.gpu.fault
            else replace(each, ok=True, warning=f"--skip-compat: {each.gpu}: {each.reason}")
            for each in self.gpus
        ]
        return replace(self, gpus=tuple(cards))

    def refusal(self) -> LaunchError:
        """Build the error for a host with no usable GPU. Cards of one model and reason share a line."""
        if not self.gpus:
            hint = "Run it on a machine with a GPU, or give the job `gpus: 0`. Where NVIDIA's driver is installed, "
            hint += "a card may have failed, so `cpu_fallback` applies only without one."
            return LaunchError(Exit.UNFIT, "no_gpu", "This host has no NVIDIA GPU.", hint)
        refused = [verdict for verdict in self.gpus if not verdict.ok]
        alike: dict[tuple[str, str], list[str]] = {}
        for verdict in refused:
            alike.setdefault((verdict.gpu.name, verdict.reason), []).append(verdict.gpu.number)
        lines = [f"  GPU {', '.join(numbers)} ({name}): {why}" for (name, why), numbers in alike.items()]
        hints = list(dict.fromkeys(verdict.hint for verdict in refused))
        if not all(verdict.gpu.fault for verdict in refused):
            hints.append("--skip-compat tries it anyway.")
        message = "\n".join([f"No GPU of this host can run {self.image}:", *lines])
        return LaunchError(Exit.UNFIT, "incompatible", message, "\n".join(hints))


def judge(image: str, image_env: Mapping[str, str] | None, host: Host) -> Verdict:
    """Judge an image on every GPU of the host.

    `image_env` is None before the pull. What cannot be known is a warning, never a refusal.
    """
    needs = needs_of(image, image_env or {})
    requirements = stated_requirements(image_env or {})
    gpus = tuple(_judge_gpu(needs, requirements, host, gpu) for gpu in host.gpus)
    warnings = list(_host_warnings(needs, host))
    if host.gpus and image_env is not None and needs.cuda is None and not requirements:
        warnings.append(f"{image} states no CUDA version, so its fit to the driver is not checked")
    return Verdict(gpus, tuple(warnings), image)


def _judge_gpu(needs: Needs, requirements: Mapping[str, str], host: Host, gpu: Gpu) -> GpuVerdict:
    if gpu.fault:
        return GpuVerdict(gpu, False, gpu.fault, "`nvidia-smi -q` and `dmesg` say more.")
    generation, driver = check_generation(needs, gpu), check_driver(needs, host, gpu)
    stated = check_requirements(requirements, host, gpu)
    if refusal := generation.refusal or driver.refusal or stated.refusal:
        hint = _remedy(needs, host, gpu)
        if stated.refusal:
            hint += "\nThe engine may enforce the image's conditions too, unless NVIDIA_DISABLE_REQUIRE=1."
        return GpuVerdict(gpu, False, refusal, hint)
    checked = bool(driver.means or needs.cuda or requirements)
    if driver.means:
        reason = f"runs by {driver.means}"
    else:
        reason = "runs" if checked else "not checked: the image's needs are not known"
    doubts = "; ".join(result.doubt for result in (generation, driver, stated) if result.doubt)
    return GpuVerdict(gpu, True, reason, warning=f"{gpu}: {doubts}" if doubts else None, checked=checked)


def _remedy(needs: Needs, host: Host, gpu: Gpu) -> str:
    """Build the hint for a refused GPU: another release, a newer driver, or both."""
    releases = [release_needs(release.tag) for release in RELEASES if release.tag != needs.month]
    releases.sort(key=lambda other: _distance(other, needs))
    built = [other for other in releases if gpu.capability is None or _certain(check_generation(other, gpu))]
    working = next((other for other in built if _certain(check_driver(other, host, gpu))), None)

    ways = []
    if working:
        ways.append(f"use `image: {working.month}`, which runs here{_by(working, host, gpu)}")
    if not check_generation(needs, gpu).refusal:
        driver_is_old = check_driver(needs, host, gpu) != RuleResult()
        ways.append(f"install {_driver(needs)}" if driver_is_old else "find a host that the image accepts")
    elif built and not working:
        ways.append(f"use `image: {built[0].month}`, built for this GPU, and install {_driver(built[0])}")
    if not ways:
        return f"No NGC PyG release has kernels for the {gpu.name}: use a newer GPU, or `gpus: 0`."
    remedy = ", or ".join(ways)
    return f"{remedy[0].upper()}{remedy[1:]}."


def _by(needs: Needs, host: Host, gpu: Gpu) -> str:
    means = check_driver(needs, host, gpu).means
    return f" by {means}" if means else f" (it needs {_driver(needs)})"


def _certain(result: RuleResult) -> bool:
    return not (result.refusal or result.doubt)


def _driver(needs: Needs) -> str:
    return f"driver {needs.drivers.branch} or later" if needs.drivers else "a newer driver"


def _distance(release: Needs, wanted: Needs) -> int:
    """In months between releases; for an image from outside NGC, in versions of CUDA."""
    if release.month and wanted.month:
        return abs(_months(release.month) - _months(wanted.month))
    ours, theirs = release.cuda or (0, 0), wanted.cuda or (0, 0)
    return abs((ours[0] - theirs[0]) * 10 + ours[1] - theirs[1])


def _months(tag: str) -> int:
    return int(tag[:2]) * 12 + int(tag[3:])


def _host_warnings(needs: Needs, host: Host) -> Iterator[str]:
    if needs.month and host.machine in ("aarch64", "arm64"):
        yield "on Arm, PyG's `gdc` has numerical errors (a known issue in NVIDIA's notes for 23.11)"
    if host.wsl and host.gpus:
        yield "WSL 2 cannot hide GPUs from a container: only CUDA_VISIBLE_DEVICES keeps a job on its own"
