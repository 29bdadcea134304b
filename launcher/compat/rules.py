"""The three questions asked of each GPU: its generation, its driver, and the image's own conditions."""

from collections.abc import Mapping

from msgspec import Struct

from launcher.compat.needs import Needs, is_met
from launcher.compat.releases import (
    CUDA_DRIVERS,
    FIRST_CUDA,
    LOWEST_CAPABILITY,
    MINOR_VERSION_DRIVER,
    Drivers,
    Version,
    dotted,
    parse_version,
)
from launcher.host import Gpu, Host


class RuleResult(Struct, frozen=True):
    """The result of one rule for one GPU: a refusal, a doubt, or neither."""

    refusal: str | None = None
    doubt: str | None = None
    means: str | None = None
    """How it runs, where that is not the ordinary way."""


def check_generation(needs: Needs, gpu: Gpu) -> RuleResult:
    """Check that the image has kernels for the GPU's compute capability."""
    if needs.cuda is None:
        return RuleResult()
    if gpu.capability is None:
        return RuleResult(doubt="its compute capability is not known, so the image may have no kernels for it")
    found, major = f"compute capability {dotted(gpu.capability)}", gpu.capability[0]
    lowest = needs.kernels.lowest if needs.kernels else LOWEST_CAPABILITY.get(needs.cuda[0])
    if lowest and gpu.capability < lowest:
        return RuleResult(f"{found} is too old; the image needs {dotted(lowest)} or later")
    if needs.kernels and (highest := needs.kernels.highest_major) and major > highest:
        return RuleResult(f"the image has no kernels for {found}; they end at {highest}.x")
    if (first := FIRST_CUDA.get(major)) is None and major > max(FIRST_CUDA):
        return RuleResult(doubt=f"{found} is newer than any that the launcher knows")
    if first and needs.cuda < first:
        return RuleResult(doubt=f"kernels for {found} take CUDA {dotted(first)}; the image has {_cuda(needs)}")
    return RuleResult()


def check_driver(needs: Needs, host: Host, gpu: Gpu) -> RuleResult:
    """Check that the host's driver can run the image's CUDA on this GPU."""
    if needs.cuda is None:
        return RuleResult()
    driver, drivers = parse_version(host.driver), needs.drivers
    if driver is None or drivers is None:
        if host.cuda and host.cuda >= needs.cuda:
            return RuleResult()
        return RuleResult(doubt=f"it is not known whether driver {host.driver} runs {_cuda(needs)}")
    if driver[0] >= drivers.branch:
        return RuleResult()

    # A card of which nothing is known may well be a data-centre card.
    forward = gpu.data_centre or (gpu.capability is None and gpu.brand is None)
    first = _first_of_branch(drivers, driver)
    if forward and first and driver >= first:
        return RuleResult(means="forward compatibility", doubt=_forward_doubt(needs, driver, gpu))
    short = f"driver {host.driver} is older than the {drivers.branch} that {_cuda(needs)} comes with"
    floor = MINOR_VERSION_DRIVER.get(needs.cuda[0])
    if floor and driver >= floor and not needs.exact:
        doubt = f"{short}; most programs run, but kernels that are compiled at run time may not"
        return RuleResult(means="minor-version compatibility", doubt=doubt)
    if forward and drivers.forward is None and _may_be_forward(needs.cuda, driver):
        doubt = f"{short}, and it is not known whether forward compatibility covers R{driver[0]}"
        return RuleResult(means="forward compatibility, if at all", doubt=doubt)
    return RuleResult(f"driver {host.driver} is too old: {_driver_needed(drivers, driver, forward)}")


def check_requirements(requirements: Mapping[str, str], host: Host, gpu: Gpu) -> RuleResult:
    """Check the conditions that the image states in NVIDIA_REQUIRE_*."""
    answers = {name: is_met(value, host, gpu) for name, value in requirements.items()}
    for name, met in answers.items():
        if met is False:
            # The first alternative is the ordinary way; up to fifty more spell out forward compatibility.
            wanted = requirements[name].split()[0][:60]
            cuda = f" (CUDA {dotted(host.cuda)})" if host.cuda else ""
            return RuleResult(f"the image's {name} asks for {wanted!r}; not so here, on {host.driver}{cuda}")
    if unknown := [name for name, met in answers.items() if met is None]:
        return RuleResult(doubt=f"it is not known whether it meets the image's {', '.join(unknown)}")
    return RuleResult()


def _cuda(needs: Needs) -> str:
    return f"CUDA {dotted(needs.cuda or ())}"


def _first_of_branch(drivers: Drivers, driver: Version) -> Version | None:
    return next((first for first in drivers.forward or () if first[0] == driver[0]), None)


def _may_be_forward(cuda: Version, driver: Version) -> bool:
    """An old branch that an earlier CUDA has dropped does not come back."""
    earlier = [row.forward for version, row in CUDA_DRIVERS.items() if version < cuda and row.forward]
    return not earlier or driver >= min(earlier[-1])


def _forward_doubt(needs: Needs, driver: Version, gpu: Gpu) -> str | None:
    if not gpu.data_centre:
        return f"R{driver[0]} will do only if this is a data-centre GPU, which is not known"
    if needs.month is None:
        return f"R{driver[0]} will do only if the image has NVIDIA's cuda-compat package"
    of_cuda = CUDA_DRIVERS.get(needs.cuda or ())
    if of_cuda and not _first_of_branch(of_cuda, driver):
        return (
            f"the notes of {needs.month} accept R{driver[0]}, but NVIDIA does not list that branch for its "
            f"{_cuda(needs)}; `launch doctor --probe` tries it"
        )
    return None


def _driver_needed(drivers: Drivers, driver: Version, data_centre: bool) -> str:
    needed = f"the image needs {drivers.branch} or later"
    first = _first_of_branch(drivers, driver)
    if not data_centre:
        return f"{needed}, and forward compatibility is for data-centre GPUs only" if first else needed
    if first:
        return f"R{driver[0]} needs {dotted(first)} or later"
    return f"R{driver[0]} is not forward-compatible, and {needed}"
