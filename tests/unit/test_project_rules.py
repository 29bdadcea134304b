"""What counts as code, and what the text of a script shows."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.errors import LaunchError
from launcher.project import rules, scan
from launcher.project.scan import shared_folders
from launcher.project.view import can_overlay
from launcher.runs.secrets import MaskedOutput, mask

CODE = [
    *("models/gcn.py", "cls_token.yaml"),
    *("train.py", "run.sh", "Makefile", "Dockerfile.gpu", "pyproject.toml", "requirements-dev.txt", "params.json"),
    *("src/data/loader.py", "datasets/__init__.py", "datasets/ogb/arxiv.py", "datasets/cora.yaml", "results/plot.py"),
    *("conf/dataset/cora.yaml", "conf/wandb/default.yaml", "configs/results.json", "csrc/kernel.cu", "tokenizer.yaml"),
]
NOT_CODE = [
    *("README.md", "LICENSE", "notes.txt", "results.csv", "metrics.json", "test_results.json", "best.pt", "train.log"),
    *("results/seed_1.json", "outputs/2024/run/config.yaml", "data/splits.json", "data/Cora/raw/convert.py"),
    *(
        "docs/conf.py",
        "wandb/run-1/files/code/train.py",
        "env/pyvenv.cfg",
        "env/lib/x.py",
        ".venv/x.py",
        "ignored/lib/x.py",
    ),
    *(".env", "secrets.yaml", "hf_token", "credentials.json", "secrets.py", "plots.ipynb", "__pycache__/a.py"),
]


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return str(folder)


def test_code_is_source_and_configuration(tmp_path):
    assert sorted(scan.find_code(make(tmp_path, CODE + NOT_CODE), {"ignored", "models"})) == sorted(CODE)


def test_a_tree_of_results_under_any_name_is_data_and_hides_no_package_beside_it(tmp_path, monkeypatch):
    results = [f"lib/a/{run}/{name}.json" for run in range(600) for name in ("args", "final")]
    project, listed = make(tmp_path, [*results, "lib/z/model.py"]), []
    monkeypatch.setattr(os, "scandir", lambda path, scandir=os.scandir: (listed.append(path), scandir(path))[1])
    assert list(scan.find_code(project, ())) == ["lib/z/model.py"]
    assert len(listed) < 300


def test_too_much_code_is_refused_with_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FILES", 2)
    with pytest.raises(LaunchError, match="more code than 2 files"):
        scan.find_code(make(tmp_path, ["a.py", "b.py", "c.py"]), ())


def test_dataset_folders_are_shared_less_any_code_in_them(tmp_path):
    project = make(tmp_path, ["storage/x", "datasets/__init__.py", "datasets/cora/x", "datasets/lib/a.py", "nfs/x"])
    (tmp_path / "data").symlink_to("storage")
    (tmp_path / "dataset").symlink_to("/tmp")
    shared = shared_folders(project, ["datasets/__init__.py", "datasets/lib/a.py"], ["/", f"{project}/nfs"])
    assert shared == ["datasets/cora", "nfs", "storage"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Planetoid('./data', name)", {"data"}),
        ('osp.join(here, "dataset", name)', {"dataset"}),
        ("wget -O datasets/x.zip", {"datasets"}),
        ("data = dataset[0]; from datasets import load", set()),
        ("open('data.pt'); '/workspace/data/x'; print('data loaded')", set()),
    ],
)
def test_a_dataset_folder_is_made_only_if_the_code_names_it(text, named):
    assert rules.dataset_folders_named(text) == named


def test_what_a_shell_script_writes_and_appends_to():
    script = 'a >> "r.csv" 2>&1; b | tee -a ../log.txt; c >p_$SEED.json; cp -f x y.yaml; d > "$OUT"'
    script += '; e >>logs/"$1".log; sed -i s/a/b/ z.yaml'
    assert rules.appended_by_shell(script, "/p/sub") == {"/p/sub/r.csv", "/p/log.txt"}
    assert rules.written_by_shell(script, "/p") == {
        "/p/r.csv",
        "/log.txt",
        "/p/p_*.json",
        "/p/y.yaml",
        "/p/logs/*.log",
        "/p/z.yaml",
    }


@pytest.mark.parametrize(
    ("project", "view", "kernel", "is_possible"),
    [
        ("/srv/p", "/var/state", "5.15.0-91-generic", True),
        ("/srv/p", "/var/state", "5.4.0", False),
        ("/home/p", "/var/state", "6.8.0", False),
        ("/srv/p", "/home/state", "6.8.0", False),
        ("/srv/p", "/srv/p/state", "6.8.0", False),
        ("/srv/a,upperdir=b", "/var/state", "6.8.0", False),
    ],
)
def test_where_an_overlay_is_possible(project, view, kernel, is_possible):
    assert can_overlay(project, view, {"/": "ext4", "/home": "nfs4"}, kernel) is is_possible


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.sampled_from([b"abababcd", b"ab", b"abab", b"cd", b"\n", b"x"])), st.integers(1, 9))
def test_a_secret_is_masked_wherever_the_output_is_cut(parts, size):
    whole, passed = b"".join(parts), []
    output = MaskedOutput(lambda _, data: passed.append(data), [b"abababcd"])
    for start in range(0, len(whole), size):
        output.write(1, whole[start : start + size])
    output.flush()
    assert b"".join(passed) == whole.replace(b"abababcd", b"***")


def test_the_password_of_any_url_is_masked():
    assert mask(b"https://me:hunter2hunter2@host:8080/a@b", ()) == b"https://me:***@host:8080/a@b"
