"""From a laptop, over links with a round trip of 50 ms. The laptop and all its hosts share this machine's cores."""

import time
from contextlib import closing
from itertools import count
from statistics import median

from benchmarks.figures import Figure, duration, interleaved, ratio
from benchmarks.stage import LAUNCH, Stage, TrialError
from benchmarks.startup import git_project
from tests.bench import Engine
from tests.bench.ssh import Laptop

_HOSTS = "abcdef"


class _Laptop(Laptop, Stage):
    pass


def measure(quick: bool) -> list[Figure]:
    with closing(_Laptop(Engine(), _HOSTS, round_trip_s=0.05)) as laptop:
        return [*_submission(laptop, 2 if quick else 15), *_listings(laptop, 1 if quick else 7)]


def _submission(laptop: _Laptop, rounds: int) -> list[Figure]:
    job, host, edits, sent = git_project(laptop, "project"), laptop.hosts["a"], count(), []

    def after_an_edit() -> float:
        with open(job.with_name("package0") / "module0.py", "a") as module:
            module.write(f"x = {next(edits)}\n")
        before, seconds = host.link.passed["up"], laptop.timed(LAUNCH, job, "--host", "a")
        sent.append(host.link.passed["up"] - before)
        return seconds

    def with_a_new_login() -> float:
        host.link.cut()
        return after_an_edit()

    def on_the_host() -> float:
        began = time.perf_counter()
        if (result := host.own(host.project / job.name)).returncode:
            raise TrialError(result.stderr)
        return time.perf_counter() - began

    *ours, theirs = interleaved(rounds, after_an_edit, with_a_new_login, on_the_host)
    names = "a second submission after a one-line edit", "the same, with a new login"
    figures = []
    for name, samples in zip(names, ours, strict=True):
        more = median(samples) - median(theirs)
        figures.append(
            Figure(name, duration(samples), f"on the host: {duration(theirs)}", f"{more:.2f} s more", "1 s", more <= 1)
        )
    return [
        *figures,
        Figure("what that sends", f"{median(sent[1:]) / 1000:.0f} kB", f"the first: {sent[0] / 1000:.0f} kB", ""),
    ]


def _listings(laptop: _Laptop, rounds: int) -> list[Figure]:
    def status(hosts: str) -> float:
        laptop.config.write_text(f"hosts: [{', '.join(hosts)}]")
        return laptop.timed(LAUNCH, "status")

    one, six = interleaved(rounds, lambda: status("a"), lambda: status(_HOSTS))
    dead = laptop.hosts["b"].link
    dead.is_silent = True
    dead.cut()
    (with_dead,) = interleaved(rounds, lambda: status("ab"), warm_up=False)
    more = median(with_dead) - median(one)
    return [
        ratio("`status` over six hosts", six, "over one", one, at_most=1.5),
        Figure(
            "`status` with a dead host",
            duration(with_dead),
            f"without: {duration(one)}",
            f"{more:.1f} s more",
            "3 s",
            more <= 3,
        ),
    ]
