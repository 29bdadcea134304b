"""The folders of a project that runs with a view still share."""

import os
from collections.abc import Collection, Iterator

from launcher.project import rules, storage
from launcher.project.scan import list_folder

_MAX_SUBFOLDERS = 200


def shared_folders(project: str, code: Collection[str], mount_points: Collection[str]) -> list[str]:
    """Return the dataset folders, less any of this code in them, and the file systems that are mounted in the project.

    `project` is a real path. The results are relative to it.
    """
    with_code = storage.folders_of(code)

    def without_code(folder: str) -> Iterator[str]:
        if folder not in with_code:
            yield folder
            return
        entries = list_folder(f"{project}/{folder}").items()
        inner = sorted(name for name, entry in entries if entry.is_dir(follow_symlinks=False) and name != "__pycache__")
        for name in inner[:_MAX_SUBFOLDERS]:
            yield from without_code(f"{folder}/{name}")

    folders = [*(os.path.realpath(f"{project}/{name}") for name in rules.DATASET_FOLDERS), *mount_points]
    inside = (each[len(project) + 1 :] for each in folders if each.startswith(f"{project}/") and os.path.isdir(each))
    return sorted({shared for folder in inside for shared in without_code(folder)})
