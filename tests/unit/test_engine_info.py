"""What is read from each kind of engine's `/info`: where its images lie, and its cores."""

import os

import pytest

from launcher.runtime.docker import info
from launcher.runtime.docker.client import parse_time
from launcher.runtime.docker.endpoint import Endpoint

DOCKER = {"ServerVersion": "28.5.2", "DockerRootDir": "/var/lib/docker", "NCPU": 4, "MemTotal": 2**30}
STORE = {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}


def read(facts):
    return info.engine_info(DOCKER | facts, Endpoint("tcp://127.0.0.1:2375"))


@pytest.mark.parametrize(
    ("facts", "config", "folder"),
    [
        ({}, 'root = "/data/containerd"', "/var/lib/docker"),
        (STORE, None, "/var/lib/containerd"),
        (STORE, 'version = 2\nroot = "/data/containerd"\n', "/data/containerd"),
        (STORE, '#root = "/old"\n[plugins.x]\n  root = "/of-a-plugin"', "/var/lib/containerd"),
        (STORE | {"Containerd": {"Address": "/run/docker/containerd/containerd.sock"}}, None, "/var/lib/docker"),
    ],
)
def test_where_images_lie(tmp_path, monkeypatch, facts, config, folder):
    monkeypatch.setattr(info, "_CONTAINERD_CONFIG", tmp_path / "config.toml")
    if config:
        (tmp_path / "config.toml").write_text(config)
    assert read(facts).image_folder == folder


@pytest.mark.parametrize(("ours", "cores"), [({8, 9, 24, 25}, (8, 9, 24, 25)), ({1}, (0, 1, 2, 3))])
def test_the_cores_of_an_lxc_guest_keep_the_hosts_numbers(monkeypatch, ours, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: ours)
    assert read({}).cores == cores


@pytest.mark.parametrize(
    ("timestamp", "seconds"),
    [
        ("1970-01-01T00:01:00Z", 60),
        ("1970-01-01T00:01:00.250000000Z", 60.25),
        ("1970-01-01T01:01:00.5+01:00", 60.5),
        ("1970-01-01T00:01:00-05:00", 5 * 3600 + 60),
    ],
)
def test_podman_gives_its_times_in_the_hosts_zone(timestamp, seconds):
    assert parse_time(timestamp) == seconds
