"""The host's pip index, proxies and certificates, and how they reach a build without staying in its image.

pip's files and their order: https://pip.pypa.io/en/stable/topics/configuration/
"""

import configparser
import netrc
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from launcher.errors import suppress_and_log

CERTIFICATES = "host-certificates.pem"

_TRUST_CERTIFICATES = f"""
if [ -s {CERTIFICATES} ]; then
  cat {CERTIFICATES} "$PIP_CERT" "$REQUESTS_CA_BUNDLE" "$(python -m pip config get global.cert 2>/dev/null)" \\
    "$(python -m pip._vendor.certifi 2>/dev/null)" /etc/ssl/certs/ca-certificates.crt > certificates.pem 2>/dev/null
  export PIP_CERT="$PWD/certificates.pem"
  export REQUESTS_CA_BUNDLE="$PIP_CERT" SSL_CERT_FILE="$PIP_CERT" GIT_SSL_CAINFO="$PIP_CERT"
fi
"""
_OPTIONS = ("index-url", "extra-index-url", "trusted-host", "proxy", "timeout", "default-timeout", "retries", "cert")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")


@dataclass(frozen=True)
class PipSettings:
    """What pip on the host would use to reach its index."""

    variables: dict[str, str] = field(repr=False)
    certificates: str
    """The authorities that the host trusts, as PEM."""

    def passwords(self) -> Iterator[str]:
        """Yield the passwords and tokens in the variables' URLs, also as they are once decoded."""
        for credentials in re.findall(r"://([^/\s]+)@", " ".join(self.variables.values())):
            password = credentials.partition(":")[2] or credentials
            yield from (password, unquote(password))


def read() -> PipSettings:
    """Read the caller's settings of pip, from its files and the environment."""
    options = _configured()
    options |= {name: value for name in _OPTIONS if (value := os.environ.get(_variable(name)))}
    bundles = [options.pop("cert", ""), *(os.environ.get(name, "") for name in _BUNDLE_VARIABLES), *_SYSTEM_BUNDLES]
    for name in {"index-url", "extra-index-url"} & options.keys():
        # The build cannot see an index that is a folder of the host.
        options[name] = " ".join(_with_login(url) for url in options[name].split() if url.startswith("http"))
    variables = {_variable(name): " ".join(value.split()) for name, value in options.items() if value}
    variables |= {name: os.environ[name] for name in _PROXIES if name in os.environ}
    found = (each for bundle in bundles if bundle for each in _certificates(Path(os.path.expanduser(bundle))))
    return PipSettings(variables, "".join(f"{each}\n" for each in dict.fromkeys(found)))


def as_script(variables: Mapping[str, str]) -> str:
    """Return shell commands that set these variables, and add the file `CERTIFICATES` to those of the image."""
    words = (shlex.quote(f"{name}={value}") for name, value in variables.items())
    return "".join(f"export {word}\n" for word in words) + _TRUST_CERTIFICATES


def _variable(option: str) -> str:
    return "PIP_" + option.upper().replace("-", "_")


def _configured() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _config_files():
        parser = configparser.RawConfigParser()
        with suppress_and_log(f"read {file}", UnicodeError, configparser.Error):
            try:
                parser.read(file, encoding="utf-8-sig")
            except configparser.Error:  # Its message quotes the line, which may hold a password.
                raise configparser.Error("it is not a valid INI file") from None
            for name in filter(parser.has_section, sections):
                sections[name] |= {key.replace("_", "-").removeprefix("--"): value for key, value in parser.items(name)}
    return {key: value for key, value in (sections["global"] | sections["install"]).items() if key in _OPTIONS}


def _config_files() -> list[str]:
    """List pip's files. Each overrides those before it."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    shared = [f"{folder}/pip/pip.conf" for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    own = ["~/.pip/pip.conf", f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf"]
    active = [f"{folder}/pip.conf" for name in ("CONDA_PREFIX", "VIRTUAL_ENV") if (folder := os.environ.get(name))]
    files = [*shared, "/etc/pip.conf", *([] if os.path.isfile(named) else own), *active, named]
    return list(filter(os.path.isfile, map(os.path.expanduser, files)))


def _with_login(url: str) -> str:
    """Add the login that the caller's .netrc has for an index's own host."""
    file = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    if not (found := re.match(r"(https?://)([^/:@]+)(?::[0-9]+)?(?:/|$)", url)) or not os.path.isfile(file):
        return url
    with suppress_and_log(f"read {file}", OSError, ValueError):
        try:
            login = netrc.netrc(file).hosts.get(found[2])
        except netrc.NetrcParseError:  # Its message quotes a word, which may be a password.
            raise ValueError("it is not a valid netrc file") from None
        if login:
            credentials = f"{quote(login[0] or '', safe='')}:{quote(login[2] or '', safe='')}"
            return f"{found[1]}{credentials}@{url.removeprefix(found[1])}"
    return url


def _certificates(bundle: Path) -> Iterator[str]:
    """Yield the certificates of a file or a folder, and nothing else from it, such as a private key."""
    with suppress_and_log(f"read the certificates in {bundle}", OSError):
        for file in filter(Path.is_file, sorted(bundle.iterdir()) if bundle.is_dir() else [bundle]):
            text = file.read_text("ascii", errors="ignore")
            yield from re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", text)
