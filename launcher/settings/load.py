"""Settings from their files and the environment."""

import os
from pathlib import Path
from typing import Any

import platformdirs

from launcher import document
from launcher.document import DocumentError
from launcher.document.shapes import BOOLEAN, DURATION, LINE, SIZE, choice, integer, keys, one_or_more
from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.job.keys import COMMAND, GPU_IDS, MAX_GPUS, MOUNTS, SLURM
from launcher.job.paths import locate
from launcher.settings.drains import read_drains
from launcher.settings.files import SITE_FILE, site_files, stamp, with_drop_ins
from launcher.settings.values import Settings
from launcher.values import replace

# Launchers agree on whose turn it is only if they share these, so a user's own file may not set them.
_SITE_KEYS = {
    "exclude_gpus": GPU_IDS,
    "idle_threshold": SIZE,
    "headroom": SIZE,
    "gpus_per_user": integer(1, MAX_GPUS),
    "stop_overgrown": BOOLEAN,
    "max_timeout": DURATION,
    "suspend_idle_after": DURATION,
    "overdue_after": DURATION,
}
_USER_KEYS = {
    "timeout": DURATION,
    "data_dir": LINE,
    "mounts": MOUNTS,
    "notify": COMMAND,
    "log_limit": SIZE,
    "backend": choice("docker", "slurm"),
    "slurm": SLURM,
    "hosts": one_or_more(LINE).then(lambda items: tuple(dict.fromkeys(" ".join(items).replace(",", " ").split()))),
}


def settings_files() -> list[Path]:
    """Return the settings files in the order in which they are read."""
    return [file for file, _ in _sources()]


def load_settings(files: bool = True) -> Settings:
    """Read the settings from their files and the environment, or without `files` from the environment alone."""
    values: dict[str, Any] = {
        "host_dir": "/var/tmp/pyg-launch",
        "state_dir": platformdirs.user_state_dir("pyg-launch"),
        "data_dir": str(platformdirs.user_cache_path("pyg-launch") / "data"),
    }
    if files:
        values["site_file"] = str(_chosen_file() or SITE_FILE)
        values["site_stamp"] = stamp(values["site_file"])
        sites_own, rules = with_drop_ins(SITE_FILE), dict[str, Any]()
        for file, is_site in _sources():
            logger.debug("reading the settings in %s", file)
            own = _read(file, is_site)
            values |= own | {"mounts": values.get("mounts", ()) + own["mounts"]}
            if file in sites_own:
                rules |= {key: value for key, value in own.items() if key in _SITE_KEYS}
        values |= rules | {"drains": read_drains(values["site_file"])}
    for key in ("host_dir", "state_dir", "data_dir"):
        if folder := os.environ.get(f"LAUNCH_{key.upper()}"):
            values[key] = locate(folder, Path())
    return Settings(**values)


def settings_to_follow_jobs() -> Settings:
    """Read the settings, but go on without a faulty file: it must not keep anybody from cancelling a job."""
    with suppress_and_log("read the settings files", LaunchError):
        return load_settings()
    return load_settings(files=False)


def site_rules(file: str) -> dict[str, Any]:
    """Return every key that only the site may set, with its default where the site's files are silent."""
    files = (each for main in site_files(file) for each in with_drop_ins(main))
    values = {key: value for each in files for key, value in _read(each, site=True).items()}
    defaults = Settings(host_dir="", state_dir="", data_dir="")
    return {key: values.get(key, getattr(defaults, key)) for key in _SITE_KEYS} | {"drains": read_drains(file)}


def _chosen_file() -> Path | None:
    return Path(os.path.abspath(chosen)) if (chosen := os.environ.get("LAUNCH_CONFIG")) else None


def _sources() -> list[tuple[Path, bool]]:
    """Return each file with whether it may set the site's rules. `LAUNCH_CONFIG` replaces the user's files."""
    sources = dict.fromkeys(with_drop_ins(SITE_FILE), True)
    if chosen := _chosen_file():
        sources |= dict.fromkeys([chosen, *with_drop_ins(chosen)], True)
    elif os.access(own := platformdirs.user_config_path("pyg-launch"), os.X_OK):  # HOME may be another user's.
        sources |= dict.fromkeys(with_drop_ins(own / "config.yaml"), False)
    return list(sources.items())


def _read(file: Path, site: bool) -> dict[str, Any]:
    try:
        root = document.read(file) or document.Node({}, str(file))
        values: dict[str, Any] = keys(**_SITE_KEYS, **_USER_KEYS).read(root, "")
        assert isinstance(root.value, dict)
        for key in values:
            if key in _SITE_KEYS and not site:
                raise root.value[key].error(f"`{key}` is the site's to set", f"It belongs in {SITE_FILE}.")
    except DocumentError as error:
        is_absent = file == _chosen_file() and not os.path.exists(file)
        hint = "LAUNCH_CONFIG names this file. Correct the variable, or unset it." if is_absent else error.hint
        raise LaunchError(Exit.JOB_FILE, "settings", str(error), hint) from None
    if "data_dir" in values:
        values["data_dir"] = locate(values["data_dir"], file.parent)
    values["mounts"] = tuple(replace(m, source=locate(m.source, file.parent)) for m in values.get("mounts", ()))
    return values
