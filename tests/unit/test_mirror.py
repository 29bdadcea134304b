"""What of a project travels, and what a host's copy makes of it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from launcher.api import sending
from launcher.errors import LaunchError
from launcher.job.load import load, with_overrides
from launcher.project import storage
from launcher.results.run_settings import experiment_of
from launcher.runs.secrets import secret_values


class Project:
    """A project, and the copy that `send` makes of it when the calls stay in this process."""

    def __init__(self, folder):
        self.folder, self.job = folder, None

    def write(self, *names, text="text"):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def git(self, *words):
        options = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
        subprocess.run(["git", *options, "-C", self.folder, *words], check=True, capture_output=True)

    def commit(self):
        for words in (["init"], ["add", "."], ["commit", "-m", "."]):
            self.git(*words)

    def send(self, recorded=None, **keys):
        """Return the files of the copy."""
        job = recorded or load({"command": "true", "code": str(self.folder), **keys})
        self.job = sending.send("a", job, self._receive, is_recorded=bool(recorded))
        self.copy = Path(self.job.code)
        return {name for name in storage.files_in(self.copy) if not name.startswith(".git/")}

    def _receive(self, shipment):
        self.secrets = shipment.secrets
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", dict(os.environ))
            with sending.received(shipment) as job:
                return job

    def replaced(self):
        folder = self.copy.with_name("replaced")
        return {name.partition("/")[2]: (folder / name).read_text() for name in storage.files_in(folder)}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setattr(sending, "on", lambda host, function, **_: function)
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


@pytest.mark.parametrize("in_git", [False, True])
def test_secrets_environments_and_hidden_folders_stay(project, in_git):
    if in_git:
        project.git("init")
    project.write(".env", "prod.env", "tls.pem", ".aws/config", "secrets/wandb.txt", "a/.ssh/id", "a/__pycache__/b.pyc")
    project.write("venv/pyvenv.cfg", "venv/lib/torch.so", "a/b.py", ".dockerignore")
    project.write(".project-root", text="")
    assert project.send() == {"a/b.py", ".dockerignore", ".project-root"}


def test_a_dockerfile_travels_from_a_hidden_folder_also_for_a_rerun(project):
    project.write(".dev/Dockerfile", text="FROM scratch")
    build = {"build": str(project.folder), "dockerfile": str(project.folder / ".dev/Dockerfile")}
    assert project.send(image=build) == project.send(project.job) == {".dev/Dockerfile"}


def test_a_folder_of_a_larger_repository_travels_with_its_submodule(project, tmp_path):
    library = Project(tmp_path / "library")
    library.write("notes.md")
    library.write(".gitignore", text="*.bin")
    library.commit()
    project.write("other.py", "part/train.py")
    project.commit()
    project.git("submodule", "add", library.folder, "part/library")
    project.write("part/library/ignored.bin", "part/library/new.csv")
    sent = project.send(code=str(project.folder / "part"))
    assert sent == {"train.py", "library/notes.md", "library/.gitignore", "library/new.csv"}


def test_names_modes_links_and_empty_files_arrive(project):
    names = {os.fsdecode(b"caf\xe9.txt"), "cafe\u0301.py", "a\nb $c.md", "run.sh"}
    project.write(*names)
    project.write("empty", text="")
    (project.folder / "link").symlink_to("run.sh")
    project.commit()
    assert project.send() == {*names, "empty", "link"}
    (project.folder / "run.sh").chmod(0o755)
    project.send()
    assert (os.access(project.copy / "run.sh", os.X_OK), os.readlink(project.copy / "link")) == (True, "run.sh")


def test_a_file_becomes_a_folder_and_back(project):
    project.write("model")
    project.send()
    (project.folder / "model").unlink()
    project.write("model/a/b.py")
    assert project.send() == {"model/a/b.py"}
    shutil.rmtree(project.folder / "model")
    project.write("model")
    assert project.send() == {"model"}
    assert not project.copy.with_name("replaced").exists()


def test_a_jobs_file_gives_way_to_a_folder(project):
    project.send()
    (project.copy / "out.d").write_text("of a job")
    project.write("out.d/a.py")
    assert (project.send(), project.replaced()) == ({"out.d/a.py"}, {"out.d": "of a job"})


def test_nothing_is_written_through_a_link_that_was_a_tracked_folder(project, tmp_path):
    project.write("splits/train.csv")
    project.commit()
    project.send()
    (project.folder / "splits").rename(tmp_path / "elsewhere")
    (project.folder / "splits").symlink_to(tmp_path / "elsewhere")
    before = (tmp_path / "elsewhere/train.csv").stat()
    assert (project.send(), (project.copy / "splits").is_symlink()) == ({"splits"}, True)
    assert (tmp_path / "elsewhere/train.csv").stat().st_ino == before.st_ino


def test_results_stay_until_the_senders_change_and_deleted_code_goes(project):
    project.write("results.csv", "scores.csv", "old.py")
    project.send()
    for name in ("results.csv", "scores.csv", "old.py"):
        (project.copy / name).write_text("changed there")
    (project.folder / "old.py").unlink()
    assert (project.send(), project.replaced()) == ({"results.csv", "scores.csv"}, {"old.py": "changed there"})
    project.write("results.csv", text="changed here")
    project.write("scores.csv", text="changed there")
    project.send()
    assert project.replaced() == {"old.py": "changed there", "results.csv": "changed there"}


def test_a_copy_that_was_deleted_on_the_host_is_sent_again(project):
    project.write("a.py", "b.csv")
    project.send()
    shutil.rmtree(project.copy.parent)
    assert project.send() == {"a.py", "b.csv"}


def test_an_env_file_is_masked_and_read_again_as_on_one_machine(project):
    project.write("vars", text="DATASET=ogbn-arxiv\nDOCKER_PASSWORD=a-long-password\nPYTHONPATH=/one")
    assert project.send(env_file=str(project.folder / "vars")) == set()
    assert project.job.env == {"PYTHONPATH": "/one"}
    assert secret_values(project.job, project.secrets) == {b"a-long-password"}
    project.write("vars", text="PYTHONPATH=/two")
    project.send(project.job)
    assert (project.job.env, project.job.secrets) == ({"PYTHONPATH": "/two"}, ())


def test_an_env_file_counts_as_a_setting_by_its_path(project):
    def experiment(name, text):
        project.write(name, text=text)
        project.send(env_file=str(project.folder / name))
        return experiment_of(project.job)

    assert experiment("a.env", "PYTHONPATH=/one") == experiment("a.env", "PYTHONPATH=/two") != experiment("b.env", "")


def test_a_reruns_keys_go_before_the_env_file(project):
    project.write("a.env", text="DATASET=cora\nLR=1\nPYTHONPATH=/one")
    project.write("other", text="DATASET=citeseer")
    project.send(env_file=str(project.folder / "a.env"))
    job = with_overrides(project.job, ["env.DATASET=pubmed"])
    assert (job.env, job.secrets) == ({"DATASET": "pubmed", "PYTHONPATH": "/one"}, ("LR",))
    job = with_overrides(project.job, [f"env_file={project.copy}/other"])
    assert (job.env, job.secrets, job.origin.env_file) == ({}, (), ())


def test_a_mount_that_git_ignores_is_refused_with_the_reason(project):
    project.write("data/graph.bin")
    project.write(".gitignore", text="data")
    project.commit()
    with pytest.raises(LaunchError, match="data has not been sent to the host"):
        project.send(mounts=f"{project.folder}/data:/d")
