"""From a log's lines and a file's rows to the step that a run reports."""

import tracemalloc

import pytest

from launcher.job import Objective
from launcher.results.files import rows_in
from launcher.results.printed import OutputMatcher, reports_in
from launcher.results.selection import mean_of, select
from launcher.results.series import PRINTED, segments_of, step_name
from launcher.runs.log import Stream

PLAIN = {"val": "Val: {number}", "test": "Test: {number}"}
NUMBERED = {"epoch": "Epoch: {number}", **PLAIN}
VAL = Objective("max", "val")
ATTEMPT, TAKEOVER = (Stream.MESSAGE, b"starting job (a1): no GPU"), (Stream.WARNING, b"its supervisor ended and so on")


def lines(*triples):
    return "".join(f"Epoch: {epoch:03}, Val: {val}, Test: {test}\n" for epoch, val, test in triples)


def printed(*parts, patterns=NUMBERED):
    frames = [(Stream.STDOUT, part.encode()) if isinstance(part, str) else part for part in parts]
    return list(segments_of(reports_in(frames, patterns), PRINTED, step_name(patterns)))


def chosen(segments, objective=VAL):
    return [each.metrics for each in select(segments, objective).measurements]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([lines((1, 5, 10), (2, 7, 20), (3, 7, 30), (4, 6, 40))], [(2, 7, 20)]),
        ([lines((1, 5, 10), (2, "nan", "nan"))], [(1, 5, 10)]),
        (["Epoch: 1\nVal: 7\nTest: 10\nEpoch: 2\nVal: 6\nTest: 20\n"], [(1, 7, 10)]),
        (["Epoch: 1 Val: 7\nEpoch: 2 Val: 6\nTest: 99\n"], [(1, 7, 99)]),
        (["Epoch: 1 Val: 5 Test: 1\rEpoch: 2 Val: 9 Test: 1\rEpoch: 2 Val: 4 Test: 2\n"], [(1, 5, 1)]),
        ([lines((1, 5, 10), (2, 6, 20), (1, 9, 30), (2, 8, 40)), "Best Val: 99, Test: 99\n"], [(2, 6, 20), (1, 9, 30)]),
        ([lines((1, 8, 10), (2, 9, 20), (3, 9, 30)), ATTEMPT, lines((2, 7, 50), (3, 6, 60))], [(1, 8, 10)]),
        ([lines((1, 8, 10), (2, 9, 20)), ATTEMPT, lines((1, 7, 50), (2, 6, 60))], [(1, 7, 50)]),
        ([lines((1, 5, 10), (2, 6, 20)), TAKEOVER, lines((1, 5, 10), (2, 6, 20), (3, 7, 30))], [(3, 7, 30)]),
        (["Epoch: 1, Val: 0.", "75, Test: 1\nEpoch: 2, Val: 0.5, Test: 2"], [(1, 0.75, 1)]),
        (["Epoch: 1\nVal: 7\nTest: 1\nEpoch: 2\nVal: 6\nTest: 2\nBest Val: 8\n"], [(1, 7, 1)]),
        (["Epoch: 1 Val: 7\nEpoch: 2 Val: 6\nEpoch: 3 Val: 5\nBest Epoch: 1 Val: 7 Test: 9\n"], [(1, 7, 9)]),
        (["Epoch: 1 Val: 7\nEpoch: 2 Val: 6\n", ATTEMPT, "Test: 9\n"], [(1, 7, 9)]),
    ],
    ids=[
        *("the first best", "it diverges", "a line for each", "a test at the end", "a progress bar"),
        *("repetitions and a summary", "a resumed attempt", "a fresh attempt", "a takeover", "a line in pieces"),
        *("a summary after own lines", "a summary that names its step", "an attempt that only tests"),
    ],
)
def test_the_values_come_from_the_step_with_the_best_objective(parts, expected):
    assert chosen(printed(*parts)) == [dict(zip(NUMBERED, each, strict=True)) for each in expected]


@pytest.mark.parametrize(
    "bar",
    [
        "Training Epoch:   0%|          | 0/1 [00:00<?, ?it/s]\rTraining Epoch: 100%|███| 1/1 [00:00<00:00, 9.61it/s]",
        "Val:  45%|####5     | 4.50k/10.0k [00:01<00:01, 3.00kit/s]",
        "Test: 100% 8/8 [00:01<00:00,  8.00it/s]",
        "Test: 30it [00:01, 30.00it/s]",
    ],
)
def test_the_progress_of_a_bar_is_no_metric(bar):
    output = "".join(f"{bar}\n{lines(each)}" for each in [(1, 5, 10), (2, 7, 20), (3, 6, 30)]) + bar
    assert chosen(printed(output)) == [{"epoch": 2, "val": 7, "test": 20}]
    matcher = OutputMatcher(NUMBERED)
    matcher.add(Stream.STDERR, output.encode())
    assert matcher.values(is_final=True) == {"epoch": 3, "val": 6, "test": 30}


def test_a_bar_gives_the_values_around_its_progress_and_that_on_request():
    bar = "Epoch: 2 Val: 71%|Test: 70%: 100%|███| 1/1 [00:00<00:00, 9.61it/s, loss=0.5]"
    patterns = {**NUMBERED, "loss": "loss={number}", "done": r"{number}%\|█"}
    assert chosen(printed(bar, patterns=patterns)) == [{"epoch": 2, "val": 71, "test": 70, "loss": 0.5, "done": 100}]


def test_without_a_step_a_repeated_metric_begins_the_next_row():
    selection = select(
        printed("Val: 3\nTest: 1\nVal: 1\nTest: 2\nVal: 2\nTest: 3\n", patterns=PLAIN), Objective("min", "val")
    )
    assert [(each.metrics, each.step) for each in selection.measurements] == [({"val": 1, "test": 2}, 2)]


def test_without_an_objective_each_repetition_has_its_last_values():
    selection = select(printed(lines((1, 9, 9), (2, 1, 10), (1, 9, 9), (2, 3, 20))), None)
    assert mean_of(selection.measurements) == {"epoch": 2, "val": 2, "test": 15}


@pytest.mark.parametrize(
    ("parts", "patterns", "said"),
    [
        (["Epoch: 1 Val: 1 Test: 1\nEpoch: 2 Val: 2\nEpoch: 3 Val: 1 Test: 3\n"], NUMBERED, "best val has no test"),
        (["Epoch: 1 Test: 1\n"], NUMBERED, "reports no val, its objective; it has epoch, test"),
        ([lines((1, "nan", 1), (2, "nan", 2))], NUMBERED, "val is never a number"),
        ([lines((1, 1, 1), (2, 2, 2)), "Final Test: 3\n"], NUMBERED, "lines outside the steps also match test"),
        (["Val: 9\n", ATTEMPT, "Val: 1\n"], PLAIN, "only the last attempt counts"),
        ([lines((1, 1, 1), (2, 2, 2), (1, 1, 1), (2, 2, 2))], NUMBERED, "2 repetitions"),
        (["Epoch: 1 Val: 5 Test: 1\nEpoch: 2 Val: 9\n"], NUMBERED, "test was reported once and before the end"),
        ([lines(*[(1, 1, 1), (2, 2, 2)] * 2), ATTEMPT, lines((2, 1, 1))], NUMBERED, "has replaced repetitions"),
    ],
)
def test_a_doubtful_selection_says_so(parts, patterns, said):
    (problem,) = select(printed(*parts, patterns=patterns), VAL).problems
    assert said in problem


def from_file(file, text, start=0):
    file.write_text(text)
    rows = list(rows_in(str(file), start))
    return list(segments_of(rows, file.name, step_name(name for row in rows for name in row)))


def test_rows_of_one_step_are_joined_and_two_validations_in_an_epoch_are_not(tmp_path):
    table = (
        "epoch,loss,step,test,val\n0,,4,,0.9\n0,0.5,4,,\n0,,9,,0.7\n0,0.4,9,,\n1,,19,,0.8\n1,0.3,19,,\n2,,20,0.85,\n"
    )
    assert chosen(from_file(tmp_path / "m.csv", table)) == [
        {"epoch": 0, "step": 4, "val": 0.9, "loss": 0.5, "test": 0.85}
    ]


def test_a_file_and_the_printed_lines_meet_at_their_step(tmp_path):
    in_file = from_file(tmp_path / "m.jsonl", '{"epoch": 1, "f1": "10%"}\n{"epoch": 2, "f1": "20%"}\n')
    assert chosen([*in_file, *printed(lines((1, 9, 1), (2, 8, 2)))]) == [{"epoch": 1, "f1": 10, "val": 9, "test": 1}]


def test_the_rows_of_other_runs_in_a_table_are_left_out(tmp_path):
    assert chosen(from_file(tmp_path / "r.csv", "val\n9\n1\n2\n", start=len("val\n9\n"))) == [{"val": 2}]


def test_memory_does_not_grow_with_the_number_of_steps():
    def peak(steps):
        tracemalloc.start()
        reports = ({"epoch": step, "val": step / 7} for step in range(steps))
        count = sum(len(each.steps) for each in segments_of(reports, PRINTED, "epoch"))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == steps
        return most

    assert peak(50_000) < 1.2 * peak(5000)


def test_the_best_step_is_found_across_segments():
    reports = [{"epoch": step, "val": -abs(step - 3000), "test": step} for step in range(7000)]
    assert chosen(list(segments_of(reports, PRINTED, "epoch"))) == [{"epoch": 3000, "val": 0, "test": 3000}]


def test_a_text_that_never_changes_belongs_to_the_whole_run():
    parts = "On Cora\n" + lines((1, 1, 1)), ATTEMPT, "On Cora\n" + lines((2, 1, 1), (3, 2, 2))
    assert chosen(printed(*parts, patterns=NUMBERED | {"dataset": r"On (\w+)"}))[0]["dataset"] == "Cora"


def test_rows_of_different_kinds_in_one_epoch_are_named(tmp_path):
    table = from_file(tmp_path / "m.csv", "epoch,split,val\n1,val,5\n1,test,9\n2,val,6\n2,test,1\n")
    assert select(table, VAL).problems == ["rows with different split were compared; give each kind its own metric"]
