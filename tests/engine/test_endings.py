"""A container records how its command ended, and leaves nothing in the host's RAM."""

import os
import signal
from pathlib import Path

import pytest

from tests.bench.images import BASH_IMAGE, NGC_IMAGE
from tests.bench.runs import HOLD, detach, kill_supervisor, release, running_container
from tests.bench.waiting import until

CHECKPOINTS = f"trap 'exit 0' TERM; trap 'touch saved' USR1; touch ready; {HOLD}"


def outcome(box, job_id):
    record = box.launch("wait", job_id, "--json").json
    return record["state"], record["exit_code"], record["diagnosis"] and record["diagnosis"]["cause"]


def unsupervised(box, image=NGC_IMAGE):
    (box.dir / "run.sh").write_text(CHECKPOINTS)
    job_id = detach(box, box.job(f"image: {image}\ncommand: [sh, run.sh]"))
    until((box.dir / "ready").exists)
    container = running_container(box)["Id"]
    kill_supervisor(box, job_id)
    return job_id, container


@pytest.mark.parametrize("afterwards", ["other events", "removal", "reboot"])
def test_a_job_that_ends_without_a_supervisor_has_succeeded_whatever_follows(own_box, afterwards):
    job_id, container = unsupervised(own_box)
    release(own_box)
    own_box.docker.wait(container)
    if afterwards == "other events":
        for number in range(300):  # The engine remembers 256.
            own_box.docker.tag(NGC_IMAGE, "other", str(number))
    elif afterwards == "removal":
        own_box.docker.remove_container(container)
    else:
        own_box.reboot()
    assert outcome(own_box, job_id) == ("succeeded", 0, None)


@pytest.mark.parametrize("image", [NGC_IMAGE, BASH_IMAGE])
def test_a_stop_that_nobody_watched_is_no_success(box, image):
    job_id, container = unsupervised(box, image)
    box.docker.stop(container)
    assert outcome(box, job_id) == ("failed", 143, "stopped_outside")


@pytest.mark.parametrize("image", [NGC_IMAGE, BASH_IMAGE])
def test_a_signal_that_asks_for_a_checkpoint_arrives_and_is_no_stop(box, image):
    job_id, container = unsupervised(box, image)
    box.docker.kill(container, int(signal.SIGUSR1))
    until((box.dir / "saved").exists)
    release(box)
    assert outcome(box, job_id) == ("succeeded", 0, None)


def test_the_command_gets_its_variables_and_signals_as_without_the_launcher(box):
    job = box.job(f"image: {BASH_IMAGE}\nentrypoint: []\nenv: {{a.b: c}}\ncommand: [grep, -ah, -e, SigIgn, -e, a.b=c]")
    seen = box.launch(job, "--", "/proc/self/status", "/proc/self/environ").stdout
    assert (int(seen.split()[1], 16) & 0b110, "a.b=c" in seen) == (0, True)


def test_what_a_killed_job_left_in_shared_memory_is_freed(box):
    name, host = f"/dev/shm/{box.root.name}", os.statvfs("/dev/shm")
    done = box.launch(box.job(f"command: echo x >{name}; stat -fc '%b' /dev/shm; kill -9 $$"))
    assert (done.returncode, done.stdout, os.path.exists(name)) == (137, f"{host.f_blocks}\n", False)
    box.launch(box.job(f"mounts: [/dev/shm:/dev/shm]\ncommand: echo x >{name}"))
    assert Path(name).read_text() == "x\n"
    os.unlink(name)
