"""A real PyG script that knows nothing of the launcher gets right numbers in a sweep."""

import re
from pathlib import Path

import pytest

from tests.bench.runs import HOLD, detach, release
from tests.bench.torch_jobs import STAND_IN_TORCH
from tests.bench.waiting import until

SCRIPT = """
import os, sys, time, torch
from torch_geometric import seed_everything
from torch_geometric.data import InMemoryDataset
from torch_geometric.datasets import FakeDataset
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomNodeSplit

class Graph(InMemoryDataset):
    processed_file_names = ["graph.pt"]

    def __init__(self, root):
        super().__init__(root)
        self.load(self.processed_paths[0])

    def process(self):
        print("building")
        time.sleep(3)
        split = RandomNodeSplit(num_val=0.2, num_test=0.2)
        self.save([split(FakeDataset(avg_num_nodes=200)[0])], self.processed_paths[0])

seed_everything(seed := int(sys.argv[1]))
data = Graph(ROOT)[0]
model = GCN(data.num_features, 16, 2, 10)
optimizer, best = torch.optim.Adam(model.parameters(), lr=0.01), float("inf")
loss = lambda mask: torch.nn.functional.cross_entropy(model(data.x, data.edge_index)[mask], data.y[mask])
for epoch in range(10):
    optimizer.zero_grad()
    loss(data.train_mask).backward()
    optimizer.step()
    if (val := loss(data.val_mask).item()) < best:
        best = val
        torch.save(model.state_dict(), "best.pt")
model.load_state_dict(torch.load("best.pt"))
print("test", test := loss(data.test_mask).item())
is_new = not os.path.exists("results.csv")
with open("results.csv", "a") as table:
    table.write("seed,test\\n" * is_new + f"{seed},{test}\\n")
"""
KEYS = "image: pyg-launch-cpu\ngpus: 0\nenv: {OMP_NUM_THREADS: 1}\n"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("root", "seeds"), [("./data", 8), ("graphs/cached", 2)])
def test_each_run_of_a_sweep_reports_what_it_reports_alone(box, cpu_image, root, seeds):
    script = SCRIPT.replace("ROOT", repr(root))
    (box.dir / "train.py").write_text(script)
    first = detach(box, box.job(f"gpus: 0\ncommand: {HOLD}"))
    grid = f"sweep: {{seed: {{from: 1, to: {seeds}}}}}\nparallel: {seeds}"
    sweep = detach(box, box.job(f"{KEYS}command: python train.py ${{{{ seed }}}}\n{grid}"), "--after", first)
    (box.dir / "train.py").write_text("raise SystemExit('edited')")
    release(box)
    assert box.launch("wait", sweep, timeout=600).returncode == 0
    logs = [box.launch("logs", f"{sweep}-{seed}").stdout for seed in range(1, seeds + 1)]
    assert sum("building" in log for log in logs) == 1
    reported = [re.search(r"test (.*)", log)[1] for log in logs]
    rows = [f"{seed},{test}" for seed, test in enumerate(reported, 1)]
    assert (box.dir / "results.csv").read_text().split() == ["seed,test", *rows]

    (box.dir / "train.py").write_text(script)
    each_alone = f"import runpy, sys\nfor n in range(1, {seeds + 1}): sys.argv[1:] = [n]; runpy.run_path('train.py')"
    (box.dir / "alone.py").write_text(each_alone)
    alone = box.launch(box.job(f"{KEYS}command: python alone.py"), timeout=600).stdout
    assert alone.splitlines() == [f"test {test}" for test in reported]


def test_a_dataset_whose_builder_was_killed_is_built_again_and_two_builds_differ(box, cpu_image):
    (box.dir / "build.py").write_text("""
import os, torch
from torch_geometric.data import Dataset

class Numbers(Dataset):
    processed_file_names = ["x.txt"]

    def process(self):
        with open(self.processed_paths[0], "w") as file:
            if not os.path.exists("killed"):
                open("killed", "w"), os.kill(os.getpid(), 9)
            file.write(str(torch.rand(1).item()))

print(len({open(Numbers(root).processed_paths[0]).read() for root in ("data/train", "data/test")} - {""}))
""")
    job = box.job(f"{KEYS}command: python build.py")
    assert (box.launch(job).returncode, box.launch(job).stdout) == (137, "2\n")
    assert list(box.dir.rglob(".pyg-launch*")) == []


@pytest.mark.parametrize(("edited", "is_marked"), [("main.py", False), ("later.py", True)])
def test_an_edit_marks_the_hash_only_if_python_has_read_it(box, cpu_image, edited, is_marked):
    waits = "import os, time\nopen('begun.txt', 'w')\nwhile not os.path.exists('go'): time.sleep(0.1)\nimport later"
    (box.dir / "main.py").write_text(waits)
    (box.dir / "later.py").touch()
    job_id = detach(box, box.job(f"{KEYS}command: python main.py"))
    until((box.dir / "begun.txt").exists)
    (box.dir / edited).write_text("edited = True")
    release(box)
    assert box.launch("wait", job_id, "--json").json["code_hash"].endswith("-edited") == is_marked


TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.mark.parametrize(
    ("before", "code", "said"),
    [
        ("", 0, "succeeded"),
        (f"STAND_IN_CUDA_FAILURE='{TOO_OLD}'", 78, "Install a driver as new as"),
        ("STAND_IN_CUDA_FAILURE=none", 78, "launch doctor"),
        ("CUDA_VISIBLE_DEVICES=3", 78, "CUDA_VISIBLE_DEVICES=3"),
        ("CUDA_VISIBLE_DEVICES=", 0, "succeeded"),
    ],
)
def test_a_job_that_cannot_use_its_card_fails_with_the_cause(box, cpu_image, before, code, said):
    (box.dir / "train.py").write_text("import torch\ntry: torch.cuda.is_available()\nfinally: print('trained')")
    keys = f"image: pyg-launch-cpu\nmounts: ['{STAND_IN_TORCH}:/torch:ro']\nenv: {{PYTHONPATH: /torch}}"
    done = box.launch(box.job(f"{keys}\ncommand: |\n  {before} python train.py || true"))
    assert (done.returncode, done.stdout, said in done.stderr) == (code, "" if code else "trained\n", True), done.stderr


def test_a_cpu_build_of_torch_fails_only_under_require_gpu(box, cpu_image):
    job = box.job("image: pyg-launch-cpu\ncommand: python -c 'import torch'")
    required = box.launch(job, "--require-gpu")
    assert (required.returncode, "was built without CUDA" in required.stderr, box.launch(job).returncode) == (
        78,
        True,
        0,
    )


def test_a_dataset_is_shared_wherever_its_root_lies_and_keeps_the_runs_own_files(box, cpu_image):
    (box.dir / "build.py").write_text("""
import os, random
from torch_geometric.data import Dataset

class Split(Dataset):
    processed_file_names = ["split.txt"]

    def process(self):
        open(self.processed_paths[0], "w").write(open(f"{self.root}/edges.csv").read() + os.urandom(4).hex())

class Files(Dataset):
    len = lambda self: len(os.listdir(self.root))

for root in ("graphs", "/tmp/Cora", os.path.expanduser("~/pyg")):
    os.makedirs(root, exist_ok=True)
    open(f"{root}/edges.csv", "w").write("edges-")
    Split(root)
    print(open(f"{root}/processed/split.txt").read())
os.mkdir("own"), open("own/0.pt", "w")
print(len(Files("own")))
""")
    sweep = box.launch(box.job(f"{KEYS}command: python build.py\nsweep: {{n: [1, 2]}}"), "--json", timeout=250).json
    first, second = (box.launch("logs", run["id"]).stdout for run in sweep["runs"])
    assert (first, first.count("edges-"), first.split()[-1]) == (second, 3, "1")
    assert [file for file in (*box.dir.rglob("*"), *Path(sweep["output_dir"]).rglob("*")) if file.is_symlink()] == []
