"""A JUnit report, with one case for each run."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from launcher.cli.describe import label, why
from launcher.cli.output import printable, warn
from launcher.runs.record import Record


def write_junit(records: Sequence[Record], file: str) -> None:
    """Write the report. A failure to write it is only a warning."""
    root = Element("testsuites")
    for record in records:
        suite = SubElement(root, "testsuite", name=_text(record.name))
        suite.extend([_case(run, record.name) for run in record.runs_or_self])
        suite.set("tests", str(len(suite)))
        for attribute, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            suite.set(attribute, str(len(suite.findall(f"testcase/{kind}"))))
    indent(root)
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        warn(f"cannot write {file}: {error.strerror}")


def _case(run: Record, suite: str) -> Element:
    """A failure is the job's own; an error is an end that the launcher gave it."""
    seconds = run.finished_at - run.started_at if run.finished_at and run.started_at else 0
    case = Element("testcase", classname=_text(suite), name=_text(label(run)), time=f"{seconds:.3f}")
    if run.state != "succeeded":
        kind = (
            "skipped" if run.state == "skipped" or run.is_pruned else "failure" if run.exit_source == "job" else "error"
        )
        message = f"{run.state}, exit {run.exit_code}" + (f": {run.failure}" if run.failure else "")
        output = f"\nIts output: launch logs {run.id}" if run.started_at else ""
        SubElement(case, kind, message=_text(message)).text = _text((why(run) or message) + output)
    if run.warnings:
        SubElement(case, "system-err").text = _text("\n".join(run.warnings))
    return case


def _text(text: str) -> str:
    """XML has no way to write these characters."""
    return printable(text).replace("\ufffe", "?").replace("\uffff", "?")
