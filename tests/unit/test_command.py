"""Commands are run by real shells here: what matters is what the program receives."""

import os
import shutil
import signal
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
        """printf %s "$(case x in x) printf '[%s]' ${{ v }};; esac)" """,
        """printf %s "$(case x in (y) ;; y|x) printf '[%s]' '${{ v }}';; esac)" """,
        """: "$(if :; then case x in x) case y in y) echo esac;; esac;; esac; fi)'"; printf '[%s]' '${{ v }}'""",
        """: "$(echo case x in y)'"; printf '[%s]' '${{ v }}'""",
        ": ${X:-a #b}; printf '[%s]' ${{ v }}",
        ": ${X:-a #b} ${#X} ${X:-<<E}\nprintf '[%s]' '${{ v }}'",
        """: "${X:-"it's"}" "$(: ${X:-)})"; printf '[%s]' '${{ v }}'""",
        "printf '[%s]' ${X:-${{ v }}}",
        "printf '[%s]' ${X:-'${{ v }}'}",
        """printf '[%s]' "${X:-${{ v }}}" """,
        """printf '[%s]' "${X:-"${{ v }}"}" """,
        """printf '[%s]' "`printf %s '${{ v }}'`" """,
        "cat <<END | head -c -1\n[$(printf %s ${{ v }})]\nEND\n",
    ],
)
@pytest.mark.parametrize("value", [HOSTILE, ""])
def test_a_sweep_value_stays_text(command, value, tmp_path):
    assert run(command, value=value, cwd=tmp_path).stdout.decode() == f"[{value}]"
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
        "python t.py | python plot.py",
        "python t.py | some-filter",
        "python t.py > log; grep loss log | tail -1",
        "python t.py && cp best.pt out",
        "python t.py | while read line; do echo $line; done",
        "for i in 1; do python t.py; done | grep loss",
        "(python t.py) | grep loss",
        "{ python t.py; } | grep loss",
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


@pytest.mark.parametrize(
    "command",
    [
        "sh run.sh | grep loss",
        "sh run.sh 2>&1 | tee /dev/null | /usr/bin/grep -E 'loss|acc' | tail -1 # note",
        "sh run.sh |&\n  LC_ALL=C grep loss",
        "sh run.sh \\\n  | grep loss",
        "true | true; yes | sh run.sh | grep loss",
        "false || echo y | sh run.sh",
        "(echo y; echo n) | sh run.sh",
        "sh run.sh <<E | grep loss\na | b\nE\n",
    ],
)
def test_arguments_reach_the_program_of_a_pipe(command, tmp_path):
    (tmp_path / "run.sh").write_text('echo loss "$@"')
    assert run(command, ["--lr", "3"], cwd=tmp_path).stdout == b"loss --lr 3\n"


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


@pytest.fixture(params=["bash", "busybox"])
def shell(request, tmp_path, monkeypatch):
    """Leave only busybox's programs on the PATH, with or without bash."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("sh", "yes", "head", "cat", "tee", "seq", "sleep", "grep", "time", "wc"):
        (folder / name).symlink_to(shutil.which("busybox"))
    if request.param == "bash":
        (folder / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(folder))


@pytest.mark.usefixtures("shell")
@pytest.mark.parametrize(
    ("command", "code", "printed"),
    [
        ("sh -c 'exit 3'\necho next", 3, ""),
        ("set +e\nsh -c 'exit 3'\necho next", 0, "next"),
        ("false || echo caught\nif false; then :; fi\necho next", 0, "caught next"),
        ("(exit 3) | tee /dev/null\necho next", 3, ""),
        ("yes | (exit 3)\necho next", 3, ""),
        ("yes | (exit 3) | cat\necho next", 3, ""),
        ("yes | (exit 141)\necho next", 141, ""),
        ("(exit 3) | yes | head -1\necho next", 3, "y"),
        ("(exit 3) | cat || echo caught $?", 0, "caught 3"),
        ("{ (exit 3); echo next; } | cat", 3, ""),
        ("yes | head -1", 0, "y"),
        ("yes | head -1\necho next\n(exit 3)\necho last", 3, "y next"),
        ("yes | head -1 && echo next", 0, "y next"),
        ("true && A=1 yes 2>&1 | cat |\n  head -1 || echo failed", 0, "y"),
        ("if yes | grep -q y; then echo found; fi", 0, "found"),
        ("! yes | head -1 || echo negated", 0, "y negated"),
        ('a=$(yes | head -1); b="$(yes | head -1)"; c=`yes | head -1`; echo $a$b$c', 0, "yyy"),
        ("while :; do echo y; done | head -1; echo next", 0, "y next"),
        ("first() { yes | head -1; }; first; echo next", 0, "y next"),
        ("set -- a; for x do yes $x | head -1; done", 0, "a"),
        ("case b in a|b) yes | head -1;; (c|d) ;; esac; echo next", 0, "y next"),
        ("yes $(echo is) done | head -1", 0, "is done"),
        ("true && \\\n  if true; then yes; fi | head -1", 0, "y"),
        ("cat <<E | cat # a | b\nc | d\nE\nyes | head -1", 0, "c | d y"),
        ("""echo 'a | b' ${x:-c|d} "${x:-"e|f"}" g\\|h >| /dev/stdout""", 0, "a | b c|d e|f g|h"),
        ("(exit 3) || echo $? | cat", 0, "3"),
    ],
)
def test_a_script_ends_at_its_first_failure_and_a_writers_sigpipe_is_none(command, code, printed):
    result = run(command)
    assert (result.returncode, " ".join(result.stdout.decode().split()), result.stderr) == (code, printed, b"")


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("[[ b =~ ^(a|b)$ ]] && yes |& head -1", "y"),
        ("shopt -s extglob\necho /@(dev|none)", "/dev"),
        ("for ((i = 0; i < (1 | 1); i++)) do yes | head -1; done", "y"),
        ("time { yes | head -1; }", "y"),
        ("function first { yes | head -1; }; first", "y"),
        ("sleep 1 >/dev/null 2>&1 & jobs -p | wc -l", "1"),
    ],
)
def test_pipes_are_told_from_the_rest_of_bashs_syntax(command, printed):
    result = run(command)
    assert (result.returncode, result.stdout.decode().strip()) == (0, printed), result.stderr


def test_a_script_for_the_jobs_own_shell_ends_at_its_first_failure_too():
    assert subprocess.run(arguments("(exit 3)\ntrue", entrypoint=["bash", "-c"]), check=False).returncode == 3


@pytest.mark.usefixtures("shell")
def test_a_stopped_script_waits_for_the_writer_of_a_pipe(tmp_path):
    (tmp_path / "train").write_text("trap 'sleep 0.3; : > saved; exit' TERM; echo ready; sleep 30 & wait")
    argv = arguments("sh train 2>&1 | tee log")
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as script:
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGTERM)
        assert (script.wait(), (tmp_path / "saved").exists()) == (143, True)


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
