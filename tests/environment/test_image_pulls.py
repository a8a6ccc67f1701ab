"""Pulling from registries: logins, trust, retries, and what a kill or a lie leaves."""

import json
import logging
import os
import select
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from fumehood import Store
from fumehood.environment import layers
from fumehood.environment.images import ensure, logins, records, references, tokens
from fumehood.errors import FumehoodError
from tests.support import images, registry
from tests.support.certificates import CA
from tests.support.registry import AUTH, PASSWORD, REFRESH_TOKEN, USER, from_folder, layers_of, serving

PULL = """
import sys
from fumehood.environment.images import ensure, transport
transport.SYSTEM_CERTS_D = ()
print(*ensure(*sys.argv[1:]).layers)
"""


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return CA(tmp_path_factory.mktemp("ca"))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, ca):
    registry.use_home(monkeypatch, tmp_path / "home", ca)
    monkeypatch.setattr("fumehood.environment.images.registry.PAUSES", (0, 0))
    return tmp_path / "home"


@pytest.fixture
def state(fumehood_home):
    return str(fumehood_home)


@pytest.fixture
def layout(tmp_path):
    return tmp_path / "layout"


@pytest.fixture
def blobs(layout):
    """Of the image `latest`."""
    return layers_of(layout, images.build(layout, {"big": os.urandom(300_000)}, {"hello": "one"}))


@pytest.fixture
def serve(ca, layout, blobs):
    with ExitStack() as stack:

        def start(first=lambda request: False, tls=True):
            context = ca.server_context("127.0.0.1", "localhost", "registry.test") if tls is True else tls
            return stack.enter_context(serving(from_folder(layout, first), context))

        yield start


def hello(state, base):
    return Path(layers.path(state, base.layers[0]), "hello").read_text()


def refused(state, reference, **options):
    with pytest.raises(FumehoodError) as caught:
        ensure(state, reference, **options)
    words = f"{caught.value.message}; {caught.value.remedy}"
    assert not [secret for secret in (AUTH, PASSWORD, REFRESH_TOKEN) if secret in words]
    assert not records.current(state, references.parse(reference))
    return words


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def log_in(home, place):
    write(home / ".docker/config.json", {"auths": {place: {"auth": AUTH}}})


def challenge(header, accepted):
    def first(request):
        if request.headers["Authorization"] != accepted:
            return request.reply(401, headers={"WWW-Authenticate": header})

    return first


def asked(server, digest):
    return [request.headers["Range"] for request in server.seen if request.path.endswith(digest)]


def test_debians_registry_serves_each_format_to_each_kind_of_login(
    tool, need, tmp_path, ca, home, layout, blobs, state, monkeypatch, caplog, capfd
):
    need("skopeo")
    caplog.set_level(logging.DEBUG)
    write(tmp_path / "certs/ca.crt", ca.file.read_text())
    with registry.debian_registry(tool("docker-registry"), tmp_path, ca) as place:
        pushes = {"public/app": ["--format", "v2s2"], "team/app": ["--dest-compress-format", "zstd"]}
        images.build(layout, {"hello": "private"}, tag="private", compression=None)
        for (name, options), tag in zip(pushes.items(), ("latest", "private"), strict=True):
            login = ["--dest-creds", f"{USER}:{PASSWORD}", "--dest-cert-dir", tmp_path / "certs"]
            registry.skopeo_copy(home, *login, *options, f"oci:{layout}:{tag}", f"docker://{place}/{name}")
        public = ensure(state, f"{place}/public/app")
        assert hello(state, public) == "one"
        assert "has no tag 9" in refused(state, f"{place}/public/app:9")
        private = f"{place}/team/app"
        assert f"docker login {place}" in refused(state, private)

        write(docker := home / ".docker/config.json", {"auths": {place: {"auth": "bm86bm8="}}})
        assert f"refuses the login in {docker}" in refused(state, private)
        assert Store().pull_image(f"{place}/public/app")["digest"] == public.digest
        docker.unlink()

        answer = json.dumps({"Username": USER, "Secret": PASSWORD})
        script = f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {place}' ] && echo '{answer}'"
        write(tmp_path / "bin/docker-credential-test", script).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        for file, content in [
            (docker, {"auths": {f"https://{place}/v2/": {"auth": AUTH}}}),
            (docker, {"auths": {place: {"auth": "bm86", "identitytoken": REFRESH_TOKEN}}}),
            (docker, {"auths": {place: {}}, "credsStore": "test"}),
            (docker, {"credsStore": "absent", "credHelpers": {place: "test"}}),
            (
                home / ".config/containers/auth.json",
                {"auths": {place: {"auth": "bm86"}, f"{place}/team": {"auth": AUTH}}},
            ),
        ]:
            write(file, content)
            Store().pull_image(private)
            file.unlink()
    base = ensure(state, private)  # the registry has gone
    assert hello(state, base) == "private"
    assert ensure(state, f"{private}@{base.digest}").layers == base.layers
    assert os.listdir(records.downloads(state)) == []
    assert not caplog.text and capfd.readouterr() == ("", "")


def test_variables_name_the_files_of_logins(home, monkeypatch):
    log_in(home, "https://index.docker.io/v1/")
    hub = references.parse("python")
    assert logins.find(hub, ()).basic == AUTH and AUTH not in repr(logins.find(hub, ()))
    assert not logins.find(references.parse("docker.io.example/python"), ())
    monkeypatch.setenv("DOCKER_CONFIG", str(home / "other"))
    assert not logins.find(hub, ())
    for variable, folder, file in [
        ("XDG_RUNTIME_DIR", "run", "run/containers/auth.json"),
        ("DOCKER_CONFIG", "other", "other/config.json"),
        ("REGISTRY_AUTH_FILE", "auth", "auth"),
    ]:
        monkeypatch.setenv(variable, str(home / folder))
        write(home / file, {"auths": {"docker.io": {"username": USER, "password": PASSWORD}}})
        assert logins.find(hub, ()) == logins.Login(str(home / file), AUTH)


def test_a_helper_in_a_workspace_is_not_run(serve, state, home, workspace, monkeypatch):
    server = serve(challenge('Basic realm="x"', f"Basic {AUTH}"))
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    write(workspace / "bin/docker-credential-x", f"#!/bin/sh\ntouch {home}/ran; echo '{answer}'").chmod(0o755)
    write(home / ".docker/config.json", {"credsStore": "x"})
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    assert "docker-credential-x" in refused(state, f"{server.place}/app", writable=[str(workspace)])
    assert not (home / "ran").exists()
    assert hello(state, ensure(state, f"{server.place}/app")) == "one" and (home / "ran").exists()


def test_a_redirect_carries_no_login_and_its_challenge_gets_none(serve, state, home, caplog):
    caplog.set_level(logging.DEBUG)
    realm = serve(lambda request: request.reply(200, {"token": "t"}))
    targets = {
        "asks": "https://" + (asks := serve(challenge(f'Bearer realm="https://{realm.place}"', "x"))).place,
        "plain": "http://" + (plain := serve(tls=None)).place,
        "good": "https://" + (good := serve()).place,
    }

    def first(request):
        _, _, name, kind, _ = request.path.split("/")
        if challenge('Basic realm="x"', f"Basic {AUTH}")(request):
            return True
        return kind == "blobs" and request.reply(
            307, headers={"Location": f"{targets[name]}{request.path}?s=1"}
        )

    log_in(home, place := serve(first).place)
    assert "answered 401" in refused(state, f"{place}/asks")
    assert "plain HTTP" in refused(state, f"{place}/plain")
    assert hello(state, ensure(state, f"{place}/good")) == "one"
    assert not realm.seen and not plain.seen and not caplog.text
    assert {request.headers["Authorization"] for request in good.seen + asks.seen} == {None}


def test_a_login_goes_to_a_token_server_elsewhere_only_when_allowed(serve, state, home, monkeypatch):
    def grant(request):
        return request.reply(200, {"token": "t"}) if request.headers["Authorization"] else request.reply(401)

    plain, other = serve(grant, tls=None), serve(grant)
    log_in(home, place := serve(challenge(f'Bearer realm="http://{plain.place}"', "Bearer t")).place)
    assert "plain HTTP" in refused(state, f"{place}/app") and not plain.seen
    log_in(
        home,
        place := serve(challenge(f'Bearer realm="https://localhost:{other.server_port}"', "Bearer t")).place,
    )
    assert "FUMEHOOD_TOKEN_HOSTS=localhost" in refused(state, f"{place}/app")
    assert [request.headers["Authorization"] for request in other.seen] == [None]
    monkeypatch.setenv("FUMEHOOD_TOKEN_HOSTS", "localhost")
    assert hello(state, ensure(state, f"{place}/app")) == "one"
    assert tokens.is_related(f"auth.{tokens.HUB}", f"registry-1.{tokens.HUB}")
    assert tokens.is_related("example.com", "registry.example.com")
    for host, own in [
        ("theirs.hosting.example", "mine.hosting.example"),
        ("theirs.hosting.example", "hosting.example"),
        (f"auth.{tokens.HUB}", "a.com"),
        ("com", "a.com"),
        ("0.0.1", "8.0.0.1"),
        ("b.com", "a.com"),
        ("b.co.uk", "a.co.uk"),
        ("xa.com", "r.a.com"),
        ("9.0.0.1", "8.0.0.1"),
    ]:
        assert not tokens.is_related(host, own)


def test_a_token_that_expires_during_a_pull_is_renewed(serve, state):
    realm = serve(lambda request: request.reply(200, {"token": f"t{len(realm.seen)}"}))
    header = f'Basic realm="no", Bearer service="a,b",realm="https://{realm.place}/t?x=1",scope="repository:z:push"'
    server = serve(lambda r: challenge(header, "Bearer t2" if "/blobs/" in r.path else "Bearer t1")(r))
    assert hello(state, ensure(state, f"{server.place}/app")) == "one"
    assert realm.seen[0].path == "/t?x=1&scope=repository%3Aapp%3Apull&service=a%2Cb"


def test_plain_http_needs_a_setting_and_never_gets_a_login(serve, state, home, monkeypatch):
    server, locked = serve(tls=None), serve(challenge('Basic realm="x"', f"Basic {AUTH}"), tls=None)
    assert f"FUMEHOOD_HTTP_REGISTRIES={server.place}" in refused(state, f"{server.place}/app")
    monkeypatch.setenv("FUMEHOOD_HTTP_REGISTRIES", f"{server.place},{locked.place}")
    assert hello(state, ensure(state, f"{server.place}/app")) == "one"
    log_in(home, locked.place)
    assert "no login is sent by plain HTTP" in refused(state, f"{locked.place}/app")
    assert [request.headers["Authorization"] for request in locked.seen] == [None]


def test_certificates_are_checked_and_certs_d_is_read(serve, state, home, ca):
    own = CA(home)
    server = serve(tls=own.server_context("127.0.0.1"))
    folder = home / ".config/containers/certs.d" / server.place
    assert f"{folder}/ca.crt" in refused(state, f"{server.place}/app") and not server.seen
    write(folder / "ca.crt", own.file.read_text())
    assert hello(state, ensure(state, f"{server.place}/app")) == "one"
    assert "the name that" in refused(state, f"{serve(tls=ca.server_context('other.test')).place}/app")
    assert "clock" in refused(state, f"{serve(tls=ca.server_context('127.0.0.1', days=-1)).place}/app")

    (context := ca.server_context("127.0.0.1")).verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(own.file)
    refused(state, f"{(place := serve(tls=context).place)}/app")
    key = own.key.private_bytes(*registry.KEY_FORM).decode()
    write(folder.parent / place / "client.cert", own.file.read_text())
    write(folder.parent / place / "client.key", key)
    assert hello(state, ensure(state, f"{place}/app")) == "one"


def test_a_proxy_is_used_with_its_login(serve, state, monkeypatch):
    server = serve()

    def tunnel(request):
        if request.headers["Proxy-Authorization"] != f"Basic {AUTH}":
            return request.reply(407)
        with socket.create_connection(server.server_address) as far:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {far: request.connection, request.connection: far}
            while data := (ready := select.select(peers, [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)
        return True

    proxy = serve(tunnel, tls=None)
    monkeypatch.setenv("HTTPS_PROXY", f"http://{USER}:{PASSWORD}x@{proxy.place}")
    assert "407" in refused(state, "registry.test/app")
    ensure(state, f"{server.place}/app")
    assert len(proxy.seen) == 1
    monkeypatch.setenv("HTTPS_PROXY", f"http://{USER}:{PASSWORD}@{proxy.place}")
    assert hello(state, ensure(state, "registry.test/app")) == "one"


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_cut_download_goes_on(serve, state, blobs, has_ranges):
    digest, file = next(iter(blobs.items()))

    def first(request):
        count = len(asked(server, digest)) if request.path.endswith(digest) else 0
        if count == 2:
            return request.reply(503)
        return (count == 1 or (count and not has_ranges)) and request.reply(
            200, file.read_bytes(), cut=1000 if count == 1 else None
        )

    server = serve(first)
    assert hello(state, ensure(state, f"{server.place}/app")) == "one"
    assert asked(server, digest) == [None, "bytes=1000-", "bytes=1000-"]


def test_each_failure_names_its_cause_and_stores_nothing(serve, state, blobs):
    digest, file = next(iter(blobs.items()))
    data = file.read_bytes()
    for part, answer, words in [
        ("latest", (429, b"", {"Retry-After": 3600}), "limit is reached; wait 3600 s"),
        ("latest", (500, {"errors": [{"code": "\x1b[2J", "message": PASSWORD}]}), "answered 500;"),
        ("latest", (302, b"", {"Location": "latest"}), "redirects more than"),
        ("latest", (302, b"", {"Location": "file:///x"}), "not a plain URL"),
        ("latest", (200, b"<html>"), "manifest is not valid"),
        ("latest", (200, b" " * (5 << 20)), "more than 4 MiB"),
        ("latest", (200, {"schemaVersion": 1}), "schema version 1"),
        ("latest", (200, {"schemaVersion": 2}, {"Docker-Content-Digest": digest}), "not match its digest"),
        (digest, (200, data[::-1]), "not match its digest"),
        (digest, (200, data + b"x"), "not match its stated size"),
        (digest, (200, data[:-1]), "ends before"),
        (digest, (404,), "does not have"),
    ]:
        server = serve(lambda r, part=part, answer=answer: r.path.endswith(part) and r.reply(*answer))
        assert words in refused(state, f"{server.place}/app")
    assert "not match its digest" in refused(state, f"{serve(lambda r: r.reply(200, {})).place}/a@{digest}")
    assert layers.listed(state) == []
    Path(records.downloads(state), f"{digest}.part").write_bytes(b"left by a liar")
    assert hello(state, ensure(state, f"{serve().place}/app")) == "one"


def test_a_tag_is_asked_for_again_only_by_pull(serve, state, layout):
    name = f"{(server := serve()).place}/app"
    first, count = ensure(state, name), len(server.seen)
    images.build(layout, {"hello": "two"})
    assert ensure(state, name) == first and len(server.seen) == count
    Store().pull_image(name)
    assert hello(state, ensure(state, name)) == "two" and len(layers.listed(state)) == 1


def test_a_killed_pull_leaves_no_image_and_concurrent_ones_share_the_rest(serve, state, blobs, patience):
    (digest, file), (other, _) = blobs.items()
    both, killed = threading.Barrier(2, timeout=30 * patience), threading.Event()

    def first(request):
        if not killed.is_set() and request.path.endswith((digest, other)):
            both.wait()  # they are fetched at once
            if request.path.endswith(digest):
                request.reply(200, file.read_bytes(), cut=1000)
            return killed.wait()

    name, part = f"{(server := serve(first)).place}/app", Path(records.downloads(state), f"{digest}.part")
    with subprocess.Popen([sys.executable, "-c", PULL, state, name]) as child:
        while child.poll() is None and not (part.exists() and part.stat().st_size):
            killed.wait(0.01)
        Store().prune(0)
        assert part.exists()
        child.kill()
    killed.set()
    assert Store().images() == []
    with subprocess.Popen(
        [sys.executable, "-c", PULL, state, name], stdout=subprocess.PIPE, text=True
    ) as child:
        with ThreadPoolExecutor() as pool:
            found = set(
                pool.map(lambda name: ensure(state, name).layers, [name, name, f"{name}2", f"{name}3"])
            )
        assert found == {tuple(child.stdout.read().split())}
    assert asked(server, digest) == [None, "bytes=1000-"] and len(layers.listed(state)) == 1


def test_a_full_disk_leaves_nothing(serve, layout, tmp_path):
    images.build(layout, {"big": os.urandom(2 << 20)}, compression=None)
    (small := tmp_path / "small").mkdir()
    program = f"try: exec({PULL!r})\nfinally: import os; print(os.listdir('{records.downloads(small)}'))"
    script = Path(images.__file__).with_name("small_disk.py")
    command = [
        sys.executable,
        script,
        small,
        "1m",
        sys.executable,
        "-c",
        program,
        small,
        f"{serve().place}/a",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "[]\n" and "No space left" in done.stderr and "free some space" in done.stderr


def test_progress_has_a_bar_and_one_last_line(serve, state, monkeypatch):
    monkeypatch.setattr("fumehood.environment.images.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr("fumehood.environment.images.progress.REDRAW_SECONDS", 0)
    lines = []
    ensure(state, f"{serve().place}/{'long' * 20}", lambda *line: lines.append(line))
    assert [is_last for _, is_last in lines] == [False] * (len(lines) - 1) + [True]
    assert "[############]" in lines[-2][0] and max(len(text) for text, _ in lines) < 70
