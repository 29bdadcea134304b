"""Who may enter the state folder."""

import os
import stat

import pytest

from launcher.backends.local.lock import SupervisorLock
from launcher.runs.paths import RunFolder, make_host_state
from launcher.runs.store import History


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "use",
    [lambda folder: History(folder).unfinished(), lambda folder: SupervisorLock(RunFolder(folder, "a")).acquire()],
    ids=["history", "lock"],
)
def test_the_state_folder_is_its_owners_alone(tmp_path, use, is_old):
    if is_old:
        make_host_state(str(tmp_path / "state"))
        (tmp_path / "state").chmod(0o755)
    use(str(tmp_path / "state"))
    assert mode(tmp_path / "state") == 0o700


def test_a_folder_for_all_users_stays_open_and_the_runs_in_it_are_closed(tmp_path):
    tmp_path.chmod(0o1777)
    make_host_state(str(tmp_path))
    assert (mode(tmp_path), mode(tmp_path / "runs")) == (0o1777, 0o700)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_folder_stays_open_and_the_runs_in_it_are_closed(tmp_path):
    tmp_path.chmod(0o777)
    os.chown(tmp_path, 65534, -1)
    make_host_state(str(tmp_path))
    assert (mode(tmp_path), mode(tmp_path / "runs")) == (0o777, 0o700)
