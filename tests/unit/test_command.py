"""Commands are run by real shells here: what matters is what the program receives."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.job import Job
from launcher.job.advice import file_warnings
from launcher.job.command import arguments, check_command, needs_group_signal

HOSTILE = "a b'c\"; touch pwned; $(touch pwned) `touch pwned` \\ * $HOME\n${{ v }}"


def run(command, args=(), value="", cwd=None):
    argv = arguments(command, args, {"v": value})
    env = os.environ | {"LAUNCH_PARAM_v": value}
    return subprocess.run(argv, env=env, cwd=cwd, capture_output=True, check=False)


@pytest.mark.parametrize(
    "command",
    [
        "printf '[%s]' ${{ v }}",
        'printf "[%s]" "${{v}}"',
        "printf '[%s]' '${{ v }}'",
        "printf '[%s]' $'${{ v }}'",
        """printf '[%s]' "$(printf %s ${{ v }})" """,
        "# it's a comment\nprintf '[%s]' ${{ v }}",
        ": \\'; printf '[%s]' ${{ v }}",
        "cat <<END | head -c -1\n[${{ v }}]\nEND\n",
        ": <<'END'\nit's\nEND\nprintf '[%s]' ${{ v }}",
        ("printf", "[%s]", "${{ v }}"),
    ],
)
def test_a_sweep_value_stays_text(command, tmp_path):
    assert run(command, value=HOSTILE, cwd=tmp_path).stdout.decode() == f"[{HOSTILE}]"
    assert not list(tmp_path.iterdir())


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.text(st.characters(exclude_characters="\0", codec="utf-8")), min_size=1, max_size=3))
def test_any_arguments_arrive_exactly(args):
    assert run("printf '%s\\0'", args).stdout.decode().split("\0")[:-1] == args


@pytest.mark.parametrize(
    "command",
    [
        "echo a\n",
        "echo a 2>&1 | tee -a /dev/null\n",
        "echo a # note\n\n# more\n",
        "true; echo a;",
        "echo \\\n  a",
        'echo a "$@" && true',
        "echo a <<E\nx\nE\n",
        '# pass "$@" on\necho a',
        'echo a # "$@"',
        ": '$@'; echo a",
        ": \\$@; echo a",
        ": <<'E'\n$@\nE\necho a",
        'log() { : "$@"; }; log start; echo a',
        'function log {\n  { : "${*}"; }\n}\necho a',
        'log() ( : "$@" ); echo a',
        'train() { echo a "$@"; }\ntrain',
        'train() { echo a "$@"; }; train "$@"; true',
        'set -- a "$@"; echo "$@"',
        """sh -c 'echo a "$@"' sh""",
        """eval 'echo a "$@"'""",
        ("sh", "-c", 'echo a "$@"', "sh"),
        ("sh", "-c", 'echo a "$0"'),
    ],
)
def test_arguments_reach_the_last_command(command):
    assert run(command, ["lr=0.1"]).stdout == b"a lr=0.1\n"


@pytest.mark.parametrize(
    "command",
    [
        "train() { python t.py; }; train",
        'train() { python t.py "$@"; }; train; echo done',
        'train() { python t.py "$@"; }; if true; then train; fi',
        "for i in 1; do python t.py; done > log 2>&1",
        "python t.py || true",
        "python t.py; A=1",
        "python t.py & wait",
        "python t.py\nexit 0",
        'set -- a; python t.py "$@"',
        "bash -lc 'python t.py' > log",
        """sh -c 'python t.py "$@"'""",
        ("/bin/bash", "-c", "python t.py"),
        ("sh", "-c", 'python t.py # "$@"', "sh"),
    ],
)
def test_arguments_that_no_program_would_get_are_refused(command):
    check_command(Job("", "", "", command))
    with pytest.raises(ValueError, match=r"\$@"):
        check_command(Job("", "", "", command, ("--lr", "3")))


@pytest.mark.parametrize("command", ["sh run.sh -c config.yaml", ("sh", "run.sh", "-c", "config.yaml")])
def test_a_scripts_own_option_c_is_not_the_shells(command, tmp_path):
    (tmp_path / "run.sh").write_text('echo "$@"')
    assert run(command, ["lr=0.1"], cwd=tmp_path).stdout == b"-c config.yaml lr=0.1\n"


@pytest.mark.parametrize(
    ("command", "warns"),
    [
        ("python t.py && echo done", True),
        ('echo "with $@"; python t.py', True),
        ('echo "with $@"; python t.py "$@"', False),
        ("echo starting; python t.py", False),
        ("echo", False),
    ],
)
def test_arguments_that_are_only_printed_get_a_warning(command, warns):
    assert any("only printed" in warning for warning in file_warnings(Job("", "", "", command, ("x",)))) == warns


def test_a_failure_inside_a_pipe_fails_the_job():
    assert run("(exit 3) | tee /dev/null").returncode == 3


@pytest.mark.parametrize(
    ("command", "args", "said"),
    [
        ("echo $(( ${{ v }} + 1 ))", (), "arithmetic"),
        ("cat <<'E'\n${{ v }}\nE", (), "LAUNCH_PARAM_v"),
        ("for i in 1; do echo; done", ("x",), r"\$@"),
    ],
)
def test_what_cannot_be_done_safely_is_refused(command, args, said):
    with pytest.raises(ValueError, match=said):
        check_command(Job("", "", "", command, args, sweep={"v": ("1", "a[$(reboot)]")}))


def test_whole_numbers_work_in_arithmetic():
    assert run("echo $(( (${{ v }} + 1) * 2 ))", value="3").stdout == b"8\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (("python3", "-u", "t.py", "python"), ("torchrun", "-n", "t.py", "python")),
        ("A=1 python -m pkg.train 'python x'", "A=1 torchrun -n -m pkg.train 'python x'"),
        ("/usr/bin/python3.10 t.py", "torchrun -n t.py"),
    ],
)
def test_torchrun_takes_the_place_of_python(command, expected):
    argv = arguments(command, torchrun=["torchrun", "-n"])
    assert (argv if isinstance(command, tuple) else argv[3]) == expected


@pytest.mark.parametrize(
    ("command", "group"),
    [("python t.py 'a;b'\n", False), ("a | b", True), ("a\nb", True), (("a", "|"), False)],
)
def test_only_a_shell_that_stays_needs_the_whole_group_signalled(command, group):
    assert needs_group_signal(command) == group
