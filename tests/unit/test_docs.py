"""The manual says what the product does."""

import re
import shlex
from pathlib import Path

import click
import pytest

import launcher
from launcher.cli.main import launch
from launcher.errors import Exit
from launcher.job.keys import JOB
from launcher.settings import Settings
from launcher.settings.load import load_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "jobs/README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def everywhere(find):
    return [pytest.param(found, id=file.name) for file in PAGES for found in find(file.read_text())]


@pytest.mark.parametrize(
    "text", everywhere(lambda text: [b for b in blocks(text, "yaml") if re.search("(?m)^command:", b)])
)
def test_job_files_load(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    assert launcher.load(tmp_path / "job.yaml").command


@pytest.mark.parametrize("line", everywhere(lambda text: re.findall(r"(?m)^(?:\$ )?launch (.*)", text)))
def test_command_lines_parse(line):
    root = click.Context(launch)
    name, *args = shlex.split(line, comments=True)
    if name not in launch.commands:
        name, args = "run", [name, *args]
    assert launch.commands[name].make_context(name, args, root).params


def test_the_admins_settings_load(tmp_path, monkeypatch):
    (text,) = blocks(page("admin.md"), "yaml")
    (tmp_path / "config.yaml").write_text(text)
    monkeypatch.setenv("LAUNCH_CONFIG", str(tmp_path / "config.yaml"))
    assert (load_settings().gpus_per_user, load_settings().max_timeout) == (2, 7 * 86400)


def documented_settings():
    """Each key in the tables of settings, with the default that they give."""
    rows = re.findall(r"(?m)^\| (`.*?`) \|(.*?)\|", page("settings.md"))
    return {key: default.strip() for keys, default in rows for key in re.findall(r"`(\w+)`", keys)}


def test_the_tables_of_settings_have_exactly_the_keys():
    internal = {"host_dir", "state_dir", "site_file", "site_stamp", "drains"}
    assert set(documented_settings()) == set(Settings.__struct_fields__) - internal


def test_the_documented_defaults_load_and_change_nothing(tmp_path, monkeypatch):
    defaults = {key: text.strip("`") for key, text in documented_settings().items() if text.startswith("`")}
    (tmp_path / "config.yaml").write_text("".join(f"{key}: {text}\n" for key, text in defaults.items()))
    monkeypatch.setenv("LAUNCH_CONFIG", str(tmp_path / "config.yaml"))
    assert defaults
    assert {key: getattr(load_settings(), key) for key in defaults} == {
        key: getattr(Settings("", "", ""), key) for key in defaults
    }


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text())
    assert sorted(listed) == sorted(file.name for file in ROOT.glob("docs/*.md"))


def test_the_architecture_names_every_package():
    table = page("architecture.md").partition("\n## ")[0]
    names = [path.stem for path in (ROOT / "launcher").iterdir() if not path.name.startswith(("_", ".", "py."))]
    assert [name for name in names if not re.search(f"`{name}/?`", table)] == []


def test_nothing_public_is_left_out():
    flags = {name: {param.opts[-1] for param in command.params} for name, command in launch.commands.items()}
    of_tables = flags.pop("results") | flags.pop("curves")
    of_others = set().union(*flags.values())
    expected = {
        "job-files.md": [f"`{key}`" for key in JOB.schema["properties"]],
        "commands.md": [
            *(f"`launch {name}" for name in launch.commands),
            *(f"`{flag}" for flag in of_others if flag.startswith("--")),
            *(f"`{key}`" for key in [*launcher.Record("", "", None, 0).to_json(), "error", "runs"]),
        ],
        "results.md": [f"`{flag}" for flag in of_tables - of_others if flag.startswith("--")],
        "python-api.md": [f"`{name}" for name in launcher.__all__],
    }
    assert [(name, word) for name, words in expected.items() for word in words if word not in page(name)] == []


def test_the_table_of_exit_codes_has_exactly_the_launchers_own():
    section = page("commands.md").partition("## Exit codes")[2].partition("\n## ")[0]
    cells = re.findall(r"(?m)^\| ([0-9, ]+) \|", section)
    assert sorted(int(code) for cell in cells for code in cell.split(",")) == sorted(Exit)


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        target = file.parent / path if path else file
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
