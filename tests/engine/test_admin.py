"""Drains, usage, the site's longest time limit, and cancelling with a reason."""

import time

import pytest

from tests.bench import A100, OTHER_USER, until
from tests.bench.runs import HOLD, detach, history, queued, reaches, release, running_container


def drained(box):
    return [gpu["drained"] for gpu in box.launch("status", "--json").json["gpus"]]


def test_jobs_wait_for_a_drained_card_and_see_why(box):
    box.describe(gpus=[A100, A100])
    job = box.job(f"command: {HOLD}")
    running_container(box, first := detach(box, job, "--set", "gpus.ids=[0]"))
    said = box.launch("drain", "--reason", "new [b]driver").stderr
    assert "all GPUs are drained: new [b]driver" in said
    second = queued(box, detach(box, job, user=OTHER_USER))
    assert box.launch("status", user=OTHER_USER).stdout.count("drained: new [b]driver") == 3
    refused = box.launch(job, "--no-wait")
    assert (refused.returncode, "new [b]driver" in refused.stderr) == (75, True)
    box.launch("undrain", "1")
    reaches(box, second, "running", OTHER_USER)
    assert (drained(box), history(box).get(first).state) == ([True, False], "running")
    box.launch("undrain")
    assert (drained(box), list(box.root.glob("*drains*"))) == ([False, False], [])


def test_a_card_is_kept_for_one_user_until_the_drain_ends_by_itself(box):
    box.describe(gpus=[A100])
    job = box.job("command: 'true'")
    box.launch("drain", "0", "--for", str(OTHER_USER))
    ours = queued(box, detach(box, job))
    assert box.launch(job, "--no-wait", user=OTHER_USER).returncode == 0
    (drain,) = box.launch("drain", "0", "--for", str(OTHER_USER), "--until", "3s", "--json").json
    assert reaches(box, ours, "succeeded").started_at >= drain["until"]


@pytest.mark.parametrize(
    ("words", "user", "code", "said"),
    [
        ([], OTHER_USER, 69, "write access"),
        (["7"], None, 2, "no GPU 7"),
        (["--for", "no such user"], None, 2, "no user"),
        (["--for", ""], None, 2, "no user"),
        (["--until", "2001-01-01"], None, 2, "in the past"),
        (["--until", "teatime"], None, 2, "not a duration"),
    ],
)
def test_a_drain_that_cannot_be_is_refused(box, words, user, code, said):
    result = box.launch("drain", *words, user=user)
    assert (result.returncode, said in result.stderr, any(drained(box))) == (code, True, False), result.stderr


def test_drains_of_one_card_and_of_all_keep_their_meaning(box):
    box.launch("drain"), box.launch("drain", "0", "--reason", "fan")
    assert "replaces the earlier drain (drained: fan)" in box.launch("drain", "0", "--for", "root").stderr
    box.launch("undrain", "1")
    drains = [gpu["drain"] and gpu["drain"]["for_user"] for gpu in box.launch("status", "--json").json["gpus"]]
    assert (drains[0], drained(box)) == ("root", [True, False, True, True])


def test_an_update_is_judged_by_the_sites_present_rules(box):
    box.config.write_text("gpus_per_user: 1")
    box.launch("drain")
    job = queued(box, detach(box, box.job("command: 'true'")))
    assert box.launch("update", job, "--set", "gpus=2").returncode == 78
    box.config.write_text("{}")
    assert box.launch("update", job, "--set", "gpus=2").returncode == 0
    box.launch("undrain")
    assert len(reaches(box, job, "succeeded").gpus) == 2


def test_all_cards_can_be_drained_while_the_driver_hangs(box):
    with box.hung_driver():
        assert box.launch("drain", timeout=20).returncode == 0
    assert all(drained(box))


def test_usage_covers_every_user_and_tells_idle_time(box):
    assert box.launch("usage", "--json").json == []
    began = time.time()
    ids = {
        None: detach(box, box.job("command: gpu-alloc 100; gpu-work heavy 5\ngpus: 2", "busy.yaml")),
        OTHER_USER: detach(box, box.job("command: sleep 5\ngpus: {memory: 10GiB}", "idle.yaml"), user=OTHER_USER),
    }
    records = [box.launch("wait", run_id, "--json", user=user).json for user, run_id in ids.items()]
    hours = [(each["finished_at"] - each["started_at"]) / 3600 for each in records]
    busy, idle = box.launch("usage", "--json", user=OTHER_USER).json
    assert [(each["user"], each["jobs"]) for each in (busy, idle)] == [("root", 1), (str(OTHER_USER), 1)]
    assert [busy["gpu_hours"], idle["gpu_hours"]] == pytest.approx([2 * hours[0], hours[1] / 4], rel=0.5)
    assert busy["idle_gpu_hours"] < busy["gpu_hours"] / 4
    assert idle["idle_gpu_hours"] > idle["gpu_hours"] / 4
    assert busy["since"] >= began
    assert "when this host's data begin" in box.launch("usage").stderr
    assert box.launch("usage", "--since", "2999-01-01", "--json").json == []


def test_the_sites_longest_time_limit_holds_for_new_jobs_and_for_updates(box):
    box.config.write_text("max_timeout: 1h")
    box.launch("drain")
    job = box.job("command: 'true'")
    waiting = queued(box, detach(box, job))
    assert history(box).get(waiting).job.timeout == 3600
    for words in ([job], ["update", waiting]):
        for limit in ("2h", "0"):
            result = box.launch(*words, "--set", f"timeout={limit}")
            assert (result.returncode, "max_timeout is 1h" in result.stderr) == (78, True), result.stderr


def test_the_owner_learns_why_a_job_was_cancelled(box):
    box.describe(gpus=[A100])
    job = box.job(f"command: {HOLD}")
    running_container(box, first := detach(box, job, user=OTHER_USER))
    second = queued(box, detach(box, job, user=OTHER_USER))
    assert box.launch("cancel", second, first, "--any-user", "--reason", "the room is on fire").returncode == 0
    for run_id in (first, second):
        assert reaches(box, run_id, "cancelled", OTHER_USER).warnings == ("cancelled by root: the room is on fire",)
    release(box)
    until(lambda: not list((box.root / "tmp/pyg-launch/cancel").iterdir()))
