"""The site's new limits reach the jobs that wait."""

from tests.bench.runs import HOLD, detach, queued, release


def test_a_max_timeout_that_is_set_while_a_job_waits_applies_to_it(box):
    detach(box, box.job(f"gpus: all\ncommand: {HOLD}"))
    waiter = queued(box, detach(box, box.job("command: sleep 100")))
    box.config.write_text("max_timeout: 1s")
    release(box)
    record = box.launch("wait", waiter, "--json").json
    assert (record["state"], record["job"]["timeout"]) == ("timed_out", 1)


def test_a_waiting_job_that_alone_exceeds_a_lowered_quota_ends(box):
    detach(box, box.job(f"gpus: all\ncommand: {HOLD}"))
    waiter = queued(box, detach(box, box.job("gpus: 3\ncommand: 'true'")))
    box.config.write_text("gpus_per_user: 2")
    done = box.launch("wait", waiter, timeout=40)
    assert (done.returncode, "the site allows each user 2" in done.stderr) == (78, True)
