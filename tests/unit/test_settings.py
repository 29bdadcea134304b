import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.job import Job, Mount
from launcher.plan import with_defaults
from launcher.settings import Drain, files
from launcher.settings import load as settings
from launcher.settings.drains import change_drains
from launcher.settings.load import load_settings
from launcher.settings.site import Site


@pytest.fixture
def load(tmp_path, monkeypatch):
    for module in (settings, files):
        monkeypatch.setattr(module, "SITE_FILE", tmp_path / "site.yaml")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name in ("LAUNCH_CONFIG", "LAUNCH_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "pyg-launch").mkdir()

    def load(site, user):
        (tmp_path / "site.yaml").write_text(site)
        (tmp_path / "pyg-launch/config.yaml").write_text(user)
        return settings.load_settings()

    return load


def test_the_job_goes_over_the_user_and_the_user_over_the_site(load):
    found = load(
        "timeout: 1h\nheadroom: 1G\nmounts: [/a:/a, /b:/b]\nslurm: {partition: p}",
        "timeout: 2h\nmounts: [/c:/b]",
    )
    job = with_defaults(Job("", "", "", "x", mounts=(Mount("/d", "/a"),)), found)
    assert (found.headroom, job.timeout, job.slurm.partition) == (1024, 7200, "p")
    assert job.mounts == (Mount("/d", "/a"), Mount("/c", "/b"))
    assert with_defaults(Job("", "", "", "x", timeout=0), found).timeout == 0


def test_the_files_in_config_d_follow_their_main_file(load, tmp_path):
    for folder in (tmp_path / "config.d", tmp_path / "pyg-launch/config.d"):
        folder.mkdir()
    (tmp_path / "config.d/1.yaml").write_text("log_limit: 1G\nheadroom: 1G")
    (tmp_path / "config.d/2.yaml").write_text("headroom: 2G")
    (tmp_path / "config.d/2.yaml.bak").write_text("headroom: 3G")
    assert (load("headroom: 5G", "").log_limit, load("headroom: 5G", "").headroom) == (1024, 2048)
    site = Site(load("", ""))
    (tmp_path / "config.d/2.yaml").unlink()
    assert site.now().headroom == 1024
    (tmp_path / "pyg-launch/config.d/mine.yaml").write_text("headroom: 1G")
    with pytest.raises(LaunchError, match="the site's to set"):
        load("", "")


def test_the_environment_goes_over_the_files(load, monkeypatch):
    assert load("data_dir: /shared", "").data_dir == "/shared"
    monkeypatch.setenv("LAUNCH_DATA_DIR", "/mine")
    assert load("data_dir: /shared", "").data_dir == "/mine"


@pytest.mark.parametrize(
    ("user", "said"),
    [("gpus_per_user: 9", "the site's to set"), ("\ntimout: 1h", "config.yaml:2: unknown key")],
)
def test_wrong_settings_are_named(load, user, said):
    with pytest.raises(LaunchError, match=said):
        load("", user)


def test_the_sites_rules_follow_its_file_but_not_its_slips(tmp_path, monkeypatch):
    file = tmp_path / "site.yaml"
    file.write_text("gpus_per_user: 1\ntimeout: 1h")
    monkeypatch.setenv("LAUNCH_CONFIG", str(file))
    site, seen = Site(load_settings()), []
    for moment, text in enumerate(["gpus_per_user: 2", "gpus_per_user: [", "timeout: 2h"], 1):
        file.write_text(text)
        os.utime(file, (moment, moment))
        seen.append((site.now().gpus_per_user, site.now().timeout))
    assert seen == [(2, 3600), (2, 3600), (None, 3600)]


@pytest.fixture
def etc(monkeypatch):
    """The site's folder, in a place that every user can reach. LAUNCH_CONFIG names a file elsewhere."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "etc/config.d").mkdir(parents=True)
        (root / "etc/config.yaml").write_text("gpus_per_user: 1\ntimeout: 1h\nmounts: [/a:/a]")
        (root / "etc/config.d/more.yaml").write_text("max_timeout: 5h")
        (root / "mine.yaml").write_text("gpus_per_user: 8\nmax_timeout: 9h\nheadroom: 1G\ntimeout: 2h")
        for path in (root, *root.rglob("*")):
            path.chmod(0o755)
        for module in (settings, files):
            monkeypatch.setattr(module, "SITE_FILE", root / "etc/config.yaml")
        monkeypatch.setenv("LAUNCH_CONFIG", str(root / "mine.yaml"))
        yield root / "etc"


@contextmanager
def closed(path):
    """Take all permissions from a path. Root ignores them, so it acts as another user meanwhile."""
    uid = os.geteuid()
    path.chmod(0)
    os.seteuid(uid or 65534)
    try:
        yield
    finally:
        os.seteuid(uid)
        path.chmod(0o755)


def test_launch_config_sets_only_the_rules_that_the_site_leaves_open(etc):
    found = load_settings()
    assert (found.gpus_per_user, found.max_timeout, found.headroom, found.timeout) == (1, 5 * 3600, 1024, 7200)


def test_launch_config_may_name_the_sites_own_file(etc, monkeypatch):
    monkeypatch.chdir(etc)
    monkeypatch.setenv("LAUNCH_CONFIG", "config.yaml")
    assert load_settings().mounts == (Mount("/a", "/a"),)


def test_a_change_to_the_sites_rules_reaches_a_job_with_launch_config(etc):
    site = Site(load_settings())
    (etc / "config.d/new.yaml").write_text("headroom: 2G")
    assert (site.now().gpus_per_user, site.now().headroom) == (1, 2048)


def test_the_sites_drains_hold_beside_those_of_launch_config(etc):
    theirs, mine = Drain("all", for_user="them"), Drain("all", for_user="me")
    change_drains(str(etc / "config.yaml"), lambda _: [theirs])
    assert change_drains(load_settings().site_file, lambda old: [*old, mine]) == [mine, theirs]
    assert load_settings().drain_of("GPU-0", 0) == theirs
    assert change_drains(load_settings().site_file, lambda _: []) == [theirs]


@pytest.mark.parametrize("name", [".", "config.yaml", "config.d", "config.d/more.yaml", "config.drains.json"])
def test_site_settings_that_cannot_be_read_are_an_error(etc, name):
    change_drains(str(etc / "config.yaml"), lambda _: [Drain("all")])
    load_settings()
    with closed(etc / name), pytest.raises(LaunchError, match=f"{etc / name}.*Permission denied"):
        load_settings()


def test_a_link_to_site_settings_that_are_gone_is_an_error(etc):
    (etc / "config.yaml").unlink()
    (etc / "config.yaml").symlink_to("unmounted/config.yaml")
    with pytest.raises(LaunchError, match="cannot be read"):
        load_settings()


def test_a_waiting_job_keeps_the_rules_while_they_cannot_be_read(etc):
    site = Site(load_settings())
    with closed(etc):
        assert site.now().gpus_per_user == 1
