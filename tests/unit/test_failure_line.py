"""The line that matters in a failed job's output, and the place in the user's own code."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli.describe import why
from launcher.diagnosis import Diagnosis, Failure, find_failure
from launcher.job import Job
from launcher.runs.log import Excerpt, Stream
from launcher.runs.record import Record
from tests.unit.test_diagnosis import H100_LOGS, PEER, SPAWN, TORCHRUN, TRAINING, traceback

LIBRARY = "/usr/local/lib/python3.10/dist-packages/torch/x.py"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
BAR = "\r 10%|#  | 1/10 [00:01<00:09,  1.00it/s]"
KEY = traceback("KeyError: 'y'", "/workspace/project/./src/model.py")
FOUND = Failure("KeyError: 'y'", "src/model.py:9")
HYDRA_ADVICE = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
EXITED = traceback("RuntimeError: Pin memory thread exited unexpectedly", LIBRARY)

PROGRAMS = [
    ("import json\njson.loads('x')", "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)", 2),
    ("x = 1\ndef f(:", "SyntaxError: invalid syntax", 2),
    ("next(iter([]))", "StopIteration", 1),
    ("class Diverged(Exception): pass\nraise Diverged('at 3')", "Diverged: at 3", 2),
    (
        "raise ValueError('these differ:\\n\\tconv1.weight\\n\\tconv2.weight')",
        "ValueError: these differ: conv1.weight",
        1,
    ),
    ("try:\n    {}['a']\nexcept KeyError as e:\n    raise ValueError('no a') from e", "ValueError: no a", 4),
    (
        "import atexit\natexit.register(print, 'Run saved.\\nGoodbye\\n' * 30)\n1 / 0",
        "ZeroDivisionError: division by zero",
        3,
    ),
    (
        "import multiprocessing as m\ndef f(x):\n    return x[1]\nm.get_context('fork').Pool(1).map(f, [[]])",
        "IndexError: list index out of range",
        3,
    ),
    ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", "go.py: error: unrecognized arguments: -x", None),
    ("print('loading')\nexit('the graph is empty')", "the graph is empty", None),
    ("import subprocess\nsubprocess.run('echo no graph here; exit 2', shell=True, check=True)", "no graph here", None),
    (
        "import ctypes, faulthandler\nfaulthandler.enable()\nctypes.string_at(0)",
        "Fatal Python error: Segmentation fault",
        3,
    ),
    ("import os\nprint('Epoch 1')\nos.kill(os.getpid(), 9)", "killed by SIGKILL", None),
    ("exit(3)", "exit 3, with no error in its output", None),
]


def run(folder, *command):
    ended = subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    output = ended.stdout.replace(str(folder), "/workspace/project")
    return find_failure(output, ended.returncode if ended.returncode > 0 else 128 - ended.returncode)


@pytest.mark.parametrize(("source", "line", "number"), PROGRAMS, ids=[each[1] for each in PROGRAMS])
def test_what_python_prints(tmp_path, source, line, number):
    (tmp_path / "go.py").write_text(source)
    assert run(tmp_path, sys.executable, "-u", "go.py") == Failure(line, number and f"go.py:{number}")


@pytest.mark.parametrize(
    ("source", "line", "where"),
    [
        ("echo start\npyhton x.py", "go.sh: line 2: pyhton: command not found", "go.sh:2"),
        ("set -u\necho $DATA_ROOT", "go.sh: line 2: DATA_ROOT: unbound variable", "go.sh:2"),
        ("cp graph.pt x || { echo Bye; exit 1; }", "cp: cannot stat 'graph.pt': No such file or directory", None),
    ],
)
def test_what_a_shell_prints(tmp_path, source, line, where):
    (tmp_path / "go.sh").write_text(source)
    assert run(tmp_path, "bash", "go.sh") == Failure(line, where)


@pytest.mark.parametrize(
    "output",
    [
        BAR + KEY + BAR,
        KEY + "wandb: ERROR could not sync\n" + "wandb: Run summary\n" * 40,
        traceback("OSError: no cache") + TRAINING * 9 + KEY,
        traceback("OSError: no cache") + DURING + KEY,
        KEY + CAUSE + traceback("KeyError: 'y'", LIBRARY),
        "".join(f"[rank1]: {line}\n" for line in KEY.splitlines()) + PEER + TORCHRUN,
        "".join(f" 3: {line}\n" for line in KEY.splitlines()) + "srun: error: n1: task 3: Exited with exit code 1\n",
        SPAWN + KEY,
        traceback("KeyError: Caught KeyError in DataLoader worker process 0.") + "Original " + KEY,
        "Error executing job with overrides: ['lr=1']\n" + KEY + HYDRA_ADVICE,
        KEY + "Exception ignored in: <function tqdm.__del__>\n" + traceback("TypeError: cannot unpack", LIBRARY),
        KEY + "terminate called without an active exception\nAborted (core dumped)\n",
        KEY.replace("KeyError", "\x1b[1;35mKeyError\x1b[0m").replace("\n", "\r\n"),
        "╭─ Traceback (most recent call last) ─╮\n│ /workspace/project/src/model.py:9 in forward │\n"
        f"│ ❱ 9 go() │\n│ {LIBRARY}:1 in go │\n╰──╯\nKeyError: 'y'\n",
    ],
)
def test_the_error_is_found_among_what_surrounds_it(output):
    assert find_failure(TRAINING + output, 1) == FOUND


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("mismatched input '=' expecting <EOF>", "{}\nSee https://hydra.cc/docs for details\n" + HYDRA_ADVICE),
        (
            "RuntimeError: unable to mmap 2048 bytes",
            "Exception in thread Thread-1:\n" + traceback("{}", LIBRARY) + TRAINING[:23] + EXITED,
        ),
        ("what(): bad index", "terminate called after throwing an instance of 'c10::Error'\n  {}\nframe #0: f\n"),
        ("the graph is empty", "{}\n" + TORCHRUN),
        ("the loss is nan", BAR * 30 + "{}\n" + BAR),
        ("RuntimeError: NCCL error in x.cpp", traceback("{}") + "ncclSystemError: System call failed\n"),
        ("the loss is nan, stopping", traceback("OSError: no cache") + TRAINING * 20 + "{}\n"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "{}\nsrun: error: n1: task 0: Out Of Memory\n"),
    ],
)
def test_an_error_without_a_traceback_of_its_own_or_behind_a_later_one(line, output):
    assert find_failure(TRAINING + output.format(line), 1).line == line


def test_a_job_that_was_killed_did_not_end_of_its_last_error():
    assert find_failure(KEY, 137) == Failure("killed by SIGKILL")


def test_a_kernels_assertion_comes_before_the_error_that_it_causes():
    assertion = "Indexing.cu:1: select: block: [0,0,0], thread: [1,0,0] Assertion `index < size` failed."
    output = f"{assertion}\n" + traceback("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")
    assert find_failure(output, 1) == Failure(assertion, "train.py:9")


def test_what_torch_printed_on_a_real_h100():
    assert "invalid device ordinal" in find_failure((H100_LOGS / "ordinal.txt").read_text(), 1).line


@given(st.lists(st.sampled_from([KEY, PEER, TORCHRUN, CAUSE, BAR, "x" * 3000, "\n"]) | st.text()), st.integers(1, 255))
def test_any_output_gives_one_short_line(pieces, code):
    line = find_failure("".join(pieces), code).line
    assert 0 < len(line) <= 500
    assert line.splitlines() == [line]


TRACEBACK_AS_WRITTEN = [
    *("Traceback (most recent call last):\n", '  File "train.py", line 4, in <module>\n', "    ", "build()", "\n"),
    *("KeyError", ": ", "'gta'", "\n"),
]


@pytest.mark.parametrize("printed", ["Test: 0.81\n", "goodbye"])
@pytest.mark.parametrize("at", range(len(TRACEBACK_AS_WRITTEN)))
def test_stdout_that_overtakes_part_of_a_traceback_does_not_change_its_line(at, printed):
    pieces = [(Stream.STDERR, each) for each in TRACEBACK_AS_WRITTEN]
    pieces.insert(at, (Stream.STDOUT, printed))
    excerpt = Excerpt()
    for stream, text in pieces:
        excerpt.add(stream, text.encode())
    assert find_failure(str(excerpt), 1) == Failure("KeyError: 'gta'", "train.py:4")


def test_a_sweep_says_once_for_each_group_what_to_do():
    job, cause = Job("/p/job.yaml", "grid", "/p", "x"), Diagnosis("missing_module", "Add `pip: [ogb]`.")
    lacking = Failure("ModuleNotFoundError: No module named 'ogb'", "main.py:2")
    runs = [Record(f"a-{n}", "grid", job, 0, "failed", failure=lacking, diagnosis=cause) for n in (1, 2)]
    runs.append(Record("a-3", "grid", job, 0, "failed", failure=FOUND))
    assert why(Record("a", "grid", job, 0, "failed", failure=lacking, runs=tuple(runs))).splitlines() == [
        *("2 runs failed, such as a-1:", f"  {lacking}", "  missing_module: Add `pip: [ogb]`."),
        *("a-3 failed:", f"  {FOUND}"),
    ]
