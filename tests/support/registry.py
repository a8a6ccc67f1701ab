"""Registries on loopback: Debian's, with TLS and a token server; and one that misbehaves on request."""

import base64
import json
import os
import re
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.support import images

USER, PASSWORD, REFRESH_TOKEN = "tester", "fake-password-41", "fake-refresh-42"
AUTH = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
KEY_FORM = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
SETTINGS = (
    *("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "SSL_CERT_DIR"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "FUMEHOOD_HTTP_REGISTRIES", "FUMEHOOD_TOKEN_HOSTS"),
)


def use_home(monkeypatch, home, ca):
    """No login or certificate of this machine's is read."""
    home.mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("SSL_CERT_FILE", str(ca.file))
    monkeypatch.setattr("fumehood.environment.images.transport.SYSTEM_CERTS_D", ())
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.fields = {key: values[0] for key, values in parse_qs(body or urlsplit(self.path).query).items()}
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.server.answer(self)

    do_POST = do_CONNECT = do_GET

    def reply(self, status, body=b"", headers=(), cut=None):
        """`cut` ends the connection after so many bytes. Returns True."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut])
        self.close_connection = cut is not None
        return True


@contextmanager
def serving(answer, context=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    if context:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.answer, server.seen, server.place = answer, [], f"127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


def from_folder(layout, first=lambda request: False):
    """Answers for an OCI folder, under any repository's name, unless `first` has."""

    def answer(request):
        if first(request):
            return True
        name = urlsplit(request.path).path.rpartition("/")[2]
        for entry in json.loads(Path(layout, "index.json").read_text())["manifests"]:
            name = entry["digest"] if name in entry.get("annotations", {}).values() else name
        if not (blob := Path(layout, "blobs", name.replace(":", "/"))).is_file():
            return request.reply(404)
        data = blob.read_bytes()
        if asked := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", "")):
            span = f"bytes {asked[1]}-{len(data) - 1}/{len(data)}"
            return request.reply(206, data[int(asked[1]) :], {"Content-Range": span})
        return request.reply(200, data, {"Docker-Content-Digest": name})

    return answer


def layers_of(layout, digest):
    """Each layer's digest and file."""
    manifest = json.loads(Path(layout, "blobs", digest.replace(":", "/")).read_text())
    return {
        one["digest"]: Path(layout, "blobs", one["digest"].replace(":", "/")) for one in manifest["layers"]
    }


def add_index(layout, tag, entries):
    """`entries` has pairs of a manifest's digest and its other fields. Returns the index's digest."""
    manifests = [
        images.add_blob(
            layout, Path(layout, "blobs", digest.replace(":", "/")).read_bytes(), "manifest.v1+json"
        )
        | fields
        for digest, fields in entries
    ]
    return add_document(layout, tag, {"schemaVersion": 2, "manifests": manifests}, "index.v1+json")


def add_document(layout, tag, document, kind="manifest.v1+json"):
    entry = images.add_blob(layout, json.dumps(document).encode(), kind)
    entry["annotations"] = {"org.opencontainers.image.ref.name": tag}
    index = json.loads(Path(layout, "index.json").read_text())
    index["manifests"] = [one for one in index["manifests"] if one["annotations"] != entry["annotations"]]
    Path(layout, "index.json").write_text(json.dumps(index | {"manifests": [*index["manifests"], entry]}))
    return entry["digest"]


def grant(ca):
    """A token server. Anyone may read public/..., and USER may do anything."""
    der = x509.load_pem_x509_certificate(ca.file.read_bytes()).public_bytes(serialization.Encoding.DER)

    def encoded(part):
        data = part if isinstance(part, bytes) else json.dumps(part).encode()
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def answer(request):
        offered = request.headers.get("Authorization") or request.fields.get("refresh_token")
        if offered not in (None, f"Basic {AUTH}", REFRESH_TOKEN):
            return request.reply(401)
        name = request.fields.get("scope", "repository::").split(":")[1]
        actions = ["pull", "push"] if offered else ["pull"] * name.startswith("public/")
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 3600}
        claims["access"] = [{"type": "repository", "name": name, "actions": actions}]
        head = {"typ": "JWT", "alg": "ES256", "x5c": [base64.b64encode(der).decode()]}
        signed = b".".join(map(encoded, (head, claims)))
        numbers = utils.decode_dss_signature(ca.key.sign(signed, ec.ECDSA(hashes.SHA256())))
        token = signed + b"." + encoded(b"".join(number.to_bytes(32) for number in numbers))
        return request.reply(200, {"access_token" if request.command == "POST" else "token": token.decode()})

    return answer


@contextmanager
def debian_registry(program, folder, ca):
    """Yields its HOST:PORT."""
    certificate = str(ca.issue("127.0.0.1"))
    with serving(grant(ca), ca.server_context("127.0.0.1")) as tokens:
        token = {"realm": f"https://{tokens.place}/token", "service": "test", "issuer": "test"}
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
            "http": {"addr": "127.0.0.1:0", "tls": {"certificate": certificate, "key": certificate}},
            "auth": {"token": token | {"rootcertbundle": str(ca.file)}},
        }
        (folder / "registry.yml").write_text(json.dumps(settings))
        with open(log := folder / "registry.log", "w") as output:
            server = subprocess.Popen(
                [program, "serve", folder / "registry.yml"], stdout=output, stderr=output, env={}
            )
        try:
            while not (found := re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            yield found[1]
        finally:
            server.kill()
            server.wait()


def skopeo_copy(home, *words):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    command = ["skopeo", "--insecure-policy", "--tmpdir", home, "copy", "--quiet", *words]
    # As root it would keep its cache in /var/lib.
    environment |= {"_CONTAINERS_ROOTLESS_UID": "1000", "REGISTRY_AUTH_FILE": f"{home}/none.json"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
