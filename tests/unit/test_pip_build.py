"""What a build of `pip` packages takes from the host, and what is said when it fails."""

import json
import os
from pathlib import Path

import pytest

from launcher.images import from_pip, pip_settings
from launcher.images.installer import extensions
from launcher.images.installer.pip_tool import forget_logins
from launcher.images.pip_failures import hint_for
from launcher.job.requirements import masked, split_credentials

NONE_FOUND = """
ERROR: Could not find a version that satisfies the requirement ogb (from versions: none)
ERROR: No matching distribution found for ogb"""
NO_ROUTE = "WARNING: Retrying after connection broken by 'NewConnectionError('Failed to establish a new connection')'"
CONFLICT = "The conflict is caused by:\n    The user requested {}\nERROR: ResolutionImpossible: for help visit"


def plan_in(request):
    return json.loads(request.context["packages/plan.json"])


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".config/pip").mkdir(parents=True)
    return tmp_path


@pytest.mark.parametrize(
    ("output", "said"),
    [
        (NONE_FOUND, "No index has ogb"),
        (NO_ROUTE + NONE_FOUND, "cannot reach the index"),
        ("SSLError(SSLCertVerificationError(1, '[SSL: CERTIFICATE_VERIFY_FAILED]" + NONE_FOUND, "PIP_CERT"),
        ("WARNING: 401 Error, Credentials not correct for https://h/simple/ogb/" + NONE_FOUND, "wants a login"),
        (NO_ROUTE + CONFLICT.format("(constraint) torch==2.1.0a0"), "another torch"),
        (CONFLICT.format("(constraint) numpy==1.*"), "major version of NumPy"),
        (CONFLICT.format("(constraint) numpy==1.26.4"), "PIP_CONSTRAINT"),
        (CONFLICT.format("(constraint) torch-scatter==2.1.2"), "Add torch-scatter to `pip` with a version"),
        (CONFLICT.format("ogb==1.3.6"), "conflict"),
        ("No pyg-lib works with torch 2.4:\n  a: b\n  PyG's wheel: the server cannot be reached (x)", "-f FOLDER"),
        ("No pyg-lib works with torch 2.4:\n  a build from source: error: x", "a version of pyg-lib that supports"),
        ("due to an OSError: [Errno 2] No such file or directory: '/rapids/a.whl'", "NAME==VERSION"),
        ("ModuleNotFoundError: No module named 'torch'\nerror: subprocess-exited-with-error", "imports torch"),
        ("error: command 'gcc' failed: No such file or directory\nERROR: Failed building wheel for a", "has no gcc"),
        ("error: command '/usr/bin/gcc' failed with exit code 1\nERROR: Failed building wheel for a", "build of a"),
        ("ERROR: Cannot find command 'git' - do you have 'git' installed and in your PATH?", "has no git"),
        ("ERROR: Package 'a' requires a different Python: 3.10.12 not in '>=3.11'", "version of Python"),
        (f"{NONE_FOUND}\nStep 5/5 : RUN pip\nsomething new", "pip's own words"),
    ],
)
def test_a_failed_build_gets_the_hint_for_its_cause(output, said):
    assert said in hint_for(output)


@pytest.mark.parametrize(
    ("line", "majors"),
    [
        ("numpy-stl>3", "123"),
        ("numpy>=1.20", "123"),
        ("numpy>=2", "234"),
        ("NumPy<2", "1"),
        ("numpy<2.1", "12"),
        ("numpy>=2.*; os_name == 'posix'", "234"),
        ("numpy==1.26.4 --hash=sha256:0", ""),
    ],
)
def test_numpys_major_version_is_kept_unless_the_job_asks_for_another(line, majors):
    assert plan_in(from_pip.recipe_for([line], "base", Path).request_on("base"))["numpy_majors"][:3] == list(majors)


def test_the_hosts_settings_are_read_as_pip_reads_them(home, monkeypatch):
    pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    (home / "own.pem").write_text(f"{pem}-----BEGIN PRIVATE KEY-----\nBBBB\n-----END PRIVATE KEY-----\n")
    (home / ".netrc").write_text("machine b login me password p@ss\ndefault login other password other")
    (home / ".config/pip/pip.conf").write_text(
        "[install]\nindex_url = https://b/simple\n[global]\nindex-url = https://a\ntrusted-host = a\nuser = true\n"
        "cert = ~/own.pem\nextra-index-url =\n  https://c\n  file:///wheels\n"
    )
    monkeypatch.setenv("PIP_TRUSTED_HOST", "c")
    found = pip_settings.read()
    assert [
        found.variables.get(f"PIP_{name}") for name in ("INDEX_URL", "EXTRA_INDEX_URL", "TRUSTED_HOST", "USER")
    ] == [
        "https://me:p%40ss@b/simple",
        "https://c",
        "c",
        None,
    ]
    assert (found.certificates.startswith(pem), "PRIVATE" in found.certificates) == (True, False)


def test_only_typed_credentials_become_variables():
    kept = ["git+ssh://me@h/a@v1", "-i https://me:${TOKEN}@h", "a @ https://h/a@b.zip"]
    lines, values = split_credentials(["-i https://me:p@ss@h/simple", "git+https://token@h/a@v1", *kept])
    assert lines[:2] == (
        "-i https://${LAUNCH_PIP_CREDENTIALS_1}@h/simple",
        "git+https://${LAUNCH_PIP_CREDENTIALS_2}@h/a@v1",
    )
    assert (list(values.values()), list(lines[2:]), list(map(masked, kept))) == (["me:p@ss", "token"], kept, kept)


def test_a_projects_copy_lacks_its_env_file(home):
    for name in ("setup.py", "prod.env"):
        Path(name).write_text("")
    Path(".env").symlink_to("prod.env")
    sent = from_pip.recipe_for(["-e ./"], "base", Path, dict, [Path(".env")]).request_on("base").context
    assert [name for name in sent if name.startswith("project/")] == ["project/setup.py"]


def test_each_login_in_a_file_that_stays_becomes_a_variable_of_its_own(home):
    Path("c.txt").write_text("# password: one\n-i https://me:first@h\na==1 \\\n  --hash=sha256:0")
    Path("pyproject.toml").write_text('[project]\ndependencies = ["b @ https://me:second@h/b.whl"]')
    lines = ["-f https://${LAUNCH_PIP_CREDENTIALS_1}@h", "-c ./c.txt", "-e ./"]
    request = from_pip.recipe_for(
        lines, "base", Path, lambda: {"LAUNCH_PIP_CREDENTIALS_1": "me:typed"}
    ).base.request_on("base")
    assert request.context["packages/files/c.txt"] == "-i https://${LAUNCH_PIP_CREDENTIALS_2}@h\na==1   --hash=sha256:0"
    assert plan_in(request)["lines"][-1] == "b @ https://${LAUNCH_PIP_CREDENTIALS_3}@h/b.whl"
    assert {"typed", "first", "second"} <= set(request.masked)


def test_a_password_behind_a_variable_is_taken_out():
    line = "-i https://${USER}:hunter2@host/simple"
    assert split_credentials([line]) == (
        ("-i https://${USER}:${LAUNCH_PIP_CREDENTIALS_1}@host/simple",),
        {"LAUNCH_PIP_CREDENTIALS_1": "hunter2"},
    )


def test_of_a_folder_of_links_only_packages_are_sent(home):
    for name in (".env", "notes.txt", "a-1-py3-none-any.whl"):
        (home / name).write_text("x")
    sent = from_pip.recipe_for(["-f ./", "a"], "base", Path).request_on("base").context
    assert [name for name in sent if name.startswith("packages/files/")] == ["packages/files/a-1-py3-none-any.whl"]


def test_an_ignored_requirements_file_is_sent_only_if_the_project_reads_it(home):
    (home / ".dockerignore").write_text("requirements*")
    (home / "setup.py").write_text("open('requirements.txt')")
    for name in ("requirements.txt", "requirements-private.txt"):
        (home / name).write_text("x")
    sent = from_pip.recipe_for(["-e ./"], "base", Path).request_on("base").context
    assert [name for name in sent if name.startswith("project/req")] == ["project/requirements.txt"]


def test_a_clone_keeps_no_login(home):
    (home / "src/x/.git").mkdir(parents=True)
    (config := home / "src/x/.git/config").write_text("url = https://me:hunter2@host/x.git\n")
    forget_logins([home])
    assert config.read_text() == "url = https://host/x.git\n"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Torch_Scatter>=2 ; python_version > '3'", "torch-scatter"),
        ("torch-spline-conv --hash=sha256:0", "torch-spline-conv"),
        ("https://h/whl/torch-2.4.0%2Bcu121/pyg_lib-0.4.0%2Bpt24cu121-cp311-cp311-linux_x86_64.whl", "pyg-lib"),
        ("git+https://h/rusty1s/pytorch_sparse.git@0.6.18", "torch-sparse"),
        ("-e /workspace/project/pytorch_cluster", "torch-cluster"),
        ("-e /workspace/project/pytorch_cluster/examples", ""),
        ("git+https://h/a/torch-scatter-tools.git", ""),
        ("other @ https://h/pytorch_scatter.zip", ""),
        ("torch-sparse-solve", ""),
        ("-f https://h/torch-scatter", ""),
    ],
)
def test_an_extension_is_known_by_its_name_or_its_place(line, name):
    assert extensions.named_in(line) == name


@pytest.mark.parametrize(
    ("cards", "listed"),
    [
        (["8.9", "8.6"], "8.6+PTX"),
        (["7.5", "12.0"], "7.0;9.0+PTX"),
        ([], "7.0;8.0;8.6;9.0+PTX"),
        (["3.7", "8.0"], "8.0+PTX"),
    ],
)
def test_each_card_gets_the_newest_architecture_of_torchs_that_it_runs(cards, listed):
    assert extensions.architectures(cards, "sm_70 sm_80 sm_86 sm_90 sm_90a compute_90") == listed


@pytest.mark.parametrize(
    ("version", "cuda", "line", "page", "tag"),
    [
        ("2.4.1+cu121", "12.1", "pyg-lib", "torch-2.4.0+cu121.html", "0.4.0"),
        ("2.13.0", "", "pyg-lib", "torch-2.13.0+cpu.html", "0.8.0"),
        ("2.1.0a0+32f93b1", "12.3", "pyg-lib==0.3.1", None, "0.3.1"),
        ("2.9.0.dev20250701+cu128", "12.8", "pyg-lib", None, "0.6.0"),
    ],
)
def test_the_wheel_and_the_source_are_those_for_the_images_torch(version, cuda, line, page, tag):
    *_, wheel, source = extensions.ways("pyg-lib", [line], [], extensions.Torch(version, cuda, ""))
    assert (None if wheel.obstacle else wheel.options[1].rpartition("/")[2]) == page
    assert source.lines[-1].endswith(f"pyg-lib.git@{tag}")
