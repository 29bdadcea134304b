"""What other users of a host can find of a job: in its folders, in its images, and in what is said of the engine."""

import io
import socket
import stat
import tarfile
from pathlib import Path
from uuid import uuid4

import pytest
from docker.errors import ImageNotFound, NotFound

from tests.bench import NGC_IMAGE, until
from tests.engine.test_pip_index import PASSWORD, index  # noqa: F401


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("words", ["job.yaml", "job.yaml --dry-run", "history"])
def test_the_state_folder_is_closed_to_other_users(box, words, is_old):
    box.job("command: 'true'")
    state = Path(box.env["LAUNCH_STATE_DIR"])
    if is_old:
        (state / "runs").mkdir(parents=True)
        state.chmod(0o755)
    result = box.launch(*words.split())
    assert (result.returncode, stat.S_IMODE(state.stat().st_mode)) == (0, 0o700), result.stderr


def stored_or_said(box, *results):
    files = (file for file in Path(box.env["LAUNCH_STATE_DIR"]).rglob("*") if file.is_file())
    return str([results, *(file.read_bytes() for file in files)])


@pytest.mark.parametrize(
    "address",
    [
        "tcp://me:hunter2@127.0.0.1:{port}",
        "tcp://me:hunter2/#@x@127.0.0.1:{port}",
        "me:hunter2@127.0.0.1:{port}",
        "tcp://me:hunter2@127.0.0.1:port",
        "other://me:hunter2@127.0.0.1:{port}",
        "ssh://me:hunter2@127.0.0.1:{port}",
    ],
)
def test_a_password_in_the_address_of_no_engine_is_hidden(box, address):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        env = {"DOCKER_HOST": address.format(port=refusing.getsockname()[1])}
        result = box.launch(box.job("command: 'true'"), "--verbose", env=env)
    assert result.returncode == 69, result.stderr
    assert "hunter2" not in stored_or_said(box, result)


def test_a_password_in_the_address_of_a_working_engine_is_hidden(box):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    box.spawn(["socat", f"TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork", f"UNIX-CONNECT:{box.engine.socket}"])
    env = {"DOCKER_HOST": f"tcp://me:hunter2@127.0.0.1:{port}"}
    until(lambda: box.launch("status", env=env).returncode == 0)
    result = box.launch(box.job("command: 'true'"), "--verbose", "--json", env=env)
    assert result.returncode == 0, result.stderr
    assert "hunter2" not in stored_or_said(box, result, box.launch("doctor", "--verbose", env=env))


def test_a_dockerfile_does_not_get_the_jobs_env_files(box):
    box.job(f"FROM {NGC_IMAGE}\nCOPY . /copied", "Dockerfile")
    box.job("A=1", ".env"), box.job("B=2", "prod.env")
    (box.dir / "link.env").symlink_to("prod.env")
    job = box.job("image: {build: .}\nenv_file: [.env, link.env]\ncommand: cat /copied/.env /copied/*.env || echo $A$B")
    result = box.launch(job)
    assert result.stdout == "12\n", result.stderr
    (box.dir / "hard.env").hardlink_to(box.dir / ".env")
    assert box.launch(job).stdout == "12\n"
    (box.dir / "hard.env").unlink()
    for name in (".env", "link.env"):
        box.job(f"FROM {NGC_IMAGE}\nCOPY {name} /", "Dockerfile")
        assert "does not get the job's env files: .env, prod.env" in box.launch(job).stderr
    box.launch("clean", "--images", "--older-than=0", "--yes")


def files_with(box, image, *texts):
    """Return the files that hold one of these texts, of those that a build may have put into an image."""
    found = []
    try:
        container = box.docker.create_container(image, "true")
    except ImageNotFound:  # It was another test's.
        return []
    try:
        for folder in ("/tmp", "/workspace", "/root"):
            try:
                stream = box.docker.get_archive(container, folder)[0]
            except NotFound:  # Another test's image may lack the folder.
                continue
            with tarfile.open(fileobj=io.BytesIO(b"".join(stream))) as archive:
                contents = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
            found += [name for name, data in contents.items() if any(text.encode() in data for text in texts)]
    finally:
        box.docker.remove_container(container)
    return found


def layers(box):
    return {each["Id"] for each in box.docker.images(all=True)}


@pytest.mark.usefixtures("cpu_image")
@pytest.mark.xdist_group("pip")  # It searches all new layers, and tests of the index have the same password.
@pytest.mark.parametrize("line", ["-e .", "."])
def test_of_a_project_only_what_is_installed_stays_in_any_layer(box, index, line):  # noqa: F811
    secret, url = uuid4().hex, f"https://me:{PASSWORD}@{index}"
    needs = f'dependencies = ["vision @ {url}/vision-1-py3-none-any.whl"]'
    box.job(f'[project]\nname = "tqdm"\nversion = "999"\n{needs}\nscripts = {{tool = "mine:main"}}', "pyproject.toml")
    box.job("def main(): import vision", "mine/__init__.py")
    box.job(secret, "secrets.txt")
    box.job(f"--index-url {url}  # {secret}", "constraints.txt")
    # The project takes the name of one of the image's packages, which pip therefore removes.
    check = f"tool; grep -rl {PASSWORD} /usr/local/lib/*/*/*-info || ls -d /usr/local/lib/*/*/tqdm* | grep -o 'tqdm.*'"
    job = box.job(f"image: pyg-launch-cpu\ngpus: 0\npip: [-c constraints.txt, {line}]\ncommand: {check}")
    job.write_text(job.read_text().replace(PASSWORD, f"[{PASSWORD[0]}]{PASSWORD[1:]}"))
    earlier = layers(box)
    result = box.launch(job, "--verbose", timeout=250)
    assert result.stdout == "vision 1\ntqdm-999.dist-info\n", result.stderr
    assert PASSWORD not in stored_or_said(box, result)
    assert {name for each in layers(box) - earlier for name in files_with(box, each, secret, PASSWORD)} == set()


@pytest.mark.usefixtures("cpu_image")
def test_a_failed_build_of_a_project_leaves_no_layer_with_its_files(box):
    box.job("raise SystemExit(1)", "setup.py")
    box.job(secret := uuid4().hex, "secrets.txt")
    earlier = layers(box)
    result = box.launch(box.job("image: pyg-launch-cpu\ngpus: 0\npip: [--no-index, .]\ncommand: 'true'"), timeout=250)
    assert result.returncode == 69, result.stderr
    assert [name for each in layers(box) - earlier for name in files_with(box, each, secret)] == []
