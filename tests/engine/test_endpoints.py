"""Engines that the Docker SDK has to find: behind a context, TLS or a proxy."""

import json
import socket
import subprocess

from tests.bench import until


def test_the_current_context_and_its_proxies_are_followed(box):
    env = {"DOCKER_HOST": None}
    for words in (["create", "bench", "--docker", f"host={box.engine.url}"], ["use", "bench"]):
        assert box.run(["docker", "context", *words], env=env).returncode == 0
    config = box.root / "home-0/.docker/config.json"
    proxies = {"default": {"httpProxy": "http://proxy.invalid", "noProxy": "theirs"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"proxies": proxies}))
    result = box.launch(box.job("command: echo $http_proxy $NO_PROXY\nenv: {NO_PROXY: mine}"), env=env)
    assert result.stdout == "http://proxy.invalid mine\n", result.stderr


def test_an_engine_behind_tls(box):
    certificates = box.root / "tls"
    certificates.mkdir()
    subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem {subject} && cp cert.pem ca.pem"
    subprocess.run(make, shell=True, cwd=certificates, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    listen = f"OPENSSL-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork,cert=cert.pem,key=key.pem,cafile=ca.pem"
    box.spawn(["socat", listen, f"UNIX-CONNECT:{box.engine.socket}"], cwd=certificates)
    env = {"DOCKER_HOST": f"tcp://127.0.0.1:{port}", "DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": certificates}
    until(lambda: box.launch("status", env=env).returncode == 0)
    result = box.launch(box.job("command: echo out; exit 3"), "--json", env=env)
    assert (result.returncode, "out\n" in result.stderr, result.json["warnings"]) == (3, True, [])
