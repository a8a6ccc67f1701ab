"""Real clients get through with no proxy settings and no options of their own."""

import os
import subprocess

import pytest
from certificates import CA
from ways import both_ways, credential, credentials_seen, output, python, reaching

pytestmark = pytest.mark.usefixtures("own_python")

JAVA = """
import java.net.URI;
import java.net.http.*;

public class Get {
    public static void main(String[] urls) throws Exception {
        for (String url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            var response = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
            System.out.print(response.body());
            URI.create(url).toURL().openStream().transferTo(System.out);
        }
    }
}
"""
GO = """
package main

import ("io"; "log"; "net/http"; "os")

func main() {
    for _, url := range os.Args[1:] {
        response, err := http.Get(url)
        if err != nil { log.Fatal(err) }
        io.Copy(os.Stdout, response.Body)
    }
}
"""
URLLIB = """
import sys, urllib.request
for url in sys.argv[1:]:
    print(urllib.request.urlopen(url).read().decode(), end="")
"""
FETCH = """
(async () => {
    for (const url of process.argv.slice(1)) process.stdout.write(await (await fetch(url)).text())
})()
"""
CLIENTS = {
    "curl": ["curl", "-sS", "--http1.1"],
    "curl-http2": ["curl", "-sS", "--http2"],
    "python": ["python3", "-c", URLLIB],
    "python3.13": ["python3.13", "-c", URLLIB],
    "node": ["node", "-e", FETCH],
    "java": ["java", "-XX:TieredStopAtLevel=1", "Get.java"],
    "go": ["go", "run", "get.go"],
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_a_service_and_allowed_hosts(client, serve, sandbox, secret, workspace, tool):
    tool(CLIENTS[client][0])
    (workspace / "Get.java").write_text(JAVA)
    (workspace / "get.go").write_text(GO)
    service, passed = serve(http2=True), serve(host="passed.test", http2=True)
    plain = serve(host="plain.test", tls=False)
    box = sandbox(service, allow=[passed, plain])

    answers = output(box, [*CLIENTS[client], service.url, passed.url, plain.url], timeout=100)

    assert answers == "hello\n" * (6 if client == "java" else 3)
    assert credentials_seen(service) == {f"Bearer {secret}"}
    assert credentials_seen(passed) == credentials_seen(plain) == {None}


def test_no_proxy_variable_is_set(serve, sandbox):
    names = [line.partition("=")[0] for line in output(sandbox(serve()), ["env"]).splitlines()]
    assert "API_TOKEN" in names
    assert not [name for name in names if "proxy" in name.lower()]


@pytest.mark.parametrize("upstream_http2", [False, True])
@pytest.mark.parametrize(("flag", "version"), [("--http1.1", "1.1"), ("--http2", "2")])
def test_a_service_speaks_the_version_that_the_client_asks_for(flag, version, upstream_http2, serve, sandbox):
    server = serve(http2=upstream_http2)
    command = ["curl", "-sS", flag, "-d", "body", "-w", " %{http_version}", f"{server.url}/echo"]
    assert output(sandbox(server), command) == f"body {version}"


def test_the_systems_roots_are_still_trusted(serve, sandbox):
    roots = (
        "import ssl; print(*sorted(c['serialNumber'] for c in ssl.create_default_context().get_ca_certs()))"
    )
    bundle = {"SSL_CERT_FILE": "/etc/ssl/certs/ca-certificates.crt"}
    outside = subprocess.run(python(roots), env=bundle, capture_output=True, text=True, check=True)
    system = set(outside.stdout.split())
    assert system
    assert system < set(output(sandbox(serve()), python(roots)).split())


@both_ways
def test_a_server_that_no_root_vouches_for_is_not_trusted(way, serve, sandbox, tmp_path):
    server = serve(context=CA(tmp_path).server_context("api.test"))
    assert sandbox(**reaching(way, server)).run(["curl", "-fsS", server.url]).exit_code != 0
    assert server.connections
    assert server.requests == []


@both_ways
def test_git_clones_and_pushes_over_https(way, serve, sandbox, secret, repo, workspace):
    def backend(request):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(repo.parent),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.target.partition("?")[2],
            "CONTENT_TYPE": request.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
            "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
        }
        reply = subprocess.run(["git", "http-backend"], env=env, input=request.body, capture_output=True)
        head, _, body = reply.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), list(headers.items()), body

    server = serve(routes={"*": backend})
    # Above 1 MiB, git sends its pack in chunks.
    script = f"""
        git clone -q {server.url}/repo copy && cd copy &&
        head -c 2000000 /dev/urandom > large && git add large &&
        git -c user.name=T -c user.email=t@example.test commit -qm Large && git push -q origin HEAD:topic
    """
    output(sandbox(**reaching(way, server)), script)

    pushed = subprocess.run(["git", "show", "topic:large"], cwd=repo, capture_output=True, check=True).stdout
    assert pushed == (workspace / "copy/large").read_bytes()
    assert (workspace / "copy/README.md").read_text() == "A project.\n"
    assert credentials_seen(server) == {credential(way, secret)}


def test_ssh_and_a_server_exchange_versions_and_begin_the_key_exchange(tcp_server, sandbox, need):
    need("ssh")
    heard = []

    def greet(sock):
        sock.sendall(b"SSH-2.0-TestServer\r\n")
        with sock.makefile("rb") as reader:
            heard.extend([reader.readline(), reader.read(int.from_bytes(reader.read(4)))])

    server = tcp_server(greet, host="git.test")
    result = sandbox(allow=[server]).run(["ssh", "-v", "-p", str(server.port), "git.test"], timeout=30)

    assert "remote software version TestServer" in result.stderr
    assert heard[0].startswith(b"SSH-2.0-OpenSSH")
    assert heard[1][1] == 20  # SSH_MSG_KEXINIT
    assert result.denials == []


@pytest.mark.parametrize("banner", [b"", b"220 ready\r\n"], ids=["client first", "server first"])
@pytest.mark.parametrize(
    ("host", "address"), [("raw.test", "127.0.0.1"), ("localhost", "127.0.0.1"), ("::1", "::1")]
)
def test_a_raw_socket_works_in_both_directions_and_closes_by_halves(
    host, address, banner, tcp_server, sandbox
):
    server = tcp_server(banner=banner, host=host, address=address)
    client = """
        import socket, sys
        sock = socket.create_connection((sys.argv[1], int(sys.argv[2])))
        reader = sock.makefile("rb")
        greeting = reader.read(int(sys.argv[3]))
        sock.sendall(bytes(range(256)))
        sock.shutdown(socket.SHUT_WR)
        print((greeting + reader.read()).hex())
    """
    answer = output(sandbox(allow=[server]), python(client, host, server.port, len(banner)))
    assert bytes.fromhex(answer) == banner + bytes(range(256))
