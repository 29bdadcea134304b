"""The help lists every command once, and its examples are commands that `launch` takes."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from launcher.cli.main import launch

COMMANDS = [name for name, command in launch.commands.items() if not command.hidden]
PAGES = ["", *COMMANDS]


def help_of(name):
    return CliRunner().invoke(launch, [*name.split(), "--help"], prog_name="launch", terminal_width=78).output


def examples_of(name):
    """The arguments of each example, without the shell around it or a remark after it."""
    block = "".join(re.findall(r"(?m)^  Examples?:\n((?:    .+\n)+)", help_of(name)))
    return [shlex.split(re.search(r"launch (.+?)(  | >|\)|$)", line)[1]) for line in block.splitlines()]


def test_every_command_is_in_exactly_one_group():
    groups = help_of("").partition("Options:")[2].split("\n\n")[1:-1]
    listed = [line.split()[0] for group in groups for line in group.splitlines()[1:]]
    assert sorted(listed) == sorted(COMMANDS)


def test_no_summary_of_a_command_is_cut_short():
    assert "..." not in help_of("")


@pytest.mark.parametrize("name", PAGES)
def test_every_page_has_examples_that_parse(name, monkeypatch):
    reached = []
    monkeypatch.setattr(click.Command, "invoke", lambda command, context: reached.append(command.name))
    monkeypatch.setattr("launcher.cli.verbose.be_verbose", lambda: None)  # It would outlast the test.
    examples = examples_of(name)
    assert examples
    for args in examples:
        result = CliRunner().invoke(launch, args)
        assert result.exit_code == 0, result.output
        assert reached[-1] == name or not name, args


def test_every_option_is_explained():
    options = [(name, each) for name, command in launch.commands.items() for each in command.params]
    assert [(name, each.name) for name, each in options if isinstance(each, click.Option) and not each.help] == []


def test_each_way_to_call_run_has_a_line():
    assert help_of("run").splitlines()[:3] == [
        "Usage: launch run JOB.yaml [OPTIONS] [-- ARGS…]",
        "   or: launch run SCRIPT.sh [OPTIONS] [-- ARGS…]",
        "   or: launch run [OPTIONS] -- COMMAND…",
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_list_of_commands_has_the_first_sentence_of_each_commands_help(name):
    listed = launch.get_help(click.Context(launch, max_content_width=100, terminal_width=100))
    assert f"  {name:11}  {launch.commands[name].get_short_help_str(66)}\n" in listed
