"""A job's secrets reach it, stay the same for all its runs, and are stored and reported nowhere."""

from pathlib import Path

from tests.bench.runs import HOLD, detach, history, kill_supervisor, reaches, release

TOKEN, FROM_FILE, PASSWORD = "tok-0123456789", "file-0123456789", "pass-0123456789"
TWO_IN_TURN = f"gpus: 0\nenv_file: .env\nsweep: {{n: [1, 2]}}\nparallel: 1\ncommand: {HOLD}; echo $LR"


def stored(box):
    return b"".join(file.read_bytes() for file in Path(box.env["LAUNCH_STATE_DIR"]).rglob("*") if file.is_file())


def test_secrets_that_a_job_prints_or_has_in_its_code_are_stored_and_reported_nowhere(box):
    (box.dir / ".env").write_text(f"API_KEY={FROM_FILE}\nDB=postgres://me:{PASSWORD}@db/x\nMODEL=graph-sage-large\n")
    (box.dir / "config.yaml").write_text(f"key: {FROM_FILE}\n")
    (box.dir / "run.sh").write_text("""
        printf tok-01; sleep 0.2; echo ${WANDB#tok-01} $API_KEY $DB $MODEL
        echo "{\\"key\\": \\"$WANDB\\"}" >$LAUNCH_OUTPUT_DIR/metrics.json
        printf tok-; exit 1
    """)
    job = box.job("secrets: [WANDB]\nenv_file: .env\nprepare: echo $WANDB\ncommand: sh run.sh")
    done = box.launch(job, "--junit", "junit.xml", "--output", box.root / "out", env={"WANDB": TOKEN})
    assert done.stdout == "*** *** postgres://me:***@db/x graph-sage-large\ntok-"
    assert "config.yaml holds a secret" in done.stderr
    reported = stored(box) + (box.dir / "junit.xml").read_bytes() + done.stderr.encode()
    assert [secret for secret in (TOKEN, FROM_FILE, PASSWORD) if secret.encode() in reported] == []


def test_a_successor_that_lacks_a_secret_still_masks_it(box):
    job_id = detach(box, box.job(f"secrets: [WANDB]\ncommand: {HOLD}; echo $WANDB"), env={"WANDB": TOKEN})
    reaches(box, job_id, "running")
    box.launch("exec", job_id, "--", "true")
    kill_supervisor(box, job_id)
    release(box)
    assert box.launch("logs", "-f", job_id).stdout == "***\n"


def test_all_runs_get_the_env_file_as_it_was_at_submission(box):
    (box.dir / ".env").write_text("LR=first")
    job_id = detach(box, box.job(TWO_IN_TURN))
    (box.dir / ".env").write_text("LR=second")
    release(box)
    box.launch("wait", job_id)
    assert [box.launch("logs", f"{job_id}-{n}").stdout for n in (1, 2)] == ["first\n"] * 2


def test_a_successor_holds_the_runs_until_the_env_file_is_as_it_was(box):
    (box.dir / ".env").write_text("LR=first")
    job_id = detach(box, box.job(TWO_IN_TURN))
    reaches(box, f"{job_id}-1", "running")
    kill_supervisor(box, job_id)
    (box.dir / ".env").write_text("LR=second")
    assert "its env files to have the values of its submission" in box.launch("recover").stdout
    assert history(box).get(f"{job_id}-2").hold_reason == "env_file_changed"
    (box.dir / ".env").write_text("# restored\nLR=first")
    release(box)
    box.launch("recover")
    assert box.launch("logs", "-f", f"{job_id}-2").stdout == "first\n"
