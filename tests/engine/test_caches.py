"""What is compiled in one run serves the next, but never in place of edited code."""

import os

IMPORT = """
    import sys
    sys.addaudithook(lambda event, arguments: event == "compile" and print("compiling", arguments[1]))
    import library
    print(library.LR)
"""


def test_bytecode_of_a_read_only_module_is_kept_until_its_text_changes(box, cpu_image):
    box.job(IMPORT, "train.py")
    library = box.job("LR = 1", "../library/library.py")
    keys = f"mounts: ['{library.parent}:/library:ro']\nenv: {{PYTHONPATH: /library}}"
    job = box.job(f"image: pyg-launch-cpu\ngpus: 0\ncommand: python train.py\n{keys}")
    assert [box.launch(job).stdout for _ in range(2)] == ["compiling /library/library.py\n1\n", "1\n"]

    before = library.stat()
    library.write_text(library.read_text().replace("1", "2"))
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert box.launch(job).stdout == "compiling /library/library.py\n2\n"

    for entry in (box.root / "home-0/state/cache/compiled/bytecode").iterdir():
        os.truncate(entry, 10)
    assert box.launch(job).stdout == "compiling /library/library.py\n2\n"


def test_the_compilers_caches_outlast_a_job_and_graphs_are_tagged_with_its_code(box):
    script = """
        for folder in $TORCHINDUCTOR_CACHE_DIR $TRITON_CACHE_DIR $CUDA_CACHE_PATH; do
            mkdir -p $folder && echo -n . >>$folder/runs && cat $folder/runs && echo
        done
        echo $TORCH_COMPILE_CACHE_KEY_TAG
    """
    job = box.job("gpus: 0\ncommand: sh train.sh")
    box.job(script, "train.sh")
    *_, tag = box.launch(job).stdout.split()
    assert box.launch(job).stdout.split() == ["..", "..", "..", tag]
    box.job(f"{script}    # edited", "train.sh")
    *counts, other_tag = box.launch(job, "--set", "env.CUDA_CACHE_PATH=/tmp/own").stdout.split()
    assert (counts, other_tag == tag) == (["...", "...", "."], False)
