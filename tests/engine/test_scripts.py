"""Scripts, images and locales that users bring, in real containers."""

import pytest

from tests.bench.images import BASH_IMAGE

NO_UTF_8 = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.mark.parametrize(("words", "line_end"), [(["go.sh", "--"], "\n"), (["--", "go.sh"], "\r\n")])
def test_a_script_runs_as_its_first_line_says(box, words, line_end):
    (box.dir / "go.sh").write_text('#!/bin/bash -ex\necho "$1"\n(exit 3)\necho went on\n', newline=line_end)
    done = box.launch("--image", BASH_IMAGE, *words, "a b")
    assert (done.returncode, done.stdout) == (3, "a b\n"), done.stderr


def test_an_sbatch_file_gets_the_cards_that_it_asks_for(box):
    box.job("#!/bin/sh\n#SBATCH --gres=gpu:2\ntrue\n", "go.sbatch")
    assert len(box.launch("go.sbatch", "--json").json["gpus"]) == 2


@pytest.mark.parametrize("keys", ["command: [touch, ran]", "command: touch ran", "prepare: 'true'\ncommand: touch ran"])
@pytest.mark.parametrize("entrypoint", [["echo"], ["sh", "-c", "exit 2"], ["sh", "-c"]])
def test_an_entrypoint_that_does_not_run_the_command_fails_the_job(box, entrypoint, keys):
    done = box.launch(box.job(f"image: {box.image(entrypoint=entrypoint)}\n{keys}"))
    assert (done.returncode != 0, "`entrypoint: []`" in done.stderr) == (True, True), done.stderr


@pytest.mark.parametrize("handing_on", ['exec "$@"', "exec $@", 'eval "$*"', 'sh -c "$*"; true', 'su -c "$*" other'])
def test_an_entrypoint_that_runs_its_arguments_is_kept(box, handing_on):
    users = "root:x:0:0::/:/bin/sh\nother:x:7:7::/:/bin/sh\n"
    files = {"/enter": f"#!/bin/sh\nexport A=set\n{handing_on}\n", "/etc/passwd": users}
    image = box.image(entrypoint="/enter", files=files)
    done = box.launch(box.job(f"image: {image}\nuser: root\ncommand: echo \"$A  'so'\""))
    assert (done.returncode, done.stdout) == (0, "set  'so'\n"), done.stderr


@pytest.mark.parametrize(
    ("entrypoint", "command", "printed"),
    [("/bin/sh", "[echo, ran]", "ran\n"), ("echo", "[train.py]", "train.py\n"), ("echo", "[--lr, 3]", "--lr 3\n")],
)
def test_a_bare_shell_runs_the_command_and_a_program_gets_what_is_none(box, entrypoint, command, printed):
    done = box.launch(box.job(f"image: {box.image(entrypoint=entrypoint)}\ncommand: {command}"))
    assert (done.returncode, done.stdout) == (0, printed), done.stderr


def test_text_is_utf_8_in_any_locale(box):
    box.job("B=ß", "größe/.env")
    keys = "name: Zürich\nenv: {A: 北京}\nenv_file: .env\nsecrets: [C]\nsweep: {v: [é]}\n"
    job = box.job(f"{keys}command: echo $A $B ${{{{ v }}}} $(echo $C | wc -c) >ü.txt", "größe/jöb.yaml")
    done = box.launch(job, "--", "ñ", env=NO_UTF_8 | {"C": "ø"})
    assert (box.dir / "größe/ü.txt").read_text() == "北京 ß é 3 ñ\n", done.stderr
    assert "Zürich" in box.launch("show", "Zürich", env=NO_UTF_8).stdout
