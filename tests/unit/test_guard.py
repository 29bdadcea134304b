"""The guard in real Python processes, against the stand-in torch on stand-in cards. The test plays the supervisor."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher.guard import CardLimit, GuardFolder
from launcher.guard.container import graph_cache
from launcher.guard.container.process import LIMITS_EXPIRE_S, allowance, visible_cards
from launcher.host.nvml import Driver
from tests.bench import until
from tests.bench.runs import read_until
from tests.bench.torch_jobs import STAND_IN_TORCH, script

PYTHON = os.environ.get("GUARD_PYTHON") or sys.executable
both_releases = pytest.mark.parametrize("release", ["2.1", "newest"])
PRINT_CAP = "sys.excepthook = lambda kind, error, trace: print(error.cap_mib)"


class Job:
    def __init__(self, machine, folder):
        self.machine, self.dir = machine, folder
        self.guard = GuardFolder(folder / "guard")
        self.guard.install("caller")
        self.processes = []
        self.allow(10_000)

    def allow(self, limit, share=4000, cards=1, age=0):
        self.uuids = self.machine.uuids[:cards]
        self.guard.publish([CardLimit(uuid, share, limit, 740, 1) for uuid in self.uuids], time.time() - age)

    def start(self, text, *options, path=(), **env):
        (file := self.dir / f"job{len(self.processes)}.py").write_text(script(text))
        env = {
            **self.machine.env,
            "PYTHONPATH": ":".join(map(str, [self.guard.path, *path, STAND_IN_TORCH])),
            **dict.fromkeys(["NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"], ",".join(self.uuids)),
            **env,
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(subprocess.Popen([PYTHON, "-B", *options, file], cwd=self.dir, env=env, **pipes))
        return self.processes[-1]

    def run(self, text, *options, **env):
        """Returns its stdout and stderr."""
        return self.start(text, *options, **env).communicate(timeout=90)

    def succeeds(self, text, **env):
        stdout, stderr = self.run(text, **env)
        assert (self.processes[-1].returncode, stderr) == (0, "")
        return stdout

    def go(self, step):
        (self.dir / step).touch()

    def allowed_mib(self, text, **env):
        """Returns the cap under which the script has run out of memory."""
        stdout, stderr = self.run(f"{PRINT_CAP}\n{text}", **env)
        assert stdout, stderr
        return pytest.approx(float(stdout), abs=1)

    def reports(self):
        return self.guard.read_reports(time.time())

    def used(self):
        return [sum(process.used_mib for process in gpu.processes) for gpu in Driver().read().gpus]


@pytest.fixture
def job(machine, tmp_path):
    job = Job(machine, tmp_path)
    yield job
    for process in job.processes:
        process.kill()
        process.communicate()


@both_releases
@pytest.mark.parametrize(
    "before",
    ["", "torch.cuda.get_device_properties(0)", "torch.cuda.mem_get_info()", "torch.cuda.set_device(0)"],
)
def test_the_very_first_allocation_is_held_to_the_limit_less_the_context(job, release, before):
    assert job.allowed_mib(f"{before}\ntake(30_000)", STAND_IN_TORCH=release) == 10_000 - 740


def test_a_job_may_overgrow_up_to_its_limit(job):
    job.succeeds("take(9000)")


@pytest.mark.parametrize(("share", "limit"), [(4000, None), (None, None)], ids=["alone", "whole card"])
def test_without_a_limit_torch_is_left_alone(job, share, limit):
    job.allow(limit, share)
    assert job.succeeds("take(39_000); print(torch._C.cards[0].fraction)") == "None\n"


def test_under_a_cap_torch_makes_do_with_less_cache(job):
    job.allow(4352)
    job.succeeds("batches()")
    [card] = job.reports()[0].cards.values()
    assert card.peak_tensors_mib == 2193
    assert card.peak_reserved_mib <= 4352 - 740


@pytest.mark.parametrize(
    ("release", "then"),
    [
        ("2.1", ""),
        ("2.1", "torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()"),
        ("newest", "torch._C._accelerator_resetPeakStats(0)"),
    ],
)
def test_a_spike_just_before_the_end_is_reported_exactly(job, release, then):
    job.succeeds(f"take(9216)\n{then}", STAND_IN_TORCH=release)
    [report] = job.reports()
    assert (report.has_ended, report.cards[job.uuids[0]].peak_tensors_mib) == (True, 9216)


def test_importing_torch_or_asking_for_the_cards_name_opens_no_context(job):
    text = "assert not torch.cuda.is_initialized(); torch.cuda.get_device_properties(); time.sleep(0.6); step('asked')"
    read_until(job.start(text).stdout, "asked")
    assert job.used() == [0] * 4


@both_releases
def test_a_rank_touches_only_its_own_card_and_stays_on_it(job, release):
    job.allow(10_000, cards=3)
    text = """
        torch.cuda.set_device(1)
        batches()
        step("grown")
        until(lambda: torch.cuda.memory_reserved() == 0)
        print(torch.cuda.current_device(), [torch._C._cuda_hasPrimaryContext(card) for card in range(3)])
    """
    process = job.start(text, STAND_IN_TORCH=release)
    read_until(process.stdout, "grown")
    job.allow(4000, cards=3)
    job.go("grown")
    assert process.communicate(timeout=90) == ("1 [False, True, False]\n", "")


def test_a_card_that_is_used_without_being_selected_is_capped_soon_after(job):
    job.allow(10_000, cards=2)
    text = "held = take(1, 'cuda:1'); until(lambda: torch._C.cards[1].fraction); take(30_000, 'cuda:1')"
    assert job.allowed_mib(text) == 10_000 - 740


def test_a_worker_that_picks_a_card_by_number_reports_for_that_card(job):
    job.allow(10_000, cards=3)
    job.succeeds("take(100)", CUDA_VISIBLE_DEVICES="2")
    assert list(job.reports()[0].cards) == [job.uuids[2]]


@both_releases
@pytest.mark.parametrize(("own", "expected"), [(0.05, 2017), (0.9, 9260)])
def test_the_lower_of_our_limit_and_the_jobs_own_wins(job, release, own, expected):
    text = f"torch.cuda.set_per_process_memory_fraction({own}); time.sleep(0.3); take(30_000)"
    assert job.allowed_mib(text, STAND_IN_TORCH=release) == expected
    assert job.reports()[0].cards[job.uuids[0]].is_capped == (own == 0.9)


def test_a_limit_in_the_allocators_settings_wins_too(job):
    env = {"STAND_IN_TORCH": "newest", "PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.05"}
    assert job.allowed_mib("take(5000)", **env) == 2017


@pytest.mark.parametrize("release", ["2.1", "2.3", "newest"])
def test_the_figures_at_an_oom_outlast_the_tensors_and_the_cap(job, release):
    text = """
        held = take(6000)
        try:
            take(5000)
        except torch.cuda.OutOfMemoryError:
            del held
            torch.cuda.empty_cache()
        step("caught")
        until(lambda: torch._C.cards[0].fraction == 1)
    """
    process = job.start(text, STAND_IN_TORCH=release)
    read_until(process.stdout, "caught")
    job.allow(None)
    job.go("caught")
    assert process.communicate(timeout=90) == ("", "")
    [card] = job.reports()[0].cards.values()
    assert (card.reserved_mib, card.cap_mib) == (0, None)
    assert (card.at_oom.reserved_mib, card.at_oom.cap_mib, card.at_oom.is_capped) == (6000, pytest.approx(9260), True)


def test_a_cap_in_the_allocators_settings_is_reported_on_a_whole_card(job):
    job.allow(None, None)
    job.run("take(5000)", STAND_IN_TORCH="newest", PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.05")
    at_oom = job.reports()[0].cards[job.uuids[0]].at_oom
    assert (round(at_oom.cap_mib), at_oom.is_capped) == (2017, False)


def test_selecting_a_card_again_runs_none_of_the_guards_steps(job):
    job.allow(10_000, cards=2)
    text = """
        hidden = []
        sys.modules["torch._dynamo"] = type("Dynamo", (), {"disable": lambda step: hidden.append(step) or step})
        torch.cuda.set_device(1)
        hidden.clear()
        for card in (1, 1, 0, 1, 0):
            torch.cuda.set_device(device=card)
        print(len(hidden), [card.fraction < 1 for card in torch._C.cards])
    """
    assert job.succeeds(text) == "1 [True, True]\n"


@pytest.mark.parametrize(("visible", "code", "printed"), [("0", 0, "1\n"), ("3", 78, ""), ("", 0, "0\n")])
def test_a_job_that_counts_its_cards_through_nvml_does_not_fall_back_to_the_cpu(job, visible, code, printed):
    stdout, _ = job.run("print(torch.cuda.device_count())", LAUNCH_GPU="given", CUDA_VISIBLE_DEVICES=visible)
    assert (job.processes[-1].returncode, stdout) == (code, printed)


def test_a_job_may_hide_its_card_once_cuda_has_found_it(job):
    text = "torch.cuda.is_available(); os.environ['CUDA_VISIBLE_DEVICES'] = '3'; torch.cuda.device_count()"
    job.succeeds(text, LAUNCH_GPU="given")


FAILED_CAPTURE = """
graph = torch.cuda.CUDAGraph()
graph.capture_begin()
torch._C.capture["is_spoilt"] = True
try:
    graph.capture_end()
except RuntimeError:
    pass
"""


@pytest.mark.parametrize(
    ("before", "env"),
    [("", {}), (FAILED_CAPTURE, {}), ("", {"STAND_IN_TORCH": "newest", "STAND_IN_ALLOCATOR": "async"})],
    ids=["plain", "after a failed capture", "cudaMallocAsync"],
)
def test_the_limit_moves_while_the_job_runs(job, before, env):
    text = f"take(1)\n{before}\nstep('small'); until(lambda: torch._C.cards[0].fraction == 1); take(39_000)"
    process = job.start(text, **env)
    read_until(process.stdout, "small")
    job.allow(None)
    job.go("small")
    assert process.communicate(timeout=90)[1] == ""


@pytest.mark.parametrize(("held", "expected"), [(100, 4000 - 740), (6000, 6000)])
def test_a_limit_that_nobody_renews_falls_to_the_share_or_the_present_use(job, held, expected):
    process = job.start(f"""
        held, before = take({held}), torch._C.cards[0].fraction
        step("holding")
        until(lambda: torch._C.cards[0].fraction < before)
        del held
        torch.cuda.empty_cache()
        time.sleep(0.6)
        {PRINT_CAP}
        take(9000)
    """)
    read_until(process.stdout, "holding")
    job.allow(10_000, age=LIMITS_EXPIRE_S)
    job.go("holding")
    assert float(process.communicate(timeout=90)[0]) == pytest.approx(expected, abs=11)


def test_a_process_with_cuda_graphs_keeps_its_cache_and_its_capture(job):
    process = job.start("""
        batches()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        step("capturing")
        time.sleep(0.6)
        graph.capture_end()
        until(lambda: torch._C.cards[0].fraction < 0.1)
        time.sleep(0.3)
        print(torch.cuda.memory_reserved() >> 20)
    """)
    read_until(process.stdout, "capturing")
    job.allow(4000)
    job.go("capturing")
    assert process.communicate(timeout=90) == ("7642\n", "")
    assert job.reports()[0].keeps_cache


def test_a_process_on_several_cards_keeps_its_cache(job):
    job.allow(10_000, cards=2)
    job.succeeds("take(1, 'cuda:0'); take(1, 'cuda:1')")
    assert job.reports()[0].keeps_cache


def test_two_processes_on_a_card_divide_the_limit(job):
    job.allow(20_000)
    first = job.start("held = take(2); step('first')")
    read_until(first.stdout, "first")
    assert job.allowed_mib("take(12_000)") == (20_000 - 740 - 512) / 2
    first.kill()
    first.wait()
    job.succeeds("take(12_000)")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_without_cuda_do_not_count_and_those_with_it_report(job, method):
    job.succeeds(f"""
        import multiprocessing
        def run(target, *args):
            worker = multiprocessing.get_context("{method}").Process(target=target, args=args)
            worker.start()
            worker.join()
            assert worker.exitcode == 0
        if __name__ == "__main__":
            run(take, 3000)
            held = take(100)
            run(time.sleep, 0.3)
    """)
    assert sorted((r.cards[job.uuids[0]].peak_tensors_mib, r.has_ended) for r in job.reports()) == [
        (100, True),
        (3000, True),
    ]


def break_the_code(job):
    (job.guard.path / "hooks.py").write_text("raise OSError('broken')")


@pytest.mark.parametrize(
    ("fault", "env", "logged"),
    [
        (lambda job: (job.guard.path / "limits.json").write_text("{"), {}, "cannot read the limits"),
        (lambda job: (job.guard.path / "limits.json").write_text('{"cards": 1}'), {}, "the guard has stopped"),
        (lambda job: None, {"STAND_IN_ALLOCATOR": "pluggable"}, "getDeviceStats"),
        (break_the_code, {}, "cannot load the guard"),
    ],
)
def test_a_fault_of_the_guards_is_logged_and_leaves_the_job_alone(job, caplog, fault, env, logged):
    fault(job)
    job.succeeds("take(30_000)", **env)
    job.reports()
    assert logged in caplog.text


def test_a_guard_that_cannot_report_still_holds_the_limit(job):
    (job.guard.path / "reports").rmdir()
    assert job.allowed_mib("take(30_000)") == 10_000 - 740


def test_whatever_the_job_puts_among_the_reports_is_skipped(job):
    reports = job.guard.path / "reports"
    os.mkfifo(reports / "1-fifo.report")
    (reports / "2-link.report").symlink_to("/dev/zero")
    (reports / "3-torn.report").write_text('1 {"pid": 3}\n')
    (reports / "4-folder.report").mkdir()
    assert job.reports() == []


def test_the_next_sitecustomize_runs_and_the_path_is_the_jobs_own(job):
    (own := job.dir / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('own')")
    said = job.succeeds("import sitecustomize; print(sitecustomize.__file__, sys.path[1])", path=[own])
    assert said.split() == ["own", f"{own}/sitecustomize.py", str(own)]


def test_an_error_in_the_next_sitecustomize_is_shown_as_usual(job):
    (job.dir / "sitecustomize.py").write_text("import missing_module")
    assert "No module named 'missing_module'" in job.run("", path=[job.dir])[1]


@pytest.mark.parametrize(("added", "finds_it"), [(":src", True), ("", False)])
def test_a_script_that_extends_an_unset_pythonpath_still_finds_the_working_folder(job, added, finds_it):
    env = {"PYTHONPATH": f"{job.guard.path}{added}", "LAUNCH_PYTHONPATH_WAS_UNSET": "1"}
    (job.dir / "show.py").write_text("import sys; import os; print(sys.path[1] == os.getcwd())")
    assert subprocess.check_output([PYTHON, job.dir / "show.py"], env=env, text=True) == f"{finds_it}\n"


def test_looking_for_torch_before_importing_it_does_not_lose_the_guard(job):
    (job.dir / "sitecustomize.py").write_text("import importlib.util; assert importlib.util.find_spec('torch').origin")
    assert job.allowed_mib("assert 'Source' in repr(torch.__spec__.loader); take(30_000)", path=[job.dir]) == 9260


def test_pythons_start_loads_no_further_module(job):
    def modules(**env):
        return set(subprocess.check_output([PYTHON, "-B", "-c", "import sys; print(*sys.modules)"], env=env).split())

    own = {b"sitecustomize", b"pyg_launch_guard", b"pyg_launch_guard.file_use", b"pyg_launch_guard.reporting"}
    assert modules(PYTHONPATH=str(job.guard.path)) - modules() <= own


def test_a_new_attempt_starts_without_the_last_ones_reports(job):
    job.succeeds("take(100)")
    until(job.reports)
    job.guard.install("1234:1234")
    assert job.reports() == []
    assert {file.stat().st_mode & 0o444 for file in Path(job.guard.path).iterdir()} == {0o444}


def process(tensors, peak_reserved=None):
    peak_reserved = peak_reserved or tensors
    return {"tensors_mib": tensors, "reserved_mib": peak_reserved if tensors else 0, "peak_reserved_mib": peak_reserved}


@pytest.mark.parametrize(
    ("limit", "own", "others", "expected"),
    [
        (10_000, process(0), [], 10_000),
        (30_000, process(0), [process(0), process(0)], 10_000),
        (10_000, process(0), [process(100)], 9900),  # A helper does not halve the share.
        (10_000, process(0), [process(8000)], 2000),
        (10_000, process(0), [process(0, 8000)], 10_000),  # The other has let go of all that it had.
        (10_000, process(0), [process(2000, 8000)], 5000),  # The other has to give up some of its cache.
        (10_000, process(2000, 8000), [process(4000)], 6000),
        (30_000, process(12_000), [process(2000)], 20_000),
    ],
)
def test_dividing_a_limit(limit, own, others, expected):
    card = {"share_mib": 10_000, "overhead_mib": 0, "measured_processes": 3}
    assert allowance(card, limit, own, others) == expected


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(None, "ab"), ("GPU-b,GPU-a", "ba"), ("1", "b"), (" 1, 0", "ba"), ("0,7,1", "a"), ("", ""), ("GPU-", "")],
)
def test_which_card_is_which(mask, expected):
    found = visible_cards(["GPU-a", "GPU-b"], {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
    assert found == [f"GPU-{letter}" for letter in expected]


@pytest.mark.parametrize(("version", "folder"), [("2.1.0a0", "/c"), ("2.6.0a0+df5bbc0", "/c/abc"), ("2.7.1", "/c")])
def test_a_torch_that_keeps_graphs_and_ignores_their_tag_gets_a_folder_for_it(monkeypatch, version, folder):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/c")
    monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", "abc")
    graph_cache.attach(SimpleNamespace(__version__=version))
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == folder


def test_the_cache_of_bytecode_does_not_show_in_a_syntax_error(job):
    (job.dir / "broken.py").write_text("def f(:")
    _, stderr = job.run("import broken", LAUNCH_BYTECODE=str(job.dir / "cache"))
    assert [line.count("broken.py") for line in stderr.splitlines() if line.startswith("  File")] == [0, 1], stderr


def test_a_full_cache_of_bytecode_harms_nothing_and_keeps_no_part_of_an_entry(job):
    (job.dir / "library.py").write_text("LR = 1")
    text = """
        import os, resource
        os.access = lambda *_: False  # Root may write to any folder.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        before = set(os.listdir("cache"))
        import library
        print(library.LR, set(os.listdir("cache")) - before)
    """
    (job.dir / "cache").mkdir()
    assert job.succeeds(text, LAUNCH_BYTECODE=str(job.dir / "cache")) == "1 set()\n"
