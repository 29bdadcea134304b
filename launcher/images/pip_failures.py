"""Tells from pip's output why it has failed. The first row that matches counts, so causes go before their effects."""

import re

_UNKNOWN = "pip's own words are above, and `launch show --verbose` has all of them."

_HINTS = (
    (r"No space left on device", "The engine's disk is full. Run `launch clean --images` and `docker builder prune`."),
    (
        r"No (\S+) works with torch.*\n  the file or URL that is named: (?!the image has no)",
        "Write just {0} in its place, and launch finds or compiles the one for the image's torch.",
    ),
    (
        r"No (\S+) works with torch(?:.*\n)*?  PyG's wheel: the server cannot be reached",
        "Let this host reach data.pyg.org, as with HTTPS_PROXY, or put the wheel of {0} into a folder of the project "
        "and add `-f FOLDER` to `pip`.",
    ),
    (
        r"No (\S+) works with torch(?:.*\n)*?  .*: the image has no (.*)",
        "To compile {0}, choose an image that has {1}, such as NGC's or a `-devel` one, or add that with "
        "`image: {{build: .}}`. Or choose a torch and a version that https://data.pyg.org/whl/ has a wheel for.",
    ),
    (
        r"No (\S+) works with torch",
        "Ask for a version of {0} that supports this torch, or choose an image with a torch that "
        "https://data.pyg.org/whl/ has a wheel for.",
    ),
    (r"(\S+) needs a torch that can be imported", "Choose an image with torch, or add torch to `pip`."),
    (r"No module named pip\b|python: (?:command )?not found", "The image has no `python` with pip. Choose another."),
    (
        r"externally-managed-environment",
        "The image's Python takes no packages from pip. Choose an image with a Python of its own.",
    ),
    (
        r"The user requested \(constraint\) numpy==[0-9]+\.\*",
        "A package needs another major version of NumPy than the image's, which would break the image's torch. "
        "Ask for an older version of that package, or choose a newer image. To change NumPy all the same, "
        "add it to `pip`, like 'numpy>=2'.",
    ),
    (
        r"The user requested \(constraint\) (torch-(?:scatter|sparse|cluster|spline-conv)|pyg-lib)",
        "A package needs another {0} than the one that was chosen. Add {0} to `pip` with a version that suits all.",
    ),
    (
        r"The user requested \(constraint\) (torch|torch-geometric|torchvision|triton)==",
        "A package needs another {0} than the image's, which cannot be replaced. "
        "Ask for another version of that package, or choose another image.",
    ),
    (
        r"The user requested \(constraint\) (\S+)",
        "A package does not fit {0}, which a file of -c or the image's PIP_CONSTRAINT demands. Ask for a version "
        "that fits, or change that constraint: the image's with `image: {{build: .}}`.",
    ),
    (
        r"OSError: \[Errno 2\] No such file or directory: '(/[^']+)'",
        "The image has no {0}. If `pip freeze` wrote that line, write it as NAME==VERSION.",
    ),
    (
        r"ResolutionImpossible|have conflicting dependencies",
        "The versions that the `pip` packages ask for conflict, as listed above. Loosen one of them.",
    ),
    (r"DO NOT MATCH THE HASHES|Hashes are required", "Correct or complete the hashes in the requirements."),
    (
        r"Cannot find command '(\w+)'",
        "The image has no {0}. Name the URL of an archive instead, or install it with `image: {{build: .}}`.",
    ),
    (
        r"could not read Username|Permission denied \(publickey\)|Host key verification failed|Authentication failed",
        "The repository wants a login. Write git+https://${{TOKEN}}@HOST/…, and list TOKEN under `secrets`.",
    ),
    (
        r"401 (?:Client )?Error|HTTP error 40[13]|403 Client Error|User for \S+:",
        "The index wants a login, or has refused yours. Write https://USER:${{TOKEN}}@HOST/…, and export TOKEN.",
    ),
    (
        r"fatal error: (\S+): No such file",
        "A package is compiled, and the image lacks {0}. Choose a version that has a wheel, or another image.",
    ),
    (
        r"(?:command|execute|No such file or directory:) '\S*?(gcc|g\+\+|c\+\+|nvcc|cmake)'(?! failed with exit)",
        "A package is compiled, and the image has no {0}. Choose a version that has a wheel, or another image.",
    ),
    (
        r"No module named 'torch'",
        "A package imports torch while it is built, and pip builds it apart from the image's. Name its wheels with -f, "
        "as on https://data.pyg.org/whl/, or install it with --no-build-isolation in `image: {{build: .}}`.",
    ),
    (
        r"requires a different Python",
        "A package needs another version of Python than the image has. Choose another version of either.",
    ),
    (
        r"No matching distribution found for (\S+)",
        "No index has {0} for the image's Python. Check the name and the version; pip lists above those it found.",
    ),
    (
        r"Failed (?:building wheel for|to build) (?!installable)'?([\w.-]+)",
        "The build of {0} has failed, for the reason above. Choose a version that has a wheel, or mend that.",
    ),
    (r"subprocess-exited-with-error", "A package's own build script has failed, for the reason above."),
)
# One index that cannot be reached is harmless while another has the package, so these count only where none had it.
_UNREACHABLE = (
    (
        r"CERTIFICATE_VERIFY_FAILED|SSLCertVerificationError",
        "The build does not trust the index's certificate. Name the file of its authority in PIP_CERT, or in pip.conf.",
    ),
    (r"ProxyError", "The build cannot use the proxy. Check HTTPS_PROXY, and `proxy` in pip.conf."),
    (
        r"NewConnectionError|NameResolutionError|ConnectTimeoutError|ReadTimeoutError|Could not resolve host",
        "The build cannot reach the index. It uses this host's network, pip.conf, PIP_INDEX_URL and HTTPS_PROXY.",
    ),
)


def hint_for(output: str) -> str:
    """Say what to do about a build of `pip` packages that has failed with this output."""
    step = re.split(r"(?m)^Step [0-9]+/[0-9]+ : .*", output)[-1]
    found_nothing = re.search(r"from versions: none|due to an OSError|unable to access", step)
    for pattern, hint in (*(_UNREACHABLE if found_nothing else ()), *_HINTS):
        if found := re.search(pattern, step):
            return hint.format(*found.groups())
    return _UNKNOWN
