"""Which product line a card belongs to. Only data-centre cards run a newer CUDA than their driver's."""

import re

# nvmlBrandType_t in nvml.h, spelt as in NVIDIA_REQUIRE_CUDA of the nvidia/cuda images.
BRANDS = {
    0: "unknown",
    1: "quadro",
    2: "tesla",
    3: "nvs",
    4: "grid",
    5: "geforce",
    6: "titan",
    7: "vapps",
    8: "vpc",
    9: "vcs",
    10: "vws",
    11: "cloudgaming",
    12: "quadrortx",
    13: "nvidiartx",
    14: "nvidia",
    15: "geforcertx",
    16: "titanrtx",
}
# A100, H100, L4 and their kin are plain "nvidia". From "grid" on, these are virtual GPUs on such cards.
_DATA_CENTRE_BRANDS = {"tesla", "nvidia", "grid", "vapps", "vpc", "vcs", "vws", "cloudgaming"}
_DESKTOP_NAME = re.compile(r"GeForce|Quadro|TITAN|RTX(?!.*Server)|\bT\d{3,4}\b")


def is_data_centre(brand: str | None, name: str) -> bool:
    """Tell whether a card is a data-centre model. Where the brand is not known, the name decides."""
    return brand in {*_DATA_CENTRE_BRANDS, "unknown", None} and not _DESKTOP_NAME.search(name)
