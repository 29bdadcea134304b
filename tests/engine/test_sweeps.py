from tests.bench import A100, until
from tests.bench.runs import HOLD, detach, history, queued, reaches, release, running_container


def supervisors(box):
    return len(box.processes())


def test_runs_are_packed_by_memory_under_one_process(box):
    box.describe(gpus=[A100])
    job = box.job(f"""
        command: gpu-alloc 12000; {HOLD}
        gpus: {{memory: 12000MiB}}
        sweep: {{a: {list(range(40))}, b: {list(range(25))}}}
    """)
    sweep = detach(box, job)
    until(lambda: len(box.referee().granted) == 3)
    queued(box, sweep)
    assert (len(box.containers()), supervisors(box)) == (3, 1)
    assert box.launch("status", "--json").json["queued"][0]["runs"] == 997

    assert box.launch("cancel", f"{sweep}-2", f"{sweep}-4").returncode == 0
    running_container(box, f"{sweep}-5")
    record = box.launch("cancel", sweep, "--json").json
    assert (record["exit_code"], len(record["runs"])) == (143, 1000)
    assert ({run["state"] for run in record["runs"]}, box.containers()) == ({"cancelled"}, [])


def test_a_sweep_that_never_has_to_wait_still_heeds_a_cancel(box):
    sweep = detach(box, box.job(f"command: 'true'\ngpus: {{memory: 100MiB}}\nsweep: {{n: {list(range(500))}}}"))
    reaches(box, f"{sweep}-3", "succeeded")
    runs = box.launch("cancel", sweep, "--json").json["runs"]
    assert (runs[2]["state"], runs[-1]["state"], runs[-1]["attempts"]) == ("succeeded", "cancelled", 0)


def test_the_table_the_exit_code_and_a_rerun_of_the_failed(box):
    job = box.job("""
        name: try-${{ v }}
        command: |
          echo '{"acc": 0.${{ n }}}' > /workspace/output/metrics.json
          printf '%s|%s' "${{ v }}" "$V"
          test -e mended -o ${{ n }} = 1
        env: {V: "${{ v }}@${{ job.id }}"}
        sweep: {v: ["$(touch pwned); '"], n: [1, 2]}
    """)
    result = box.launch(job)
    header, good, bad = result.stdout.splitlines()
    assert (result.returncode, header.split()) == (1, ["run", "v", "n", "state", "time", "peak", "acc"])
    assert ("succeeded" in good, good[-3:], "failed" in bad, bad[-3:]) == (True, "0.1", True, "0.2")
    run_id = bad.split()[0]
    assert box.launch("logs", run_id).stdout == f"$(touch pwned); '|$(touch pwned); '@{run_id}"
    assert not (box.dir / "pwned").exists()

    (box.dir / "mended").touch()
    again = box.launch("rerun", run_id.partition("-")[0], "--failed", "--json").json
    assert (again["exit_code"], [run["parameters"]["n"] for run in again["runs"]]) == (0, ["2"])
    alone = box.launch("rerun", run_id, "--json").json
    assert ("runs" in alone, alone["parameters"]["n"], alone["name"]) == (False, "2", "try-$(touch pwned); '")


def test_with_auto_the_first_run_measures_for_the_rest(box):
    job = box.job("command: gpu-alloc 5000; sleep 1\ngpus: {memory: auto}\nsweep: {n: [1, 2, 3]}")
    first, *rest = box.launch(job, "--json").json["runs"]
    assert [run["gpu_memory_mib"] for run in (first, *rest)] == [None, 6144, 6144]
    assert all(run["started_at"] > first["finished_at"] for run in rest)


def test_parallel_limits_the_runs_and_one_image_serves_them_all(box):
    tag = box.image(env={"WHICH": "old"})
    sweep = detach(box, box.job(f"image: {tag}\ncommand: {HOLD}; test $WHICH = old\nsweep: {{n: [1, 2]}}\nparallel: 1"))
    old = running_container(box)["Image"]
    box.docker.tag(box.image(env={"WHICH": "new"}), *tag.split(":"), force=True)
    assert len(box.containers()) == 1
    release(box)
    assert box.launch("wait", sweep).returncode == 0
    box.docker.remove_image(old)


def test_after(box):
    good = detach(box, box.job(f"command: {HOLD}", "good.yaml"))
    bad = detach(box, box.job(f"command: {HOLD}; exit 1", "bad.yaml"))
    job = box.job("command: 'true'")
    follows, skips = detach(box, job, "--after", "good"), detach(box, job, "--after", bad)
    until(lambda: history(box).get(follows).waiting_for)
    assert box.launch("status", "--json").json["queued"][0]["reason"] == f"waiting for job {good}"
    release(box)
    assert reaches(box, follows, "succeeded").started_at > history(box).get(good).finished_at
    assert (box.launch("wait", skips).returncode, history(box).get(skips).state) == (125, "skipped")


def test_the_runs_of_a_finished_sweep_do_not_count_as_active(box):
    job = box.job("name: run-${{ seed }}\ncommand: 'true'\nsweep: {seed: [1]}")
    _, latest = (box.launch(job, "--json").json["runs"][0] for _ in range(2))
    assert latest["supervisor_pid"] is None
    assert box.launch("show", "run-1", "--json").json["id"] == latest["id"]


def test_one_broken_model_stops_no_other_and_a_typo_stops_all(box):
    grid = "gpus: 0\nparallel: 1\nsweep: {model: [broken, gcn], n: {from: 1, to: 4}}\n"
    one = box.launch(box.job(grid + "command: test ${{ model }} = gcn || no-such-program ${{ n }}"), "--json")
    assert [run["state"] for run in one.json["runs"]] == ["failed"] * 4 + ["succeeded"] * 4
    every = box.launch(box.job(grid + "command: no-such-program ${{ model }} ${{ n }}"), "--json")
    assert sorted(run["state"] for run in every.json["runs"]) == ["failed"] * 3 + ["skipped"] * 5
    assert (every.returncode, every.stderr.count("no-such-program: not found")) == (1, 1), every.stderr


def test_a_file_of_commands_gives_a_table_and_its_best_lines_run_again(box):
    job = box.job("gpus: 0\nmetrics: {acc: 'acc {number}'}\nobjective: {max: acc}")
    (job.parent / "train.sh").write_text('echo "acc $(($2 * $4))"')
    runs = job.parent / "runs.txt"
    runs.write_text("for seed in 1 3; do\n  sh train.sh --n 1 --seed $seed &\n  sh train.sh --n 2 --seed $seed\ndone")
    assert "sh train.sh --n 1 --seed 1" in box.launch(job, "--commands", runs, "--dry-run").stdout
    sweep = box.launch(job, "--commands", runs, "--json").json["id"]
    rows = box.launch("results", sweep, "--mean-over", "seed", "--json").json
    assert [(row["parameters"]["n"], row["metrics"]["acc"]["mean"]) for row in rows] == [("1", 2), ("2", 4)]
    again = box.launch("rerun", sweep, "--best", "--json").json
    assert [run["metrics"]["acc"] for run in again["runs"]] == [2, 6]


def test_each_matching_file_reaches_the_program_among_its_arguments(box):
    box.job("", "configs/a b.yaml")
    job = box.job("gpus: 0\ncommand: printf '<%s>' ${{ args }}\nsweep: {cfg: {glob: configs/*}, batch_norm: true}")
    sweep = box.launch(job, "--json").json["id"]
    assert "<--cfg><configs/a b.yaml><--batch-norm>" in box.launch("logs", f"{sweep}-1").stdout
    assert "--cfg 'configs/a b.yaml' --batch-norm" in box.launch("show", f"{sweep}-1").stdout
