import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.compat import described_host, judge
from launcher.compat.releases import CUDA_DRIVERS, RELEASES
from launcher.errors import LaunchError
from launcher.host import Gpu, Host
from launcher.values import replace


def ngc(tag):
    return f"nvcr.io/nvidia/pyg:{tag}-py3"


def verdict(driver, gpu, image="nvcr.io/nvidia/pyg:23.11-py3", env=None):
    return judge(image, env, described_host(driver, [gpu])).gpus[0]


@pytest.mark.parametrize(
    ("driver", "gpu", "reason", "doubted"),
    [
        ("535.54.03", "RTX 3090", "runs", False),
        ("580.82.07", "RTX 4090", "runs", False),
        ("535.104.05", "Tesla P100", "runs", False),
        ("535.104.05", "H100", "runs", False),
        ("470.82.01", "A100", "runs by forward compatibility", False),
        ("470.57.02", "Tesla T4", "runs by forward compatibility", False),
        ("470.103.01", "Tesla T4", "runs by forward compatibility", False),
        ("525.85.12", "A100", "runs by forward compatibility", False),
        ("450.51.06", "V100", "runs by forward compatibility", True),
        ("510.47.03", "V100", "runs by forward compatibility", True),
    ],
)
def test_hosts_that_run_23_11(driver, gpu, reason, doubted):
    result = verdict(driver, gpu)
    assert (result.ok, result.reason, result.warning is not None) == (True, reason, doubted)


@pytest.mark.parametrize(
    ("driver", "gpu", "reason", "hint"),
    [
        ("470.42.01", "T4", "R470 needs 470.57", "driver 535"),
        ("450.36.06", "T4", "R450 needs 450.51", "driver 535"),
        ("510.39.01", "T4", "R510 needs 510.47", "driver 535"),
        ("525.60.13", "T4", "R525 needs 525.85", "image: 23.01"),
        ("470.82.01", "RTX 3090", "forward compatibility is for data-centre", "driver 535"),
        ("525.85.12", "RTX 4090", "forward compatibility is for data-centre", "image: 23.01"),
        ("520.61.05", "A100", "R520 is not forward-compatible", "driver 535"),
        ("515.65.01", "A100", "R515 is not forward-compatible", "23.01`, which runs here by forward"),
        ("470.82.01", "Tesla K80", "capability 3.7", "No NGC PyG release"),
        ("535.104.05", "Tesla M60", "capability 5.2", "No NGC PyG release"),
        ("570.86.10", "RTX 5090", "no kernels", "25.03`, which runs here (it needs driver 570"),
        ("560.35.03", "RTX 5090", "no kernels", "25.03`, built for this GPU, and install driver 570"),
    ],
)
def test_hosts_that_cannot_run_23_11(driver, gpu, reason, hint):
    error = judge(ngc("23.11"), None, described_host(driver, [gpu])).refusal()
    assert not verdict(driver, gpu).ok
    assert error.exit_code == 78
    assert gpu in error.message
    assert reason in error.message
    assert hint in error.hint
    assert "--skip-compat" in error.hint


def test_23_11_accepts_exactly_the_branches_of_its_notes():
    def accepted(gpu):
        return [branch for branch in range(400, 537) if verdict(f"{branch}.200", gpu).ok]

    assert accepted("A100") == [450, 470, 510, 525, 535, 536]
    assert accepted("RTX 3090") == [535, 536]


def test_the_pulled_image_settles_the_doubt_about_r510():
    assert "R510" in verdict("510.47.03", "A100", env={"CUDA_VERSION": "12.3.0.024"}).warning
    assert verdict("510.47.03", "A100", env={"CUDA_VERSION": "12.2.2.009"}).warning is None


def test_an_unfit_card_leaves_the_others_usable():
    host = described_host("470.82.01", ["Tesla K80", "Tesla T4"])
    assert judge(ngc("23.11"), None, host).usable == host.gpus[1:]


def test_a_lost_card_is_left_out_for_its_own_reason():
    host = described_host("535.104.05", ["A100"] * 4)
    lost = Gpu(0, "", "unknown", fault="has fallen off the bus")
    result = judge(ngc("23.11"), None, replace(host, gpus=(lost, *host.gpus[1:])))
    assert result.usable == host.gpus[1:]
    assert result.gpus[0].reason == "has fallen off the bus"
    assert "--skip-compat" not in judge(ngc("23.11"), None, replace(host, gpus=(lost,))).refusal().hint


def test_mig_instances_and_unified_memory_are_judged_like_any_card():
    instance = Gpu(0, "MIG-a", "A100 MIG 1g.5gb", (8, 0), 4864, data_centre=True, mig_instance=1)
    assert judge(ngc("23.11"), None, Host("470.82.01", (11, 4), (instance,))).usable == (instance,)
    unified = Gpu(0, "GPU-a", "GB10", (12, 1))
    assert judge(ngc("25.09"), None, Host("580.95.05", (13, 0), (unified,))).usable == (unified,)


def test_like_cards_share_a_line_of_the_refusal():
    error = judge(ngc("23.11"), None, described_host("520.61.05", ["A100"] * 3)).refusal()
    assert error.message.count("\n") == 1
    assert "GPU 0, 1, 2 (A100): driver 520.61.05" in error.message
    assert error.hint.count("535") == 1


def test_a_host_without_gpus():
    result = judge("busybox", {}, Host())
    assert result.warnings == ()
    assert (result.refusal().exit_code, result.refusal().kind) == (78, "no_gpu")


@pytest.mark.parametrize(
    ("tag", "driver", "gpu", "outcome"),
    [
        ("23.01", "525.60.13", "RTX 3090", "runs"),
        ("24.11", "550.54.15", "A100", "runs"),
        ("24.11", "550.54.15", "RTX 4090", "minor-version"),
        ("24.11", "510.47.03", "A100", "refused"),
        ("24.11", "570.86.10", "B200", "refused"),
        ("25.03", "570.86.10", "V100", "refused"),
        ("25.09", "570.86.10", "RTX 5090", "refused"),
        ("25.09", "570.86.10", "B200", "runs"),
        ("26.05", "580.82.07", "RTX 5090", "minor-version"),
        ("26.05", "535.104.05", "A100", "if at all"),
        ("26.05", "470.82.01", "A100", "refused"),
    ],
)
def test_other_releases(tag, driver, gpu, outcome):
    result = verdict(driver, gpu, ngc(tag))
    assert outcome in (result.reason if result.ok else "refused")
    assert (result.warning is None) == (outcome in ("runs", "refused"))


def test_a_card_too_old_for_a_new_release_is_sent_to_the_last_that_has_it():
    assert "image: 24.11" in verdict("580.82.07", "V100", ngc("25.09")).hint


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from([release.tag for release in RELEASES]),
    st.sampled_from([drivers.branch for drivers in CUDA_DRIVERS.values()]),
    st.sampled_from(["K80", "V100", "GTX 1080", "T4", "RTX 4090", "H100", "B200", "RTX 5090"]),
)
def test_following_a_hint_leads_to_a_host_that_runs(tag, branch, gpu):
    driver = f"{branch}.100"
    for way in verdict(driver, gpu, ngc(tag)).hint.split(", or "):
        image = re.search(r"image: ([\d.]+)", way)
        install = re.search(r"nstall driver (\d+)", way)
        if image or install:
            result = verdict(install[1] if install else driver, gpu, ngc(image[1] if image else tag))
            assert (result.ok, result.warning) == (True, None)


@pytest.mark.parametrize(
    ("image", "env"),
    [
        (ngc("23.11") + "@sha256:" + "0" * 64, None),
        (ngc("23.01") + "@sha256:" + "0" * 64, {"NVIDIA_PYG_VERSION": "23.11"}),
        ("lab/gnn:1", {"NVIDIA_PYG_VERSION": "23.11"}),
        ("mirror.example/pyg:23.11-py3", {"NVIDIA_PYTORCH_VERSION": "23.11", "CUDA_VERSION": "12.3.0.024"}),
    ],
)
def test_23_11_under_other_names(image, env):
    assert not verdict("525.85.12", "RTX 3090", image, env).ok
    assert verdict("525.85.12", "A100", image, env).ok


@pytest.mark.parametrize("image", ["lab/gnn:23.11-py3", ngc("24.02"), ngc("99.01")])
def test_nothing_is_said_of_an_unknown_image_before_the_pull(image):
    result = judge(image, None, described_host("418.67", ["K80"]))
    assert (result.gpus[0].ok, result.gpus[0].warning, result.warnings) == (True, None, ())


@pytest.mark.parametrize("env", [{}, {"CUDA_VERSION": "latest", "NVIDIA_PYG_VERSION": "nightly"}])
def test_an_image_without_a_sign_of_cuda_gets_one_line(env):
    result = judge("busybox", env, described_host("535.104.05", ["A100", "A100"]))
    assert len(result.warnings) == 1
    assert [(gpu.ok, gpu.warning) for gpu in result.gpus] == [(True, None)] * 2


@pytest.mark.parametrize(
    ("env", "driver", "gpu", "ok", "doubted"),
    [
        ({"CUDA_VERSION": "12.3.2.001"}, "545.23.08", "RTX 3090", True, False),
        ({"CUDA_VERSION": "12.3.2.001"}, "535.104.05", "RTX 3090", True, True),
        ({"CUDA_VERSION": "12.3.2.001"}, "470.82.01", "RTX 3090", False, False),
        ({"CUDA_VERSION": "12.3.2.001"}, "470.82.01", "A100", True, True),
        ({"CUDA_VERSION": "12.1.1"}, "570.86.10", "RTX 5090", True, True),
        ({"CUDA_VERSION": "11.4"}, "470.82.01", "K80", True, False),
        ({"CUDA_VERSION": "13"}, "580.82.07", "V100", False, False),
        ({"CUDA_VERSION": "99.0"}, "580.82.07", "A100", True, True),
        ({"CUDA_VERSION": "12.3.2", "NVIDIA_PYG_VERSION": "24.02"}, "470.82.01", "A100", True, False),
        ({"CUDA_VERSION": "12.3.2", "NVIDIA_PYG_VERSION": "24.02"}, "570.86.10", "B200", False, False),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.4"}, "535.104.05", "RTX 3090", False, False),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.4 brand=tesla,driver>=535"}, "535.104.05", "T4", True, True),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.4", "NVIDIA_DISABLE_REQUIRE": "true"}, "535", "T4", True, False),
        ({"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"}, "535.104.05", "T4", True, False),
        ({"NVIDIA_REQUIRE_CUDA": "???"}, "535.104.05", "T4", True, True),
    ],
)
def test_an_unknown_image_is_judged_by_its_metadata(env, driver, gpu, ok, doubted):
    result = verdict(driver, gpu, "lab/gnn:1", env)
    assert (result.ok, result.warning is not None) == (ok, doubted)


def test_a_new_driver_is_not_offered_where_it_would_not_help():
    env = {"CUDA_VERSION": "12.2.2", "NVIDIA_REQUIRE_ARCH": "arch>=8.0"}
    result = verdict("580.82.07", "T4", "lab/gnn:1", env)
    assert "arch>=8.0" in result.reason
    assert "install" not in result.hint.lower()


def test_arm_and_wsl_get_warnings():
    host = described_host("535.104.05", ["GH200"])
    assert judge(ngc("23.11"), None, host).warnings == ()
    assert "gdc" in judge(ngc("23.11"), None, replace(host, machine="aarch64")).warnings[0]
    assert "WSL 2" in judge(ngc("23.11"), None, replace(host, wsl=True)).warnings[0]


@pytest.mark.parametrize(
    ("name", "capability", "data_centre"),
    [
        ("NVIDIA A100-SXM4-40GB", (8, 0), True),
        ("NVIDIA A10", (8, 6), True),
        ("NVIDIA RTX A1000", (8, 6), False),
        ("a6000", (8, 6), False),
        ("rtx3090ti", (8, 6), False),
        ("Quadro RTX 6000", (7, 5), False),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), False),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), True),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", (12, 0), False),
        ("Quadro RTX 5000", (7, 5), False),
        ("NVIDIA GeForce RTX 5090", (12, 0), False),
        ("Tesla V100-PCIE-32GB", (7, 0), True),
        ("Quadro GV100", (7, 0), False),
        ("Tesla P40", (6, 1), True),
        ("Quadro P4000", (6, 1), False),
        ("NVIDIA L40S", (8, 9), True),
    ],
)
def test_models_by_name(name, capability, data_centre):
    (gpu,) = described_host("535", [name]).gpus
    assert (gpu.capability, gpu.data_centre) == (capability, data_centre)


def test_an_unknown_model_is_a_warning_unless_no_model_would_run():
    result = verdict("470.82.01", "Z9000")
    assert result.ok
    assert "capability is not known" in result.warning
    assert "data-centre" in result.warning
    assert not verdict("460.91.03", "Z9000").ok


@pytest.mark.parametrize("driver", ["", "latest", "12.2", "535.", "535.1.2.3", "-535", "5" * 5000])
def test_a_malformed_driver_is_a_usage_error(driver):
    with pytest.raises(LaunchError, match="not a driver version") as error:
        described_host(driver, ["T4"])
    assert error.value.exit_code == 2


def test_the_manual_lists_every_release():
    page = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
    rows = re.findall(r"(?m)^\| (\d\d\.\d\d) \| ([\d.]+) \| (\d+) \|", page)
    assert rows == [
        (row.tag, ".".join(map(str, row.cuda)), str((row.drivers or CUDA_DRIVERS[row.cuda[:2]]).branch))
        for row in RELEASES
    ]
