"""Settings from their files and the environment."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from launcher import document
from launcher.document import DocumentError
from launcher.document.shapes import BOOLEAN, DURATION, LINE, SIZE, choice, integer, keys
from launcher.errors import Exit, LaunchError
from launcher.job.keys import COMMAND, GPU_IDS, MAX_GPUS, MOUNTS, SLURM
from launcher.job.load import locate
from launcher.settings.model import Settings
from launcher.settings.site import stamp

SITE_FILE = Path("/etc/pyg-launch/config.yaml")

# Launchers agree on whose turn it is only if they share these, so a user's own file may not set them.
_SITE_KEYS = {
    "exclude_gpus": GPU_IDS,
    "idle_threshold": SIZE,
    "headroom": SIZE,
    "gpus_per_user": integer(1, MAX_GPUS),
    "stop_overgrown": BOOLEAN,
}
_USER_KEYS = {
    "timeout": DURATION,
    "data_dir": LINE,
    "mounts": MOUNTS,
    "notify": COMMAND,
    "backend": choice("docker", "slurm"),
    "slurm": SLURM,
}


def settings_files() -> list[Path]:
    """The site's, then the user's; `LAUNCH_CONFIG` names one to read instead of both."""
    if chosen := os.environ.get("LAUNCH_CONFIG"):
        return [Path(chosen)]
    both = SITE_FILE, platformdirs.user_config_path("pyg-launch") / "config.yaml"
    return [file for file in both if os.path.exists(file)]


def load_settings(files: bool = True) -> Settings:
    values: dict[str, Any] = {
        "host_dir": "/var/tmp/pyg-launch",
        "state_dir": platformdirs.user_state_dir("pyg-launch"),
        "data_dir": str(platformdirs.user_cache_path("pyg-launch") / "data"),
    }
    chosen = os.environ.get("LAUNCH_CONFIG")
    if files:
        values["site_file"] = os.path.abspath(chosen or SITE_FILE)
        values["site_stamp"] = stamp(values["site_file"])
        for file in settings_files():
            own = _read(file, site=bool(chosen) or file == SITE_FILE)
            values |= own | {"mounts": values.get("mounts", ()) + own["mounts"]}
    for key in ("host_dir", "state_dir", "data_dir"):
        if folder := os.environ.get(f"LAUNCH_{key.upper()}"):
            values[key] = locate(folder, Path())
    return Settings(**values)


def settings_to_follow_jobs() -> Settings:
    """A slip in a settings file must not keep anybody from reading or cancelling their jobs."""
    with suppress(LaunchError):
        return load_settings()
    return load_settings(files=False)


def site_rules(file: str) -> dict[str, Any]:
    """Every key that is the site's alone, with its default where the file is silent."""
    values = _read(Path(file), site=True) if os.path.exists(file) else {}
    return {key: values.get(key, getattr(Settings, key)) for key in _SITE_KEYS}


def _read(file: Path, site: bool) -> dict[str, Any]:
    try:
        root = document.read(file) or document.Node({}, str(file))
        values: dict[str, Any] = keys(**_SITE_KEYS, **_USER_KEYS).read(root, "")
        assert isinstance(root.value, dict)
        for key in values:
            if key in _SITE_KEYS and not site:
                raise root.value[key].error(f"`{key}` is the site's to set", f"It belongs in {SITE_FILE}.")
    except DocumentError as error:
        raise LaunchError(Exit.JOB_FILE, "settings", str(error), error.hint) from None
    if "data_dir" in values:
        values["data_dir"] = locate(values["data_dir"], file.parent)
    values["mounts"] = tuple(replace(m, source=locate(m.source, file.parent)) for m in values.get("mounts", ()))
    return values
