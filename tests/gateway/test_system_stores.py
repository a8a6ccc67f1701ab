"""Programs that read no variable trust the gateway too, through the system's own stores."""

import glob
import ssl

import pytest
from ways import credentials_seen, output

import fumehood
from fumehood.broker import stores

BARE = ["env", "-i", "PATH=/usr/local/bin:/usr/bin:/bin"]
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
BROWSE = ["--headless", "--no-sandbox", *QUIET.split(), "--user-data-dir=/tmp/profile", "--dump-dom"]
JAVA = """class Get { public static void main(String[] urls) throws Exception {
    new java.net.URL(urls[0]).openStream().transferTo(System.out); } }"""
FOLDER = """import ssl, sys, urllib.request as u
print(u.urlopen(sys.argv[1], context=ssl.create_default_context(capath='/etc/ssl/certs')).read().decode())"""
CLIENTS = {
    "wget": ["wget", "-qO-"],
    "hashed-folder": ["python3", "-c", FOLDER],
    "java": ["java", "-XX:TieredStopAtLevel=1", "Get.java"],
}


@pytest.mark.parametrize("client", ["wget", "hashed-folder", pytest.param("java", marks=pytest.mark.once)])
def test_a_client_with_an_empty_environment_trusts_the_gateway(
    client, serve, sandbox, secret, workspace, need
):
    need(CLIENTS[client][0])
    (workspace / "Get.java").write_text(JAVA)
    server = serve()
    assert "hello" in output(sandbox(server), [*BARE, *CLIENTS[client], server.url])
    assert credentials_seen(server) == {f"Bearer {secret}"}


@pytest.mark.parametrize("browser", ["chromium", "chromium-headless-shell"])
def test_chromium_trusts_the_gateway(browser, serve, sandbox, secret, need):
    """The headless shell, which Playwright runs, reads no policies and has only NSS."""
    server = serve()
    assert "hello" in output(sandbox(server), [need(browser), *BROWSE, server.url])
    assert credentials_seen(server) == {f"Bearer {secret}"}


def test_a_named_home_keeps_its_own_certificates_and_none_of_an_earlier_run(
    serve, policy_for, ca, workspace, need
):
    need("certutil")
    named = {"filesystem": {"home": "browser"}}
    (workspace / "mine.pem").write_bytes(ca.file.read_bytes())
    certutil = "certutil -d sql:$HOME/.pki/nssdb"
    made = f"mkdir -p ~/.pki/nssdb; {certutil} -N --empty-password; {certutil} -A -n mine -t C,, -i mine.pem"

    def listed(policy, before=":"):
        with fumehood.Sandbox(policy, workspace) as box:
            lines = output(box, f"{before}; {certutil} -L -h all | grep C,,").splitlines()
        return sorted(line.rpartition(":")[2].split()[0] for line in lines)

    plain, gateway = fumehood.Policy.from_dict(named), policy_for(serve()).merged(named)
    assert listed(plain, made) == ["mine"]
    assert listed(gateway) == listed(gateway)
    assert listed(gateway)[0] == "Fumehood"
    assert listed(plain) == ["mine"]


def test_nothing_is_written_through_a_link_in_a_named_home(serve, policy_for, workspace):
    policy = policy_for(serve()).merged({"filesystem": {"home": "linked"}})
    for command in (f"rm -r ~/.pki && ln -s {workspace} ~/.pki", "test -L ~/.pki"):
        assert fumehood.run(command, policy, workspace=workspace).exit_code == 0
    assert list(workspace.iterdir()) == []


def test_a_root_gets_the_name_that_openssl_gave_it(need):
    need(links := glob.glob("/etc/ssl/certs/????????.0"), "hashed certificates")
    for link in links:
        with open(link) as file:
            root = ssl.PEM_cert_to_DER_cert(file.read())
        assert link.endswith(f"/{stores.subject_hash(root)}.0")
