"""Jobs on a real two-node Slurm, under real Apptainer, as an ordinary user."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.bench import RTX3090, slurm, until
from tests.bench.programs import REPOSITORY

pytestmark = pytest.mark.xdist_group("slurm")

NASTY = """a'b"c $(touch /workspace/output/x) `id` \\ ,\n#SBATCH --hold"""
# Says when it is up, and needs a second to write its checkpoint.
STOPPABLE = """
    command:
      - sh
      - -c
      - trap 'sleep 1; echo saved; exit' TERM; touch /workspace/output/up; sleep 100 >/dev/null 2>&1 & wait
"""


def wait_until_up(record):
    until(Path(record["output_dir"], "up").exists)


@pytest.mark.usefixtures("cpu_image")
def test_a_gcn_trains_across_both_nodes(login, engine):
    cpu_image = login.cluster.as_sandbox(engine.docker, "pyg-launch-cpu")
    for name in ("ddp.yaml", "ddp.py", "gcn.py"):
        (login.dir / "jobs").mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / "jobs" / name, login.dir / "jobs")
    (login.dir / "no-cora").mkdir()
    changes = [
        f"image={cpu_image}",
        "nodes=2",
        "gpus.count=1",
        "cpus=1",
        "env.CORA_URL=file:///workspace/project/no-cora",
    ]

    done = login.launch("jobs/ddp.yaml", "--json", *(f"--set={each}" for each in changes), "--", "--epochs=30")

    assert done.returncode == 0, done.stderr
    assert "Rank 0 of 2" in done.stderr
    assert "Rank 1 of 2" in done.stderr
    assert [gpu["uuid"] for gpu in done.json["gpus"]] == [node.uuids[0] for node in login.cluster.nodes.values()]
    assert done.json["metrics"]["world_size"] == 2
    assert done.json["metrics"]["test_accuracy"] > 0.6


def test_an_env_file_and_an_entrypoint_reach_the_job_and_no_value_is_stored(login):
    (login.dir / ".env").write_text("export TOKEN='hunter2 $x'\n")
    probe = 'echo ${#TOKEN} $WRAPPED ${PATH##*:}; env | grep -c "^TOKEN=h.*x$"'
    done = login.launch(login.job(f"env_file: .env\nentrypoint: env WRAPPED=1\ndevices: /dev/zero\ncommand: {probe}"))
    assert done.stdout == "10 1 /workspace/cache/.local/bin\n1\n", done.stderr
    assert login.run(["grep", "-rlD", "skip", "hunter2", login.home]).stdout == ""


def test_text_secrets_streams_and_exit_code_pass_through(login):
    (login.dir / "read only").mkdir()
    script = 'printf "%s|" "$1" "$TEXT" "x${TOKEN#* }" "$TOKEN" "$LEAK" "$PWD"; '
    script += "touch /ro/x; echo made >$LAUNCH_OUTPUT_DIR/f; exit 3"
    job = {
        "name": "a b$(id)",
        "command": ["sh", "-c", script, "sh"],
        "env": {"TEXT": NASTY},
        "secrets": ["TOKEN"],
    }
    job |= {"mounts": ["read only:/ro:ro"], "image": str(login.sandbox)}
    (login.dir / "job.yaml").write_text(json.dumps(job))
    secret = f"hunter2 {NASTY}".replace("\n", " ")

    with_open_umask = ["sh", "-c", 'umask 022; exec "$@"', "-", sys.executable, "-m", "launcher"]
    env = {"TOKEN": secret, "LEAK": "1", "SBATCH_JOB_NAME": "other"}
    done = login.run([*with_open_umask, "job.yaml", "--", NASTY], env=env)

    assert (done.returncode, done.stdout) == (3, f"{NASTY}|{NASTY}|x{secret[8:]}|***||/workspace/project|"), done.stderr
    assert "Read-only file system" in done.stderr
    assert "cuda:0 = GPU 0 (NVIDIA A100" in done.stderr
    (record,) = login.launch("history", "--json").json
    assert (record["state"], record["exit_source"], record["backend"]) == ("failed", "job", "slurm")
    assert {file.name: file.stat().st_uid for file in Path(record["output_dir"]).iterdir()} == {
        "f": slurm.USER,
        "run.json": slurm.USER,
    }
    spool = login.home / f"state/runs/{record['id']}/slurm"
    assert {file.stat().st_mode & 0o077 for file in (spool, spool / "order", spool / f"{record['id']}.ended")} == {0}
    assert not [
        file
        for file in login.home.rglob("*")
        if file.is_file() and file.name != "log" and b"hunter2" in file.read_bytes()
    ]


def test_a_task_per_gpu_gets_its_rank_and_the_first_failure_is_the_exit_code(login):
    login.job("""
        nodes: 2
        gpus: 2
        cpus: 4
        slurm: {tasks: per-gpu}
        command: |
          echo $RANK $LOCAL_RANK $WORLD_SIZE $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS \\
            $MASTER_ADDR:$MASTER_PORT
          touch /workspace/output/$RANK
          [ $RANK = 2 ] || exec sleep 100
          until [ $(ls /workspace/output | wc -l) = 4 ]; do sleep 0.1; done
          echo "RuntimeError: CUDA error: invalid device ordinal" >&2; exit 7
    """)
    done = login.launch("job.yaml")
    ranks, meetings = zip(*(line.rsplit(" ", 1) for line in sorted(done.stdout.splitlines())), strict=True)
    assert ranks == ("0 0 4 n1 0,1 2", "1 1 4 n1 0,1 2", "2 0 4 n2 0,1 2", "3 1 4 n2 0,1 2")
    assert len(set(meetings)) == 1
    assert done.returncode == 7, done.stderr
    assert "device_ordinal" in done.stderr


def test_a_sweep_that_is_no_grid_gives_live_metrics_a_table_and_an_input(login):
    login.job(r"""
        gpus: 0
        command: |
          touch data/seen; echo ${{ model.name }} > /workspace/output/name
          echo Test: ${{ model.score }}; until [ -e data/go ]; do sleep 0.1; done; echo Drawn: ${{ wd }}
        data_at: data
        sweep: {model: [{name: gcn, score: 1}, {name: gat, score: 3}], wd: {min: 1e-5, max: 1e-2, log: true}}
        samples: 1
        metrics: {test: 'Test: (\d+)', drawn: 'Drawn: (.*)'}
    """)
    sweep = login.launch("job.yaml", "--detach").stdout.strip()
    until(lambda: login.launch("show", f"{sweep}-1", "--json").json["metrics"] == {"test": 1}, 60)
    refused = login.launch("exec", f"{sweep}-1", "--", "true")
    assert (refused.returncode, "srun --overlap" in refused.stderr) == (2, True)
    after = login.start(
        "--gpus=0", f"--image={login.sandbox}", "--after", sweep, "--", "cat /workspace/input/job/*/name"
    )
    (login.home / "data/go").touch()
    assert after.communicate(timeout=100)[0] == "gcn\ngat\n"
    (row,) = login.launch("results", sweep, "--mean-over", "model", "--json").json
    assert (row["metrics"]["test"]["mean"], row["metrics"]["drawn"]["mean"]) == (2, float(row["parameters"]["wd"]))
    assert (login.home / "data/seen").exists()


def test_one_unfit_node_refuses_the_job_before_any_container(login):
    login.cluster.nodes["n2"].describe("470.82.01", [RTX3090] * 2)
    login.job("nodes: 2\ncommand: echo ran")
    refused = login.launch("job.yaml")
    assert (refused.returncode, refused.stdout) == (78, "")
    assert "n2: No GPU of this host can run" in refused.stderr
    assert "470.82.01" in refused.stderr
    forced = login.launch("job.yaml", "--skip-compat")
    assert (forced.returncode, forced.stdout) == (0, "ran\nran\n")


def test_nodes_without_gpus_fall_back_unless_that_is_forbidden(login):
    for node in login.cluster.nodes.values():
        node.no_driver()
    login.job(f"cpu_fallback: {login.sandbox}\ncommand: test -z $CUDA_VISIBLE_DEVICES")
    allowed, forbidden = login.start("job.yaml"), login.launch("job.yaml", "--require-gpu")
    assert forbidden.returncode == 78
    assert "runs on the CPU" in allowed.communicate()[1]
    assert allowed.returncode == 0


def test_the_image_and_the_data_are_made_once_and_without_a_gpu(login, published):
    login.job(f"""
        image: {published}
        prepare: echo "gpus:$CUDA_VISIBLE_DEVICES$SLURM_GPUS_ON_NODE" >> /workspace/data/made
        command: cat /workspace/data/made
    """)
    both = [login.start("job.yaml"), login.start("job.yaml")]
    outputs, messages = zip(*(each.communicate() for each in both), strict=True)
    assert outputs == ("gpus:\n", "gpus:\n"), messages
    assert "".join(messages).count("later runs reuse it") == 1
    script = login.launch("job.yaml", "--dry-run").stdout
    assert "apptainer --silent run" in script
    assert "--dependency" not in script


def test_a_failed_set_up_ends_the_job(login, published):
    login.job(f"image: {published}-missing\ncommand: 'true'")
    login.job("prepare: exit 4\ncommand: echo ran", "prepare.yaml")
    unprepared, done = login.start("prepare.yaml"), login.launch("job.yaml", "--json")
    assert (done.returncode, done.json["error"]["kind"]) == (69, "image")
    assert (unprepared.communicate()[0], unprepared.returncode) == ("", 4)
    until(lambda: not login.cluster.jobs())


def test_a_sweep_that_can_only_fail_skips_its_last_runs(login):
    login.job("sweep: {n: {from: 1, to: 4}}\nparallel: 1\ngpus: 0\ncommand: no-such-program ${{ n }}")
    sweep = login.launch("job.yaml", "--json").json
    assert sorted(run["state"] for run in sweep["runs"]) == ["failed", "failed", "failed", "skipped"]


def test_a_sweep_is_an_array_and_its_failed_runs_run_again(login):
    login.job("""
        sweep: {x: [1, 2, 3]}
        parallel: 1
        notify: cat >> notified
        command: |
          mkdir busy || exit 9
          echo '{"square": '$((${{ x }} * ${{ x }}))'}' > /workspace/output/metrics.json
          sleep 0.3; rmdir busy
          [ ${{ x }} != 2 ] || [ -e mended ]
    """)
    done = login.launch("job.yaml", "--json")
    sweep = done.json
    assert done.returncode == 1
    assert [(run["slurm_id"], run["exit_code"], run["metrics"]) for run in sweep["runs"]] == [
        (f"{sweep['slurm_id']}_{x}", int(x == 2), {"square": x * x}) for x in (1, 2, 3)
    ]
    notified = until(lambda: (login.dir / "notified").exists() and (login.dir / "notified").read_text())
    assert [run["state"] for run in json.loads(notified)["runs"]] == ["succeeded", "failed", "succeeded"]

    (login.dir / "mended").touch()
    again = login.launch("rerun", sweep["id"], "--failed", "--resume", "--json").json
    assert [(run["state"], run["output_dir"]) for run in again["runs"]] == [
        ("succeeded", sweep["runs"][1]["output_dir"])
    ]


def test_cancelling_one_run_leaves_the_rest_and_cancelling_the_sweep_does_not(login):
    login.job("sweep: {x: [1, 2, 3, 4]}\ngpus: 2\ncommand: touch /workspace/output/up; sleep 100")
    sweep = login.detach("job.yaml")
    for run in sweep["runs"][:2]:
        wait_until_up(run)
    login.launch("cancel", f"{sweep['id']}-4", f"{sweep['id']}-2")
    wait_until_up(sweep["runs"][2])
    states = [run["state"] for run in login.launch("show", sweep["id"], "--json").json["runs"]]
    assert states == ["running", "cancelled", "running", "cancelled"]
    # The task that started last has the id of the whole array.
    assert login.launch("cancel", f"{sweep['id']}-3", "--json").json["state"] == "cancelled"
    assert login.launch("show", f"{sweep['id']}-1", "--json").json["state"] == "running"
    ended = login.launch("cancel", sweep["id"], "--json").json
    assert {(each["state"], each["exit_code"]) for each in (ended, *ended["runs"])} == {("cancelled", 143)}
    until(lambda: not login.cluster.jobs())


def test_cancel_leaves_time_for_a_checkpoint_and_skips_what_was_to_follow(login):
    login.job(STOPPABLE)
    first = login.detach("job.yaml")
    second = login.detach("job.yaml", "--after", first["id"])
    wait_until_up(first)
    status = login.launch("status", "--json").json
    assert [job["id"] for job in status["running"]] == [first["id"]]
    assert [(job["id"], job["reason"]) for job in status["queued"]] == [
        (second["id"], "waiting for Slurm (Dependency)")
    ]

    follower = login.start("logs", "-f", first["id"])
    cancelled = login.launch("cancel", first["id"], "--json").json
    assert (cancelled["state"], cancelled["exit_code"]) == ("cancelled", 143)
    assert follower.communicate()[0] == "saved\n"
    skipped = login.launch("wait", second["id"], "--json")
    assert (skipped.returncode, skipped.json["state"]) == (125, "skipped")


def test_ctrl_c_a_killed_viewer_under_ci_and_scancel_all_stop_the_job(login):
    login.job(STOPPABLE)
    outputs = [login.dir / name for name in ("interrupted", "killed", "scancelled")]
    viewers = [login.start("job.yaml", "--output", each, env={"CI": each.name == "killed" or None}) for each in outputs]
    until(lambda: all((each / "up").exists() for each in outputs))
    records = {record["output_dir"]: record for record in login.launch("history", "--json").json}
    viewers[0].send_signal(signal.SIGINT)
    viewers[1].kill()
    login.cluster.run("scancel", records[str(outputs[2])]["slurm_id"])
    until(lambda: not login.cluster.jobs())
    assert [viewer.wait() for viewer in viewers] == [130, -9, 143]
    assert [record["state"] for record in login.launch("history", "--json").json] == ["cancelled"] * 3


def test_time_limits_and_retries(login):
    login.job("timeout: 1s\nstop_grace: 1s\ncommand: [sh, -c, \"trap '' TERM; sleep 100\"]", "deaf.yaml")
    login.job("slurm: {partition: closed}\ncommand: 'true'", "closed.yaml")
    login.job("""
        retries: 2
        command: '[ $LAUNCH_ATTEMPT = 2 ] || { echo "OSError: [Errno 98] Address already in use"; exit 1; }'
    """)
    deaf, closed = login.start("deaf.yaml"), login.start("closed.yaml", "--wait=1s")
    retried = login.launch("job.yaml", "--json", env={"CI": "true"}).json
    assert (retried["state"], retried["attempts"], retried["diagnosis"]) == ("succeeded", 2, None)
    assert [(each["number"], each["exit_code"]) for each in retried["attempt_results"]] == [(1, 1), (2, 0)]
    assert (deaf.wait(), closed.wait()) == (124, 75)
    until(lambda: not login.cluster.jobs())


def test_records_are_true_after_the_controller_has_forgotten_the_jobs(login):
    login.job("command: echo done")
    login.job(STOPPABLE, "killed.yaml")
    first, killed = login.detach("job.yaml"), login.detach("killed.yaml")
    second = login.detach("job.yaml", "--after", first["id"])
    wait_until_up(killed)
    listed = login.cluster.run("ps", "-u", str(slurm.USER), "-ww", "-o", "pid=,args=").splitlines()
    (batch,) = [
        line for line in listed if line.endswith(f"launcher.backends.slurm run {login.home}/state {killed['id']}")
    ]
    os.kill(int(batch.split()[0]), signal.SIGKILL)
    login.cluster.forget_ended_jobs()

    states = {record["id"]: (record["state"], record["exit_code"]) for record in login.launch("history", "--json").json}
    assert states == {
        first["id"]: ("succeeded", 0),
        second["id"]: ("succeeded", 0),
        killed["id"]: ("lost", 125),
    }
    assert login.launch("logs", second["id"]).stdout == "done\n"


def test_a_job_that_slurm_refuses_leaves_nothing(login):
    login.job("slurm: {partition: nowhere}\ncommand: 'true'")
    refused = login.launch("job.yaml")
    assert refused.returncode == 69
    assert "invalid partition" in refused.stderr.lower()
    assert login.launch("history", "--json").json == []
    assert not list((login.home / "state/runs").iterdir())


@pytest.mark.parametrize("program", ["srun", "sbatch"])
def test_ctrl_c_while_slurm_is_slow_to_answer_leaves_nothing(login, program):
    slow = login.dir / program
    slow.write_text(f"#!/bin/sh\ntouch {login.dir}/asked; sleep 600")
    slow.chmod(0o755)
    job = login.job("command: 'true'\nimage: some/image")
    viewer = login.start(job, "--detach", env={"PATH": f"{login.dir}:{login.env['PATH']}"})
    until((login.dir / "asked").exists, 60)
    os.killpg(viewer.pid, signal.SIGINT)
    assert (viewer.wait(60), login.launch("history", "--json").json) == (130, [])
    assert list(login.home.glob("state/runs/*")) == []


def test_a_waiting_sweep_is_held_updated_and_released_through_scontrol(login):
    job = login.job("command: echo $WORD\nenv: {WORD: old}\nsweep: {n: [1, 2, 3]}\nslurm: {partition: closed}")
    sweep = login.detach(job, "--set", "timeout=5m")
    run, array = f"{sweep['id']}-2", sweep["slurm_id"]
    assert login.launch("update", run, "--set", "timeout=20m", "--set", "priority=-7").returncode == 0
    assert login.launch("hold", run, "--json").json["phase"] == "held"
    listed = login.cluster.run("squeue", "--noheader", "--array", f"--jobs={array}", "--format=%K %l %y")
    assert sorted(listed.splitlines()) == ["1 5:00 0", "2 20:00 7", "3 5:00 0"]
    for change, code in (("priority=1", 65), ("gpus=2", 65), ("slurm.partition=none", 69)):
        assert login.launch("update", sweep["id"], "--set", change).returncode == code
    changes = ["--set=env.WORD=new", "--set=priority=-1", "--set=parallel=1", "--set=slurm.partition=gpu"]
    assert (updated := login.launch("update", sweep["id"], *changes)).returncode == 0, updated.stderr
    until(lambda: login.launch("show", sweep["id"], "--json").json["phase"] == "held", 90)
    login.launch("release", sweep["id"])
    runs = login.launch("wait", sweep["id"], "--json").json["runs"]
    assert [(each["state"], each["job"]["timeout"]) for each in runs] == [
        ("succeeded", limit) for limit in (300, 1200, 300)
    ]
    assert login.launch("logs", run).stdout == "new\n"


def test_a_file_of_commands_is_an_array(login):
    login.job("gpus: 0\nmetrics: {n: 'n={number}'}")
    (login.dir / "runs.txt").write_text("for n in 1 2; do\n  expr n=$n &\ndone")
    done = login.launch("job.yaml", "--commands", "runs.txt", "--json")
    assert [run["metrics"] for run in done.json["runs"]] == [{"n": 1}, {"n": 2}], done.stderr
