import pytest

from launcher.plan.advice import spawns_workers, warnings_for_text


@pytest.mark.parametrize(
    "text",
    [
        "python t.py --device cuda:2",
        "python t.py device=cuda:2",
        "python -c 'import torch; torch.ones(1).cuda(2)'",
        "x = x.to('cuda:2')  # the fast one",
        'torch.device("cuda", 2)',
        "torch.device('cuda', index=2)",
        "torch.cuda.set_device(2)",
        "model.cuda(device=2)",
        'tag, device = "#1", "cuda:2"',
        'print(x.to("cuda:2"))',
        'device = "cuda:2" if torch.cuda.is_available() else "cpu"',
    ],
)
def test_a_device_beyond_the_jobs(text):
    (warning,) = warnings_for_text(text, 2, "the command")
    assert warning.startswith("the command names cuda:2, but the job has cuda:0 to cuda:1")
    assert warnings_for_text(text, 3, "the command") == []


@pytest.mark.parametrize(
    "text",
    [
        "CUDA_VISIBLE_DEVICES=3 python t.py",
        "export CUDA_VISIBLE_DEVICES=$GPU; python t.py",
        'CUDA_VISIBLE_DEVICES="" python t.py',
        'os.environ["CUDA_VISIBLE_DEVICES"] = "3"',
        "os.environ['CUDA_VISIBLE_DEVICES']=str(args.gpu)",
        'os.putenv("CUDA_VISIBLE_DEVICES", "3")',
        'os.environ.update({"CUDA_VISIBLE_DEVICES": "3"})',
    ],
)
def test_setting_the_mask(text):
    (warning,) = warnings_for_text(text, 1, "the command")
    assert "sets CUDA_VISIBLE_DEVICES" in warning
    assert "gpus.ids" in warning


@pytest.mark.parametrize(
    "text",
    [
        "x.to('cuda:0'); x.cuda(); x.to(f'cuda:{rank}')",
        "# os.environ['CUDA_VISIBLE_DEVICES'] = '3'; x.cuda(3)",
        '"""Run it so:\n\nCUDA_VISIBLE_DEVICES=3 python t.py --device cuda:3\n"""',
        'parser.add_argument("--device", help="such as cuda:3")',
        'print("set CUDA_VISIBLE_DEVICES=3 or pass cuda:3")',
        'mask = os.environ["CUDA_VISIBLE_DEVICES"]',
        'if os.environ["CUDA_VISIBLE_DEVICES"] == "3": pass',
        'os.environ.setdefault("CUDA_VISIBLE_DEVICES", "3")',
        'note = f"CUDA_VISIBLE_DEVICES={mask}"',
        "echo CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES",
        'second = "cuda:1" if torch.cuda.device_count() > 1 else "cuda:0"',
        "python t.py --base nvidia/cuda:12 --also cuda:12.3.2",
    ],
)
def test_comments_reads_and_guards_are_no_mistake(text):
    assert warnings_for_text(text, 1, "t.py") == []


def test_a_script_gets_the_first_line_of_each_mistake():
    source = '"""Trains.\n"""\r\nx.cuda(1)\ny.cuda(1)\n\nz.cuda(2)\n'
    warnings = warnings_for_text(source, 1, "t.py")
    assert [warning.split(", but")[0] for warning in warnings] == [
        "t.py, line 3, names cuda:1",
        "t.py, line 6, names cuda:2",
    ]


def test_a_job_without_gpus():
    assert "no GPU" in warnings_for_text("x.to('cuda:0')", 0, "t.py")[0]
    assert warnings_for_text("d = 'cuda:0' if torch.cuda.is_available() else 'cpu'", 0, "t.py") == []


@pytest.mark.parametrize(
    ("source", "spawns"),
    [
        ("mp.spawn(run, nprocs=world_size)", True),
        ("torch.multiprocessing.spawn(run)", True),
        ("from torch.multiprocessing import Queue, spawn", True),
        ("mp.start_processes(run)", True),
        ("dist.init_process_group('nccl')\nmp.Process(target=run).start()", True),
        ("mp.Process(target=preprocess).start()", False),
        ("mp.set_start_method('spawn')", False),
        ("dist.init_process_group('nccl')  # not mp.spawn(run)", False),
    ],
)
def test_scripts_that_spawn_their_own_workers(source, spawns):
    assert spawns_workers(source) is spawns
