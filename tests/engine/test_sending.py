"""Jobs on their way to a host and back, over a real ssh."""

import os
import signal
from contextlib import closing

import pytest

from tests.bench import until
from tests.bench.runs import read_until
from tests.bench.ssh import Laptop


@pytest.fixture
def laptop(engine):
    with closing(Laptop(engine, names=["a"])) as laptop:
        yield laptop


def test_a_tail_loses_nothing_in_a_break_and_later_jobs_are_led_to_the_host(laptop):
    a = laptop.hosts["a"]
    job = laptop.launch("--host", "a", "--gpus", "0", "--output", "~/out", "--json", "--", "seq", "20000").json
    assert job["output_dir"] == f"{a.home}/out"
    a.link.cut_after("down", 200_000)
    assert laptop.launch("logs", job["id"], "--tail", "19000").stdout.split() == list(map(str, range(1001, 20001)))
    assert a.link.logins == 2
    assert "Add --host a" in laptop.launch("--after", job["id"], "--", "true").stderr


def test_ctrl_c_without_a_link_says_that_the_job_goes_on(laptop):
    link = laptop.hosts["a"].link
    viewer = laptop.start("--host", "a", "--gpus", "0", "--", "sh", "-c", "echo began; sleep 600")
    read_until(viewer.stdout, "began\n")
    link.close()
    read_until(viewer.stderr, "Trying again")
    os.killpg(viewer.pid, signal.SIGINT)
    assert "The job goes on. `launch cancel " in viewer.communicate(timeout=60)[1]


def test_ctrl_c_in_the_submission_leaves_no_job_running(laptop):
    a = laptop.hosts["a"]
    viewer = laptop.start("--host", "a", "--gpus", "0", "--", "sleep", "600")
    until(lambda: list(a.home.glob("state/runs/*")))
    os.killpg(viewer.pid, signal.SIGINT)
    assert viewer.wait(60) == 130
    assert [job["state"] for job in a.own("history", "--json").json] == ["cancelled"]


def test_a_rerun_gets_a_secret_that_it_names_anew(laptop):
    first = laptop.launch("--host", "a", "--gpus", "0", "--json", "--", "echo ${#NEW}").json
    assert laptop.launch("rerun", first["id"], "--set", "secrets=NEW", env={"NEW": "12345678"}).stdout == "8\n"
