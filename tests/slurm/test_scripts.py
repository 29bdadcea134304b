"""Scripts, images and locales that users bring, on a real cluster."""

from contextlib import closing

import pytest

from tests.bench import Registry

pytestmark = pytest.mark.xdist_group("slurm")


def test_a_script_runs_as_its_first_line_says_with_its_sbatch_lines_in_any_locale(login):
    login.job("", "größe.sh").write_text(
        "#!/bin/sh -e\n#SBATCH -J Zürich -c 2\necho $1 $SLURM_CPUS_PER_TASK\n(exit 3)\n:"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    done = login.launch("größe.sh", "--image", login.sandbox, "--gpus", "0", "--", "北京", env=locale)
    assert (done.returncode, done.stdout, "Zürich" in done.stderr) == (3, "北京 2\n", True), done.stderr


@pytest.mark.parametrize("entrypoint", ["echo", "false"])
def test_an_entrypoint_that_does_not_run_the_command_fails_the_job(login, tmp_path, entrypoint):
    with closing(Registry(tmp_path)) as registry:
        image = registry.publish(login.docker, login.image(entrypoint=entrypoint))
        job = login.job(f"image: {image}\ngpus: 0\ncommand: echo ran")
        kept, dropped = login.launch(job), login.launch(job, "--set", "entrypoint=[]")
    assert (kept.returncode, "`entrypoint: []`" in kept.stderr) == (65, True), kept.stderr
    assert dropped.stdout == "ran\n"
