"""A package index on loopback, and stand-ins for torch and PyG's extensions to put into it."""

import http.server
import io
import ssl
import subprocess
import tarfile
import threading
import zipfile
from urllib.parse import quote, unquote

# As torch-scatter 2.1.2's setup.py: it imports torch, and has CUDA kernels only with a card or FORCE_CUDA.
# Its `cuda_version` is -1 without them (csrc/version.cpp).
SETUP = """
import os, pathlib, setuptools, torch
cuda = os.getenv("FORCE_CUDA", "0") == "1"
pathlib.Path("NAME.py").write_text(
    f"cuda_version = {12010 if cuda else -1}\\nmade = 'VERSION compiled for {os.getenv('TORCH_CUDA_ARCH_LIST')}'"
)
setuptools.setup(name="NAME", version="VERSION", py_modules=["NAME"])
"""


def wheel(name, version, requires="", code=None):
    """Return a wheel's name and content. Its one module prints its name and version, unless it has other `code`."""
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    texts = {
        f"{name}.py": code or f"print('{name} {version}')",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in texts.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*texts, f"{info}/RECORD"]))
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def extension_wheel(name, version, cuda_version=12010, first=""):
    return wheel(name, version, code=f"{first}\ncuda_version = {cuda_version}\nmade = '{version}'")


def extension_source(name, version):
    setup, content = SETUP.replace("NAME", name).replace("VERSION", version).encode(), io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        entry = tarfile.TarInfo(f"{name}-{version}/setup.py")
        entry.size = len(setup)
        archive.addfile(entry, io.BytesIO(setup))
    return f"{name}-{version}.tar.gz", content.getvalue()


def torch_wheel(version, cuda):
    """What a build asks of torch, after torch/version.py and torch/cuda/__init__.py of 2.13."""
    code = f"""
from types import SimpleNamespace
__version__, version = {version!r}, SimpleNamespace(cuda={cuda!r})
_C = SimpleNamespace(_cuda_getArchFlags=lambda: "sm_70 sm_75 sm_80 sm_86 sm_90 compute_90")
"""
    return wheel("torch", version, code=code)


class PackageIndex:
    """Serves `files` as an index, and the `pages` of data.pyg.org as an HTTPS proxy that forwards nothing."""

    def __init__(self, folder):
        self.files, self.pages, self.requests = {}, {}, []
        certificate, key = folder / "pyg.pem", folder / "pyg.key"
        make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=pyg -addext subjectAltName=DNS:data.pyg.org"
        subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index, self._server.tls = self, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.tls.load_cert_chain(certificate, key)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"PIP_CERT": str(certificate), "PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": f"{self.url}/simple"}
        self.env |= {"https_proxy": self.url, "HTTPS_PROXY": self.url, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def add(self, *files):
        self.files |= dict(files)

    def downloads(self):
        """Return the files that were fetched since the last call."""
        requests, self.requests = self.requests, []
        return {path.removeprefix("/files/") for path in requests if path.startswith("/files/")}

    def answer(self, path):
        self.requests.append(path)
        folder, _, name = path.strip("/").partition("/")
        if folder == "files":
            return {**self.files, **dict(each for page in self.pages.values() for each in page)}.get(name)
        names = [file for file in self.files if file.startswith(f"{name.replace('-', '_')}-")]
        names = dict(self.pages.get(name, ())) if folder == "whl" else names
        return "".join(f'<a href="/files/{quote(file)}">{file}</a>' for file in names).encode() or None

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        if self.path != "data.pyg.org:443":
            return self.send_error(403)
        self.send_response(200)
        self.end_headers()
        with self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            return _Handler(inner, self.client_address, self.server)

    def do_GET(self):
        body = self.server.index.answer(unquote(self.path))
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/octet-stream" if "/files/" in self.path else "text/html")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass
