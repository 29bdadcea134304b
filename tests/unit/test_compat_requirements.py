import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.compat import judge
from launcher.compat.needs import is_met
from launcher.host import Gpu, Host

T4 = Gpu(0, "GPU-a", "Tesla T4", (7, 5), brand="tesla", data_centre=True)
HOST = Host("470.82.01", (11, 4), (T4,))


@pytest.mark.parametrize(
    ("requirement", "met"),
    [
        ("", True),
        ("cuda>=9.0", True),
        ("cuda>=11.10", False),
        ("cuda=11.4.0", True),
        ("cuda>11.4", False),
        ("driver>470,driver<471", True),
        ("driver=470", False),
        ("cuda>=12.2 brand=tesla,driver>=470,driver<471", True),
        ("cuda>=12.2  brand=geforce,driver>=470,driver<471 brand=tesla,driver>=525,", False),
        ("BRAND=Tesla,arch<=7.5", True),
        ("brand!=tesla", False),
        ("brand>tesla", None),
        ("cuda>=twelve", None),
        ("memory>=16", None),
        ("memory>=16,cuda>=12", False),
        ("memory>=16 cuda>=11", True),
        ("memory>=16 cuda>=12", None),
    ],
)
def test_conditions(requirement, met):
    assert is_met(requirement, HOST, T4) is met


WORDS = ["cuda", "driver", "arch", "brand", ">=", "<", "=", "!", ",", " ", ".", "12", "470", "9" * 5000]
TEXT = st.text() | st.lists(st.sampled_from(WORDS)).map("".join)
NAMES = ["NVIDIA_REQUIRE_CUDA", "CUDA_VERSION", "NVIDIA_PYG_VERSION", "NVIDIA_PYTORCH_VERSION"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(TEXT, st.dictionaries(st.sampled_from(NAMES), TEXT), st.just("470.82.01") | TEXT)
def test_any_metadata_gives_a_verdict(image, env, driver):
    (verdict,) = judge(image, env, Host(driver, (11, 4), (T4,))).gpus
    assert verdict.reason
    assert verdict.ok != bool(verdict.hint)
