"""Each run has the code that was submitted and its own files, with no option set."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.bench.engine import ENGINE_KIND
from tests.bench.runs import HOLD, detach, history, kill_supervisor, reaches, release
from tests.bench.waiting import until

THREE = "gpus: 0\nsweep: {n: [1, 2, 3]}\nparallel: 3\n"
# Every run has written before any reads.
MEET = "touch /workspace/data/$LAUNCH_JOB_ID; until [ $(ls /workspace/data | wc -l) = 3 ]; do sleep 0.1; done"


@pytest.fixture(params=["overlay", "copies"])
def box(request, box):
    """A comma in the state folder's name rules an overlay out, as NFS does."""
    if request.param == "another file system":
        with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
            (Path(box.env["HOME"]) / "state").symlink_to(state)
            yield box
        return
    if request.param == "copies":
        (state := Path(box.env["HOME"]) / "a,b").mkdir()
        (Path(box.env["HOME"]) / "state").symlink_to(state)
    box.has_overlay = request.param == "overlay" and ENGINE_KIND != "podman"
    yield box


one_kind = pytest.mark.parametrize("box", ["overlay"], indirect=True)
# tests/unit/test_merge.py shows the rest of what moves between two file systems.
every_kind = pytest.mark.parametrize("box", ["overlay", "copies", "another file system"], indirect=True)


def write(box, files):
    for name, text in files.items():
        (box.dir / name).parent.mkdir(parents=True, exist_ok=True)
        (box.dir / name).write_text(text)


def git(box, line, folder="."):
    names = {f"GIT_{who}_{what}": "t" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    subprocess.run(line, shell=True, cwd=box.dir / folder, check=True, capture_output=True, env=os.environ | names)


def printed(box, record):
    return [box.launch("logs", run["id"]).stdout for run in record.get("runs") or [record]]


def waiting(box, job, *options):
    """Submits a job that starts only at `release`."""
    blocker = detach(box, box.job(f"gpus: 0\ncode: tmp\ncommand: {HOLD}", "../blocker.yaml"))
    return detach(box, job, "--after", blocker, *options)


def finished(box, job_id):
    (box.root / "tmp/go").touch()
    return box.launch("wait", job_id, "--json").json


@pytest.mark.parametrize("exists", [False, True], ids=["new files", "ignored files"])
@every_kind
def test_each_run_of_a_sweep_loads_its_own_checkpoint(box, exists):
    write(box, {"best.pt": "old\n", "ckpt/last.pt": "old\n", ".gitignore": "best.pt\nckpt/\n"} if exists else {})
    git(box, "git init -q")
    save = "mkdir -p ckpt results; echo ${{ n }} | tee best.pt ckpt/last.pt >results/seed_${{ n }}.json"
    done = box.launch(box.job(f"{THREE}command: {save}; {MEET}; cat best.pt ckpt/last.pt"), "--json")
    assert printed(box, done.json) == ["1\n1\n", "2\n2\n", "3\n3\n"]
    assert [Path(run["output_dir"], "project/best.pt").read_text() for run in done.json["runs"]] == [
        "1\n",
        "2\n",
        "3\n",
    ]
    assert "several runs wrote best.pt, ckpt/last.pt" in done.stderr
    assert [file.read_text() for file in box.dir.rglob("*.pt")] == ["old\n"] * 2 * exists
    assert sorted(os.listdir(box.dir / "results")) == ["seed_1.json", "seed_2.json", "seed_3.json"]


@pytest.mark.parametrize("before", ["", "seed\n0\n"], ids=["a new table", "an old table"])
@every_kind
def test_jobs_beside_each_other_keep_their_own_files_and_all_their_lines_arrive(box, before):
    write(box, {"results.csv": before} if before else {})
    script = f"echo $0 >best.pt; {MEET}; cat best.pt; echo $0 >>results.csv; echo same >>count.txt"
    jobs = []
    for n in "123":
        jobs.append(box.launch("run", "--gpus", "0", "--detach", "--", "sh", "-c", script, n).stdout.strip())
    records = [box.launch("wait", job, "--json").json for job in jobs]
    assert [printed(box, record) for record in records] == [["1\n"], ["2\n"], ["3\n"]]
    assert sorted((box.dir / "results.csv").read_text().removeprefix(before).split()) == ["1", "2", "3"]
    assert (box.dir / "count.txt").read_text() == "same\n" * 3
    assert [Path(record["output_dir"], "project/best.pt").read_text() for record in records[1:]] == ["2\n", "3\n"]


@pytest.mark.parametrize(
    ("box", "in_git"), [("overlay", True), ("copies", False), ("another file system", False)], indirect=["box"]
)
def test_a_job_that_waits_runs_the_code_as_it_was_submitted(box, in_git):
    code = {"run.sh": "cat conf/dataset/cora.yaml datasets/load.py lib/gone.py notes.md; ls lib\n"}
    write(
        box, code | {"conf/dataset/cora.yaml": "a\n", "datasets/load.py": "b\n", "lib/gone.py": "c\n", "notes.md": ""}
    )
    if in_git:
        git(box, "git init -q && git add . && git commit -qm first")
    job_id = waiting(box, box.job("gpus: 0\ncommand: sh run.sh"))
    edits = {"run.sh": "exit 1\n", "conf/dataset/cora.yaml": "x\n", "datasets/load.py": "y\n", "lib/new.py": ""}
    write(box, edits | {"notes.md": "live\n"})
    (box.dir / "lib/gone.py").unlink()
    record = finished(box, job_id)
    assert printed(box, record) == ["a\nb\nc\nlive\ngone.py\n"]
    assert {name: (box.dir / name).read_text() for name in edits} == edits
    assert not (box.dir / "lib/gone.py").exists()
    again = box.launch("rerun", job_id, "--same-code", "--json").json
    assert (printed(box, again), again["code_hash"]) == (printed(box, record), record["code_hash"])
    assert box.launch("rerun", job_id, "--json").json["code_hash"] != record["code_hash"]


def test_a_view_has_the_submodules_links_large_files_and_environments_of_the_project(box):
    write(box, {"../library/model.py": "module\n", "../outside/text": "outside\n", ".gitignore": ".venv\nwandb\n"})
    write(box, {".venv/pyvenv.cfg": "", ".venv/lib/x.py": "env\n", "wandb/run-1/log": "log\n"})
    with (box.dir / "weights.bin").open("wb") as large:
        large.truncate(300 * 2**20)
    (box.dir / "shared").symlink_to(box.root / "outside")
    (box.dir / "alias.py").symlink_to("vendor/model.py")
    git(box, "git init -q && git add . && git commit -qm first", "../library")
    git(box, "git init -q -b main && git -c protocol.file.allow=always submodule add ../library vendor")
    read = "cat vendor/model.py alias.py shared/text .venv/lib/x.py wandb/run-1/log .git/HEAD; stat -Lc %s weights.bin"
    job = box.job(f"gpus: 0\nmounts: ['{box.root}/outside:{box.root}/outside']\ncommand: {read}; echo new >wandb/new")
    job_id = waiting(box, job)
    write(box, {"vendor/model.py": "edited\n"})
    expected = f"module\nmodule\noutside\nenv\nlog\nref: refs/heads/main\n{300 * 2**20}\n"
    assert printed(box, finished(box, job_id)) == [expected]
    assert (box.dir / "wandb/new").read_text() == "new\n"
    assert sum(file.lstat().st_size for file in Path(box.env["LAUNCH_STATE_DIR"], ".").rglob("*")) < 2**21


def test_a_large_file_is_overwritten_as_the_runs_own_or_the_run_fails_with_the_cure(box):
    with (box.dir / "best.pt").open("wb") as large:
        large.truncate(300 * 2**20)
    done = box.launch(box.job("gpus: 0\nsnapshot: true\ncommand: echo new | tee best.pt"), "--json")
    assert (box.dir / "best.pt").stat().st_size == 300 * 2**20
    if done.returncode:
        assert (getattr(box, "has_overlay", False), "too large for its view" in done.stderr) == (False, True)
    else:
        assert Path(done.json["code_dir"], "best.pt").read_text() == "new\n"


@pytest.mark.parametrize("exists", [False, True])
def test_the_dataset_folder_is_shared_while_the_runs_last(box, exists):
    write(box, {"data/.gitkeep": ""} if exists else {})
    meet = "mkdir -p data; touch data/${{ n }}; until [ $(ls data | wc -l) = 3 ]; do sleep 0.1; done"
    assert box.launch(box.job(f"{THREE}timeout: 60s\ncommand: {meet}")).returncode == 0
    assert sorted(os.listdir(box.dir)) == ["data", "job.yaml"]


@one_kind
def test_a_dataset_folder_that_stays_empty_is_not_left_in_the_project(box):
    assert box.launch(box.job(f"{THREE}command: ls ./dataset/")).returncode == 0
    assert os.listdir(box.dir) == ["job.yaml"]


@one_kind
def test_a_job_that_is_alone_works_in_the_project_and_an_edit_marks_its_hash(box):
    write(box, {"eval.sh": "echo first"})
    job = box.job(f"gpus: 0\ncommand: touch begun.txt; {HOLD}; sh eval.sh")
    job_id = detach(box, job)
    until((box.dir / "begun.txt").exists)
    submitted = history(box).get(job_id).code_hash
    write(box, {"eval.sh": "echo second"})
    release(box)
    assert box.launch("wait", job_id, "--json").json["code_hash"] == f"{submitted}-edited"


@one_kind
def test_what_runs_wrote_is_not_code_and_other_seeds_are_not_other_code(box):
    write(box, {"train.sh": "echo $1 >best_params.yaml; mkdir -p exp; echo $1 >exp/$1.json"})
    first = box.launch(box.job("gpus: 0\ncommand: sh train.sh 1"), "--json").json
    second = box.launch(box.job("gpus: 0\ncommand: sh train.sh ${{ n }}\nsweep: {n: [2]}", "other.yaml"), "--json").json
    third = box.launch(box.job("gpus: 0\ncommand: sh train.sh 3"), "--json").json
    assert first["code_hash"] == second["code_hash"] == third["code_hash"]


@pytest.mark.parametrize("parent_keys", ["", "sweep: {n: [1]}"], ids=["in place", "in a view"])
def test_a_job_sees_what_the_job_before_it_wrote_in_place_of_a_frozen_file(box, parent_keys):
    write(box, {"params.yaml": "old\n", "model.yaml": "as submitted\n"})
    parent = detach(box, box.job(f"gpus: 0\ncommand: {HOLD}; echo tuned >params.yaml\n{parent_keys}"))
    child = detach(box, box.job("gpus: 0\ncommand: cat params.yaml model.yaml"), "--after", parent)
    reaches(box, parent, "running")
    write(box, {"model.yaml": "edited\n"})
    release(box)
    assert printed(box, box.launch("wait", child, "--json").json) == ["tuned\nas submitted\n"]


def test_a_file_that_the_user_changed_meanwhile_stays_as_the_user_has_it(box):
    write(box, {"table.tex": "old\n", "unneeded.bin": "kept"})
    job_id = detach(box, box.job(f"gpus: 0\nsweep: {{n: [1]}}\ncommand: echo run >table.tex; rm unneeded.bin; {HOLD}"))
    reaches(box, f"{job_id}-1", "running")
    write(box, {"table.tex": "mine\n"})
    release(box)
    (run,) = box.launch("wait", job_id, "--json").json["runs"]
    assert [(box.dir / name).read_text() for name in ("table.tex", "unneeded.bin")] == ["mine\n", "kept"]
    assert Path(run["output_dir"], "project/table.tex").read_text() == "run\n"
    assert "somebody else has changed table.tex" in run["warnings"][0]


@pytest.mark.parametrize("keys", ["", "snapshot: true"])
def test_a_runs_files_are_its_own_across_attempts_and_a_resume(box, keys):
    save = "echo $(cat last.pt 2>/dev/null) ${{ n }} >new; mv new last.pt; cat last.pt >~/copy"
    fail = "echo 'OSError: [Errno 98] Address already in use'; exit 1"
    first = box.launch(box.job(f'{THREE}{keys}\nretries: 1\ncommand: "{save}; {fail}"'), "--json").json
    again = box.launch("rerun", first["id"], "--resume", "--json").json
    for place in ("project/last.pt", "home/copy"):
        assert [Path(run["output_dir"], place).read_text() for run in again["runs"]] == [
            "1 1 1 1\n",
            "2 2 2 2\n",
            "3 3 3 3\n",
        ]
    assert os.listdir(box.dir) == ["job.yaml"]


def test_a_successor_moves_the_files_of_runs_that_ended_without_a_supervisor(box):
    job_id = detach(box, box.job(f"{THREE}command: {HOLD}; echo ${{{{ n }}}} >>all.txt; echo >${{{{ n }}}}.pt"))
    until(lambda: len([each for each in box.containers() if each["State"] == "running"]) == 3)
    kill_supervisor(box, job_id)
    release(box)
    until(lambda: all(each["State"] == "exited" for each in box.containers()))
    assert box.launch("wait", job_id).returncode == 0
    assert (sorted((box.dir / "all.txt").read_text().split()), len(list(box.dir.glob("*.pt")))) == (["1", "2", "3"], 3)


@one_kind
def test_snapshot_false_puts_every_run_in_the_project_as_it_is(box):
    write(box, {"run.sh": "echo old"})
    job_id = waiting(box, box.job(f"{THREE}snapshot: false\ncommand: sh run.sh"))
    write(box, {"run.sh": f"echo $LAUNCH_PARAM_n >>seen; {MEET}; sort seen"})
    record = finished(box, job_id)
    assert printed(box, record) == ["1\n2\n3\n"] * 3
    assert record["runs"][0]["code_hash"] == f"{record['code_hash']}-edited"


def test_metrics_are_found_among_a_runs_own_files(box):
    write(box, {"metrics.json": '{"acc": 0}'})
    job = box.job(THREE + """command: '[ ${{ n }} = 3 ] || echo "{\\"acc\\": ${{ n }}}" >metrics.json'""")
    assert [run["metrics"] for run in box.launch(job, "--json").json["runs"]] == [{"acc": 1}, {"acc": 2}, {}]


@one_kind
def test_what_a_job_saves_in_its_home_is_kept_and_named_but_no_cache(box):
    done = box.launch(
        box.job("gpus: 0\ncommand: mkdir ~/ckpt ~/.cache; echo x | tee ~/ckpt/best.pt ~/.cache/y"), "--json"
    )
    output = Path(done.json["output_dir"])
    assert [str(file.relative_to(output)) for file in output.glob("*/**/*") if file.is_file()] == ["home/ckpt/best.pt"]
    assert "~/ckpt is kept under home/" in done.stderr


@pytest.mark.parametrize("user", ["caller", "root", "1234:1234"])
@one_kind
def test_an_ordinary_users_results_move_back_whoever_the_job_runs_as(box, user):
    box.dir.chmod(0o777)
    job = box.job(f"{THREE}user: '{user}'\ncommand: mkdir -p out; echo ${{{{ n }}}} >out/${{{{ n }}}}")
    assert box.launch(job, user=2001).returncode == 0
    assert sorted((file.name, file.stat().st_uid) for file in box.dir.glob("out/*")) == [(n, 2001) for n in "123"]
    if user != "1234:1234":
        assert box.launch("clean", "--older-than", "0s", "--yes", user=2001).returncode == 0


@one_kind
def test_two_users_in_one_project_keep_their_own_files(box):
    box.dir.chmod(0o777)
    job = box.job(f"gpus: 0\ncommand: umask 0; id -u >best.pt; {HOLD}; cat best.pt")
    jobs = {}
    for user in (2001, 2002):
        jobs[user] = detach(box, job, user=user)
        reaches(box, jobs[user], "running", user)
    release(box)
    assert [box.launch("logs", "-f", job, user=user).stdout for user, job in jobs.items()] == ["2001\n", "2002\n"]


@one_kind
def test_each_content_is_stored_once_and_goes_with_the_last_job_that_has_it(box):
    write(box, {"a.py": "same", "b/a.py": "same"})
    store, job = Path(box.env["LAUNCH_STATE_DIR"], "code"), box.job("gpus: 0\ncommand: 'true'")
    box.launch(job), box.launch(job)
    assert sorted(file.read_text() for file in store.glob("??/*")) == [job.read_text(), "same"]
    box.launch("clean", "--older-than", "0s", "--yes")
    assert list(store.glob("??/*")) == []


@one_kind
def test_the_same_code_runs_after_the_project_is_gone(box):
    write(box, {"gone/run.sh": "echo stored"})
    job_id = box.launch(box.job("gpus: 0\ncode: gone\ncommand: sh run.sh; rm run.sh"), "--json").json["id"]
    (box.dir / "gone").rmdir()
    assert box.launch("rerun", job_id, "--same-code").stdout == "stored\n"


@one_kind
def test_prepare_and_the_image_come_from_the_code_as_it_was_submitted(box):
    write(box, {"prep.sh": "echo old >made.csv", "setup.sh": "old\n"})
    write(box, {"Dockerfile": "FROM nvcr.io/nvidia/pyg:23.11-py3\nCOPY setup.sh /\n"})
    job_id = waiting(box, box.job("gpus: 0\nimage: {build: .}\nprepare: sh prep.sh\ncommand: cat made.csv /setup.sh"))
    write(box, {"prep.sh": "exit 1", "setup.sh": "new\n"})
    assert printed(box, finished(box, job_id)) == ["old\nold\n"]
    box.launch("clean", "--images", "--older-than", "0s", "--yes")


def test_a_rerun_of_the_failed_runs_neither_loads_nor_replaces_anothers_checkpoint(box):
    script = "[ ! -e best.pt ]; [ ${{ n }} = 1 ] || [ -e /workspace/data/mended ]; echo ${{ n }} >best.pt"
    first = box.launch(box.job(f"gpus: 0\nsweep: {{n: [1, 2]}}\ncommand: '{script}'"), "--json").json
    Path(box.env["LAUNCH_DATA_DIR"], "mended").touch()
    (again,) = box.launch("rerun", first["id"], "--failed", "--json").json["runs"]
    assert ((box.dir / "best.pt").read_text(), Path(again["output_dir"], "project/best.pt").read_text()) == (
        "1\n",
        "2\n",
    )


def test_what_a_script_appends_to_hides_no_folder_and_a_log_of_its_own_is_not_joined(box):
    script = (
        'cat ckpt/pre.pt; echo x >>ckpt/"$1".log; mkdir new; echo $1 >>new/all.txt; echo a >own.csv; seq 2 >>own.csv'
    )
    write(box, {"ckpt/pre.pt": "pretrained\n", "run.sh": f"set -e; {script}; echo $1 >>own.csv"})
    record = box.launch(box.job(THREE + "command: sh run.sh ${{ n }}"), "--json").json
    assert (record["state"], printed(box, record)) == ("succeeded", ["pretrained\n"] * 3)
    assert ((box.dir / "new/all.txt").read_text(), (box.dir / "own.csv").exists()) == ("1\n2\n3\n", False)


@one_kind
def test_a_script_that_downloads_only_if_its_folder_is_missing_still_does(box):
    job = box.job(f"{THREE}command: if [ ! -d data ]; then mkdir data; echo 1 >data/edges; fi; cat data/edges")
    assert (box.launch(job).returncode, (box.dir / "data/edges").read_text()) == (0, "1\n")


@one_kind
def test_code_in_an_output_folder_or_that_a_run_has_changed_is_still_frozen(box):
    write(box, {"exp/train.sh": "cat config.yaml", "config.yaml": "first\n"})
    box.launch(box.job("gpus: 0\ncommand: sed -i s/first/second/ config.yaml"), "--output", "exp")
    job_id = waiting(box, box.job("gpus: 0\ncommand: sh exp/train.sh"), "--output", "exp")
    write(box, {"exp/train.sh": "exit 1", "config.yaml": "third\n"})
    assert printed(box, finished(box, job_id)) == ["second\n"]


@one_kind
def test_results_in_a_read_only_folder_move_too(box):
    box.dir.chmod(0o777)
    done = box.launch(box.job(THREE + "command: mkdir o; echo >o/${{ n }}; chmod -R a-w o"), "--json", user=2001)
    assert (done.json["warnings"], sorted(os.listdir(box.dir / "o"))) == ([], ["1", "2", "3"])


@one_kind
def test_a_job_that_writes_several_files_of_metrics_has_a_row_for_each(box):
    script = """for n in 1 2; do mkdir $n; echo "{\\"acc\\": \\"$n\\"}" >$n/m.json; done"""
    box.launch(box.job(f"gpus: 0\nmetrics: '*/m.json'\ncommand: |\n  {script}"))
    rows = [(row["parameters"], row["metrics"]) for row in box.launch("results", "job", "--json").json]
    assert rows == [({"file": "1/m.json"}, {"acc": 1}), ({"file": "2/m.json"}, {"acc": 2})]
