"""A search over a script that knows nothing of the launcher."""

import shlex

from tests.bench import until
from tests.bench.runs import HOLD, detach, history, kill_supervisor, release

SEARCH = """
    name: tune
    gpus: 0
    parallel: 1
    command: [sh, train.sh, '${{ x }}', '${{ seed }}']
    sweep: {x: {min: 1, max: 1000, integer: true}, seed: [0]}
    metrics: {epoch: 'Epoch: {number}', val: 'Val: {number}'}
    objective: {max: val}
    search: tpe
"""
REPORT = "for epoch in 1 2 3; do echo Epoch: $epoch Val: $(($1 * epoch + $2)); done"


def job(box, samples, script=REPORT):
    box.job(script, "train.sh")
    return box.job(f"{SEARCH}    samples: {samples}")


def holding_in(*numbers):
    return f"case $LAUNCH_JOB_ID in {'|'.join(f'*-{each}' for each in numbers)}) {HOLD};; esac; {REPORT}"


def printed_what_their_records_say(runs):
    return all(
        run["metrics"]["val"] == 3 * int(run["parameters"]["x"]) + int(run["parameters"]["seed"]) for run in runs
    )


def test_each_model_gets_its_best_and_the_printed_command_repeats_those(box):
    result = box.launch(job(box, 2), "--set", "sweep.seed=[0, 2]", "--set", "sweep.model=[a, b]", "--set", "parallel=3")
    assert result.returncode == 0, result.stderr
    search = box.launch("show", "tune", "--json").json
    assert printed_what_their_records_say(search["runs"])
    draws = [run["parameters"]["x"] for run in search["runs"]]
    assert draws[0::2] == draws[1::2]
    top = max(draws, key=int)
    assert f"best: model=a x={top}: val={3 * int(top) + 1} epoch=3, the mean of 2 seeds" in result.stderr

    command = shlex.split(result.stderr.partition("to repeat it: ")[2].splitlines()[0])
    assert command == ["launch", "rerun", search["id"], "--best-per", "model"]
    again = box.launch(*command[1:], "--set", "sweep.seed=[5]", "--json").json
    winners = [{"x": top, "seed": "5", "model": model} for model in "ab"]
    assert [run["parameters"] for run in again["runs"]] == winners
    once_more = box.launch("rerun", again["id"], "--set", "retries=1", "--json").json
    assert [run["parameters"] for run in once_more["runs"]] == winners


def test_a_trial_that_lags_is_pruned_with_its_other_seeds_and_fails_nothing(box):
    lagging = "case $LAUNCH_JOB_ID in *-11) echo Epoch: 1 Val: 0; echo Epoch: 2 Val: 0; sleep 600;; esac"
    options = "--set", "prune=true", "--set", "sweep.seed=[0, 1]", "--junit", "junit.xml"
    search = box.launch(job(box, 6, f"{lagging}; {REPORT}"), *options, "--json").json
    assert (search["state"], search["exit_code"]) == ("succeeded", 0)
    ends = [(run["state"], (run["diagnosis"] or {}).get("cause"), run["attempts"]) for run in search["runs"][9:]]
    assert ends == [("succeeded", None, 1), ("cancelled", "pruned", 1), ("cancelled", "pruned", 0)]
    assert 'failures="0" errors="0" skipped="2"' in (box.dir / "junit.xml").read_text()
    assert "2 of 12 runs have no result: 2 pruned" in box.launch("results", "tune").stderr
    assert "adds trials" in box.launch("rerun", "tune", "--failed").stderr


def test_it_survives_its_supervisor_goes_on_after_a_cancel_and_takes_more_samples(box):
    first = detach(box, job(box, 5, holding_in(2, 4)))
    until(lambda: history(box).get(f"{first}-2").state == "running")
    x = history(box).get(f"{first}-1").parameters["x"]
    assert f"x={x}: val={3 * int(x)}" in box.launch("status").stdout
    assert f"best so far x={x}" in box.launch("show", first).stdout
    kill_supervisor(box, first)
    release(box, f"{first}-2")
    box.launch("recover")
    until(lambda: history(box).get(f"{first}-4").state == "running")
    box.launch("cancel", first)
    before = box.launch("results", first, "--json").json
    assert [row["states"] for row in before] == [{"succeeded": 1}] * 3 + [{"cancelled": 1}]

    release(box)
    second = box.launch("rerun", first, "--failed", "--json").json
    assert [run["id"][-1] for run in second["runs"]] == ["4", "5"]
    assert second["runs"][0]["parameters"]["x"] == before[3]["parameters"]["x"]
    third = box.launch("rerun", second["id"], "--set", "samples=6", "--json").json
    assert (len(third["runs"]), third["continues"]) == (1, [first, second["id"]])
    rows = box.launch("results", third["id"], "--json").json
    assert (len(rows), [row["runs"] for row in rows[:3]]) == (6, [row["runs"] for row in before[:3]])
    assert printed_what_their_records_say(rows)
    assert third["best"][0]["metrics"]["val"] == max(row["metrics"]["val"] for row in rows)


def test_a_trial_that_lacks_a_seed_is_not_the_best_in_the_table_either(box):
    script = f"case $LAUNCH_JOB_ID in *-1) {HOLD};; *-4) set 9999 0;; esac; {REPORT}"
    search = detach(box, job(box, 3, script), "--set", "sweep.seed=[0, 1]")
    box.launch("cancel", f"{search}-3", f"{search}-5", f"{search}-6")
    release(box)
    [best] = box.launch("wait", search, "--json").json["best"]
    [row] = box.launch("results", search, "--mean-over", "seed", "--best", "--json").json
    assert row["runs"] == best["runs"] == [f"{search}-1", f"{search}-2"]
    assert "has no draw to repeat" in box.launch("rerun", f"{search}-5").stderr


def test_a_job_after_a_continued_search_gets_all_its_trials_and_edited_code_is_named(box):
    lagging = "case $LAUNCH_JOB_ID in *-6) echo Epoch: 1 Val: 0; echo Epoch: 2 Val: 0; sleep 600;; esac"
    script = f"echo -n . >$LAUNCH_OUTPUT_DIR/dot; {lagging}; {REPORT}"
    first = box.launch(job(box, 5, script), "--set", "prune=true", "--json").json
    box.job(f"{script} # edited", "train.sh")
    second = box.launch("rerun", first["id"], "--set", "samples=6", "--json").json
    assert second["runs"][0]["diagnosis"]["cause"] == "pruned"
    assert any("the code has changed" in each for each in second["warnings"])
    gather = box.job("gpus: 0\ncommand: cat /workspace/input/tune/*/dot", "gather.yaml")
    assert box.launch(gather, "--after", second["id"]).stdout == "......"


def test_after_a_reboot_the_interrupted_trial_runs_again(own_box):
    box = own_box
    search = detach(box, job(box, 3, holding_in(2)))
    until(lambda: history(box).get(f"{search}-2").state == "running")
    draw = history(box).get(f"{search}-2").parameters
    box.reboot()
    release(box)
    assert box.launch("wait", search).returncode == 0
    runs = box.launch("show", search, "--json").json["runs"]
    assert ([run["attempts"] for run in runs], runs[1]["parameters"]) == ([1, 2, 1], draw)


def test_it_stops_and_names_the_pattern_if_the_objective_never_appears(box):
    result = box.launch(job(box, 9, "echo Epoch: 1 Valid=3"))
    assert result.returncode == 1
    assert "matches the pattern of the objective val, 'Val: {number}'" in result.stderr
    states = [run["state"] for run in box.launch("show", "tune", "--json").json["runs"]]
    assert states == ["succeeded"] + ["skipped"] * 8
