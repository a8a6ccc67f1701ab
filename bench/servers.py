"""The servers that the gateway's benchmarks start, all on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

from bench.results import ROOT
from tests.support.certificates import CA

GIB = 1 << 30
TOKEN = "fake-token-for-the-benchmark"
NGINX = """
user root root;  # only so that nginx does not look for its default group; no process changes its user
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off; keepalive_requests 10000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} ssl; ssl_certificate {pem}; ssl_certificate_key {pem};
        location /open/ {{ alias {folder}/files/; }}
        location /private/ {{
            if ($http_authorization != "Bearer {token}") {{ return 401; }}
            alias {folder}/files/;
        }}
    }}
}}
"""


def tool(program):
    """The copy that scripts/tools installed, or else the one on PATH."""
    installed = ROOT / ".tools" / program / "bin" / program
    return installed if installed.exists() else program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextmanager
def listening(argv, port):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{argv[0]} did not start")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


@contextmanager
def upstream(folder):
    """nginx, with the files `small` and `large` under /open/, and for the token under /private/."""
    ca, port = CA(folder), free_port()
    (folder / "files").mkdir(exist_ok=True)
    (folder / "files/small").write_bytes(b"x" * 1024)
    with open(folder / "files/large", "wb") as file:
        file.truncate(GIB)
    (folder / "token").write_text(TOKEN)
    (folder / "token").chmod(0o600)
    settings = folder / "nginx.conf"
    settings.write_text(NGINX.format(port=port, pem=ca.issue("localhost"), folder=folder, token=TOKEN))
    url = f"https://localhost:{port}"
    service = {
        "protocol": "http",
        "url": url,
        "secret": {"file": str(folder / "token")},
        "headers": {"Authorization": "Bearer {secret}"},
    }
    policy = {
        "network": {"ca_file": str(ca.file)},
        "services": {"api": service},
        "rules": [{"name": "read", "effect": "allow", "action": "http:GET", "resource": "api/private/*"}],
    }
    with listening([tool("nginx"), "-p", folder, "-e", "stderr", "-c", settings], port):
        control = ["curl", "-s", "--cacert", ca.file, "-w", "%{http_code}", f"{url}/private/small"]
        if not subprocess.run(control, capture_output=True).stdout.endswith(b"401"):
            raise RuntimeError("nginx does not ask for the token")
        yield SimpleNamespace(url=url, port=port, ca_file=ca.file, service_policy=policy)


def download(url, *options):
    return ["curl", "-fsS", "--http1.1", *options, "-o/dev/null", "-w%{size_download} %{time_total}", url]


def download_ms(result):
    """By curl's own clock, which leaves the sandbox's start out."""
    size, _, seconds = result.stdout.partition(" ")
    if size != str(GIB):
        raise RuntimeError(f"got {size or 0} bytes: {result.stderr[-300:]!r}")
    return float(seconds) * 1000
