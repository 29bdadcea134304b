import os

import pytest

from launcher.errors import LaunchError
from launcher.job import Job, Mount
from launcher.plan import with_defaults
from launcher.settings import load as settings
from launcher.settings.load import load_settings
from launcher.settings.site import Site


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "SITE_FILE", tmp_path / "site.yaml")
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
