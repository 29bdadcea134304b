"""`launch tensorboard` through the real TensorBoard's HTTP interface."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.bench import until
from tests.bench.runs import detach, read_until

# The images have no TensorBoard, so the jobs copy records that its writer has made here. Names and modes are those of
# its EventFileWriter (2.22.0): the file is opened once with "wb", and then with "ab" for each flush.
TRAIN = """\
import os, sys, time
seed, folder = sys.argv[1:]
os.makedirs(folder, exist_ok=True)
name = f"{folder}/events.out.tfevents.1700000000.host.{seed}.0"
def flush(step, mode):
    with open(name, mode) as file:
        file.write(open(f"{seed}-{step}.bin", "rb").read())
flush(0, "wb")
while not os.path.exists("/workspace/data/go"):
    time.sleep(0.1)
flush(1, "ab")
"""


def write_point(file, step, value):
    event = Event(wall_time=1, step=step, summary=Summary(value=[Summary.Value(tag="loss", simple_value=value)]))
    with open(file, "wb") as stream:
        RecordWriter(stream).write(event.SerializeToString())


def serve(box, *ids):
    server = box.start("tensorboard", *ids)
    return server, re.search(r"is at (http://127.0.0.1:\d+/\w+/)", read_until(server.stderr, "ssh -N -L"))[1]


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return json.load(response)


def losses(url):
    scalars = f"{url}data/plugin/scalars"
    queries = {run: urllib.parse.urlencode({"run": run, "tag": "loss"}) for run in get(f"{scalars}/tags")}
    return {run: [value for _, _, value in get(f"{scalars}/scalars?{query}")] for run, query in queries.items()}


@pytest.mark.usefixtures("cpu_image")
def test_each_run_shows_its_own_events_while_it_runs_and_after_they_have_moved(box):
    (box.dir / "train.py").write_text(TRAIN)
    (box.dir / "runs").mkdir()
    write_point(box.dir / "runs/events.out.tfevents.1600000000.host.1.0", 0, 99)
    for seed in (1, 2, 3):
        for step in (0, 1):
            write_point(box.dir / f"{seed}-{step}.bin", step, 10 * seed + step)
    (gate := box.root / "gate").mkdir()
    common = f"image: pyg-launch-cpu\ngpus: 0\nmounts: ['{gate}:/workspace/data']\n"
    alone = detach(box, box.job(f"{common}command: python train.py 3 lightning_logs/version_0", "one.yaml"))
    until(lambda: (box.dir / "lightning_logs").exists())
    keys = "command: python train.py ${{ seed }} runs\nsweep: {seed: [1, 2]}\nparallel: 2"
    sweep = detach(box, box.job(common + keys, "tune.yaml"))
    names = [
        f"tune seed=1 ({sweep}-1)/runs",
        f"tune seed=2 ({sweep}-2)/runs",
        f"one ({alone})/lightning_logs/version_0",
    ]

    server, url = serve(box, sweep, alone)
    until(lambda: losses(url) == dict(zip(names, [[10], [20], [30]], strict=True)))
    (gate / "go").touch()
    assert box.launch("wait", sweep, alone).returncode == 0
    whole = dict(zip(names, [[10, 11], [20, 21], [30, 31]], strict=True))
    until(lambda: losses(url) == whole)
    server.terminate()
    assert server.wait(60) == 143

    _, url = serve(box, sweep, alone)
    until(lambda: losses(url) == whole)


def test_only_this_machine_and_those_with_the_url_are_served(box):
    write_point(box.dir / "point.bin", 0, 5)
    run = box.launch("--json", "--gpus=0", "--", "cp", "point.bin", "/workspace/output/[a]*.tfevents.1").json
    _, url = serve(box, run["id"])
    until(lambda: list(losses(url).values()) == [[5]])
    port = urllib.parse.urlsplit(url).port
    with open("/proc/net/tcp") as sockets:
        listening = [line.split()[1] for line in sockets if line.split()[3] == "0A"]
    assert [address for address in listening if address.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(f"http://127.0.0.1:{port}/data/runs")
    assert "Drop --port" in box.launch("tensorboard", run["id"], f"--port={port}").stderr


def test_without_the_guard_a_file_is_known_by_its_containers_name(box):
    write_point(box.dir / "point.bin", 0, 5)
    script = "mkdir runs && cp point.bin runs/events.out.tfevents.1.$(uname -n).7.0"
    run = box.launch("--json", "--gpus=0", "--", "sh", "-c", script).json
    _, url = serve(box, run["id"])
    until(lambda: list(losses(url).values()) == [[5]])
    other = box.launch("--json", "--gpus=0", "--", "true").json
    assert "found no event files" in box.launch("tensorboard", other["id"]).stderr
