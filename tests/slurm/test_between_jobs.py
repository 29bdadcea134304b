"""What jobs on a cluster have to do with each other: output folders, prepared data and `--after`."""

from tests.bench import until
from tests.bench.runs import HOLD, release


def test_an_output_folder_is_refused_until_its_job_has_ended(login):
    login.job(f"gpus: 0\ncommand: {HOLD}")
    output = login.home / "out"
    login.detach("job.yaml", "--output", output)
    assert login.launch("job.yaml", "--output", output, "--detach", "--json").json["error"]["kind"] == "output_in_use"
    release(login)
    until(lambda: not login.cluster.jobs(), 90)
    assert login.launch("job.yaml", "--output", output).returncode == 0


def test_each_job_gets_what_its_own_recipe_makes(login):
    def write_script(value):
        (login.dir / "prep.sh").write_text(f"mkdir /workspace/data/splits; echo {value} > /workspace/data/splits/f")

    login.job("gpus: 0\nprepare: {command: sh prep.sh, creates: splits}\ncommand: cat /workspace/data/splits/f")
    for value in "ab":
        write_script(value)
        assert login.launch("job.yaml").stdout == f"{value}\n"
    first = login.detach(login.job(f"gpus: 0\ncommand: {HOLD}", "hold.yaml"))
    waiting = login.detach("job.yaml", "--after", first["id"])
    write_script("c")
    release(login)
    assert login.launch("logs", "-f", waiting["id"]).stdout == "b\n"


def test_a_rerun_waits_for_the_rerun_that_completes_a_sweep(login):
    login.job(f"""
        gpus: 0
        command: |
          [ ${{{{ n }}}} = 1 ] || {{ [ -e mended ] && {HOLD}; }} && echo $LAUNCH_JOB_ID > /workspace/output/f
        sweep: {{n: [1, 2]}}
    """)
    sweep = login.launch("job.yaml", "--json").json["id"]
    reader = login.job("gpus: 0\ncommand: cat /workspace/input/job/*/f", "read.yaml")
    assert login.launch(reader, "--after", sweep).returncode == 125
    (login.dir / "mended").touch()
    again = login.detach("rerun", sweep, "--failed")["id"]
    waiting = login.detach("rerun", "read")["id"]
    release(login)
    assert login.launch("logs", "-f", waiting).stdout.split() == [f"{sweep}-1", f"{again}-2"]
