"""`--commands`: a file of shell commands becomes a sweep."""

import io
import shlex
import subprocess
from itertools import pairwise

import pytest

from launcher import LaunchError, load
from launcher.job.advice import file_warnings
from launcher.job.command import arguments
from launcher.job.export import as_command_line
from launcher.job.load import from_command_line, with_overrides
from launcher.results.run_settings import differing, shown_settings


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *overrides, job=None, **options):
        (tmp_path / "runs.txt").write_bytes(text.encode())
        return load(job or {}, overrides, commands="runs.txt", **options)

    return read


def lines(job):
    return [run.command for run in job.runs()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#!/bin/sh\nset -euo pipefail\n\n# it's\necho 'A'\nt 1 # one\nt '#2'", ["t 1", "t '#2'"]),
        ("\ufefft \\\r\n 1\r\nt 2\r\n", ["t  1", "t 2"]),
        ("t 1 &&\n  t 2\nt 3; t 4;\n", ["t 1 &&   t 2", "t 3 ; t 4"]),
        ("nohup t 1 >a 2>&1 &\nsleep 5\nt 2 & t 3 &\nwait\nexit 0", ["t 1 >a 2>&1", "t 2", "t 3"]),
        ("CUDA_VISIBLE_DEVICES=1 t 1\nA=b CUDA_VISIBLE_DEVICES='0' nohup t 2", ["t 1", "A=b t 2"]),
        ("export CUDA_VISIBLE_DEVICES=3\nt 1\nexport CUDA_VISIBLE_DEVICES=2 && t 2", ["t 1", "t 2"]),
        ("CUDA_VISIBLE_DEVICES= t 1", ["CUDA_VISIBLE_DEVICES= t 1"]),
        ("cd a\nt 1\nexport B=2\nt 2", ["cd a ; t 1", "cd a ; export B=2 ; t 2"]),
        ("D=Cora\nfor s in 0 1; do t $D --seed ${s}; done", ["t Cora --seed 0", "t Cora --seed 1"]),
        ("echo 1\necho 2", ["echo 1", "echo 2"]),
        ("cd a || exit 1\n[ -f x ] || t 1 || exit", ["cd a ; [ -f x ] || t 1"]),
        ("t 1\necho $(python t.py)", ["t 1", "echo $(python t.py)"]),
        ("t 1\nt 1", ["t 1", "t 1"]),
        ("t --until done; t 2", ["t --until done ; t 2"]),
        ("cd a && t 1 &\nt 2", ["cd a && t 1", "t 2"]),
        ("for s in 0 1; do echo $s; d=o$s; t $d; u & done; t 2", ["t o0 ; u", "t o1 ; u", "t 2"]),
        ("for i in 2; do CUDA_VISIBLE_DEVICES=$((i % 2)) t $i; done", ["t 2"]),
    ],
)
def test_each_command_is_a_run(read, text, expected):
    assert lines(read(text, independent=True)) == expected


@pytest.mark.parametrize(
    "text",
    [
        'A=1\nB="x  y"\nshow $A "$B" $B \'$A\' \\$A "${A}0"\nA=2\nshow $A $U$A $((A + 1))',
        'S=(1 "a b")\nfor s in "${S[@]}" ${S[@]}\ndo\n  for n in {1..2} $(seq 4 5); do show "$s" $n; done\ndone',
        'L="a b"\nfor x in $L c.yaml; do\n y=${x%.yaml}\n show $y\ndone',
        "export V=1\nshow\nV=2\nshow $V\nfor V in 3 4; do show; done\nunset V\nshow",
        "V=1\nshow $V\nexport W=0 V\nshow\nV=2\nshow",
        "i=0\nfor x in a b; do\n i=$((i + 1))\n show $i $x\ndone",
        "mkdir -p a/b\ncd a\nshow\n(cd b && show)\ncd ..\nshow 'two\nlines'",
        "A=1\nsource ./env\nshow $A",
        "A=x\nA+=y\nshow $A\nV=3 show $A",
    ],
)
def test_the_runs_do_what_bash_does_with_the_file(read, tmp_path, text):
    (tmp_path / "show").write_text('#!/bin/sh\nprintf "[%s]" "$PWD" "$V" "$@"; echo\n')
    (tmp_path / "env").write_text("A=2$A")
    (tmp_path / "show").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    runs = [subprocess.check_output(arguments(line), env=env) for line in lines(read(text, independent=True))]
    assert b"".join(runs) == subprocess.check_output(["bash", "runs.txt"], env=env)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "runs.txt: holds no command"),
        ("# none\nset -e\ncd a\n", "holds no command"),
        ("python prepare.py\npython train.py", "runs.txt:2: the lines run different programs"),
        ("python -m a.prepare\npython -m a.train", "different programs"),
        ("cd a\npython main.py\ncd ../b\npython main.py", "different programs"),
        ("t 1\necho done > flag", "different programs"),
        ("#!/usr/bin/env python\nprint(1)", "not a file of shell commands"),
        ("t 1\nif true; then t 2; fi", "runs.txt:2: `if` needs one shell"),
        ("f() {\n t 1\n}\nf", "needs one shell"),
        ("t 1\nexit\nt 2", "`exit` needs one shell"),
        ("for f in *.yaml; do t $f; done", "loop over *.yaml"),
        ("for f in a b; do t $f; done | tee log", "a `done` with nothing after it"),
        ("for i in {1..999999999}; do t $i; done", "more runs than the limit"),
        ("cd a && t 1\nt 2", "`cd a` shares a line"),
        ("cd a; t 1\nt 2", "`cd a` shares a line"),
        ('cd "$(dirname "$0")"\nt', "$0 means something else"),
        ("T=$(date +%s)\nt $T", "anew in each run"),
        ("conda activate pyg\nt", "`conda` is for the host"),
        ("t \\ \n --lr 1", "runs.txt:2: `--lr` is no command"),
        ("t 1\nt 'a\nt 3", "runs.txt:2: this command does not end"),
        ("t <<EOF\na\nEOF", "here-document"),
        ("t\xa0--lr 1", "U+00A0"),
        ("export CUDA_VISIBLE_DEVICES=\nCUDA_VISIBLE_DEVICES=0 t", "has hidden all cards"),
        ("CUDA_VISIBLE_DEVICES=0,1 t", "names 2 of the cards, and each run gets 1"),
        ("export WANDB_API_KEY=0123456789abcdef0123\nt", "the value of WANDB_API_KEY would be stored"),
        ("t ${{ lr }}", "not defined under `sweep`"),
    ],
)
def test_what_would_run_wrongly_is_refused(read, text, message):
    with pytest.raises(LaunchError) as caught:
        read(text)
    assert message in str(caught.value)


def test_one_program_needs_no_flag_however_it_is_called(read):
    assert read("python t.py\nA=1 python3 -u ./t.py --cfg b.py | tee log").grid_size == 2


def test_stdin_is_read_and_the_job_is_named_for_its_program(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"python train.py\r\n")))
    job = load({}, commands="-")
    assert (job.name, lines(job)) == ("train", ["python train.py"])


def test_a_job_file_gives_all_but_the_command_and_the_sweep(read, tmp_path):
    (tmp_path / "j.yaml").write_text("command: x\ngpus: 2\nsweep: {a: {min: 0, max: 1}}\nsamples: 3")
    job = read("CUDA_VISIBLE_DEVICES=2,3 t 1\nt 2", job="j.yaml")
    assert (job.name, job.gpus.count, lines(job)) == ("j", 2, ["t 1", "t 2"])


def test_the_lines_cross_with_other_parameters(read):
    job = read("t 1 ${{ seed }}\nt 2 ${{ seed }}", "sweep.seed=[0, 1]")
    assert (job.grid_size, list(file_warnings(job))) == (4, [])


def test_the_job_can_be_changed_and_repeated_without_the_file(read):
    job = read("t 'a, b' \"c: d\"\nt [2]")
    assert lines(with_overrides(job, ["gpus=0"])) == lines(job)
    words = shlex.split(as_command_line(job))
    overrides = [after for word, after in pairwise(words) if word == "--set"]
    assert lines(from_command_line([], overrides)) == lines(job)


def test_a_table_has_a_column_for_each_argument_that_differs(read):
    job = read("python a.py --lr=1 --seed 0 --n 5 > 0.log 2>&1\npython b.py --lr=2 --seed 1 --n 5", independent=True)
    settings = shown_settings(list(job.runs()))
    assert {name: settings[0][name] for name in differing(settings)} == {
        "command": "python a.py",
        "lr": "1",
        "seed": "0",
    }
