"""Builds of `pip` packages against a private index of the test's own, with its own certificate and a password."""

import base64
import http.server
import ssl
import subprocess
import threading
from uuid import uuid4

import pytest

from tests.bench.package_index import wheel

pytestmark = [pytest.mark.usefixtures("cpu_image"), pytest.mark.xdist_group("pip")]
PASSWORD = "hunter2"


WHEELS = dict([wheel("vision", "1"), wheel("vision", "2", "Requires-Dist: numpy>=9\n"), wheel("numpy", "9.0")])


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
        name = self.path.strip("/")
        links = "".join(f'<a href="/{file}">{file}</a>' for file in WHEELS if file.startswith(f"{name}-"))
        self.send_response(200 if is_known else 401)
        self.send_header("Content-Type", "application/zip" if name in WHEELS else "text/html")
        body = WHEELS.get(name, links.encode()) * is_known
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def index(box):
    """The index's address. Only the box's PIP_CERT knows its certificate."""
    certificate, key = box.root / "index.pem", box.root / "index.key"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=index -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    box.env = {name: value for name, value in box.env.items() if not name.startswith("PIP_")}
    box.env |= {"PIP_CERT": str(certificate), "PIP_CONFIG_FILE": "/dev/null", "no_proxy": "127.0.0.1"}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
    box.launch("clean", "--images", "--older-than=0", "--yes")


def job(box, *lines):
    unique = f"unused; python_version == '{uuid4().int}'"  # So that no earlier build is reused.
    box.job("\n".join([*lines, unique]), "requirements.txt")
    return box.job("image: pyg-launch-cpu\ngpus: 0\npip: requirements.txt\ncommand: python -m vision")


@pytest.mark.parametrize("source", ["host", "pip"])
def test_the_index_is_used_and_its_password_is_stored_nowhere(box, index, source):
    url = f"https://me:{PASSWORD}@{index}"
    file = job(box, "vision", f"--index-url {url}" * (source == "pip"))
    result = box.launch(file, "--verbose", env={"PIP_INDEX_URL": url if source == "host" else None}, timeout=250)
    assert result.stdout == "vision 1\n", result.stderr  # Version 2 would bring another major version of NumPy.

    (image,) = box.launch("show", "job", "--json").json["built_images"]
    assert PASSWORD not in str([box.docker.history(image), box.docker.inspect_image(image), result.stderr])
    assert box.run(["grep", "-rlD", "skip", PASSWORD, box.env["LAUNCH_STATE_DIR"]]).stdout == ""
    search = f"python -m vision; grep -rl {PASSWORD} /tmp /root /etc"
    assert box.launch("rerun", "job", "--set", "user=root", "--set", f"command={search}").stdout == "vision 1\n"


def test_a_failed_build_names_its_cause(box, index):
    file = job(box, f"--index-url https://me:${{TOKEN}}@{index}", "vision==2")
    result = box.launch(file, env={"TOKEN": PASSWORD}, timeout=250)
    assert (result.returncode, "major version of NumPy" in result.stderr) == (69, True), result.stderr
