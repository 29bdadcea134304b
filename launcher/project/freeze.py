"""Freezes a project's code, and later tells how the project differs from that."""

import os
from collections.abc import Collection, Mapping

from msgspec import Struct, structs

from launcher.project import rules, storage
from launcher.project.activity import Written
from launcher.project.code import CodeFile, CodeStore, FrozenCode
from launcher.project.scan import find_code


class Comparison(Struct, frozen=True):
    """A job's code beside its project as that is now."""

    files: dict[str, CodeFile]
    """The frozen files, without those that the job is to see in a newer state."""
    changed: list[str]
    """Those of them that were edited or deleted."""
    added: list[str]
    """Source files that are new."""


def freeze(
    project: str, store: CodeStore, skipped: frozenset[str], written: Mapping[str, Written], secrets: Collection[bytes]
) -> FrozenCode:
    """Store a project's code, which is none of what runs have written."""
    found, written = (
        find_code(project, skipped).items(),
        {name: each for name, each in written.items() if not each.was_code},
    )
    code = store.freeze(project, {name: each for name, each in found if not _writer(name, each, written)}, secrets)
    return structs.replace(code, skipped=skipped)


def compare(project: str, code: FrozenCode, written: Mapping[str, Written]) -> Comparison:
    """Find out what has become of a job's code in its project."""
    found, files, changed = find_code(project, code.skipped), {}, []
    for name, file in code.files.items():
        status = found.get(name) or storage.status_of(f"{project}/{name}")
        if file.is_unchanged(f"{project}/{name}", status):
            files[name] = file
        elif _writer(name, status, written) not in code.follows:
            files[name] = file
            changed.append(name)
    new = (name for name in found.keys() - code.files.keys() - code.left_out.keys() if rules.is_source(name))
    return Comparison(files, changed, [name for name in new if not _writer(name, found[name], written)])


def edits(project: str, code: FrozenCode, written: Mapping[str, Written]) -> set[str]:
    """Return the frozen files that somebody other than the job and those before it has changed. Job files aside."""
    statuses = {name: storage.status_of(f"{project}/{name}") for name in code.files.keys() - code.job_files}
    changed = (name for name, each in statuses.items() if not code.files[name].is_unchanged(f"{project}/{name}", each))
    return {name for name in changed if _writer(name, statuses[name], written) not in code.follows}


def edits_of_unstored(project: str, code: FrozenCode) -> set[str]:
    """Return the code that could not be stored and has been saved since. A view shows those edits too."""
    statuses = {name: storage.status_of(f"{project}/{name}") for name in code.left_out.keys() - code.job_files}
    return {name for name, each in statuses.items() if not each or each.st_mtime_ns != code.left_out[name]}


def _writer(name: str, status: os.stat_result | None, written: Mapping[str, Written]) -> str | None:
    return written[name].job_id if name in written and written[name].holds_for(status) else None
