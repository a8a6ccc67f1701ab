"""Brokers share the context that verifies servers, but only while they trust the same roots."""

import ssl

import pytest
from certificates import CA

from fumehood import Policy, SetupError
from fumehood.authority import roots
from fumehood.broker.dial import Dialer
from fumehood.broker.stores import subject_hash


def context_for(ca_file, environ=None):
    services = {"api": {"url": "https://api.test"}}
    policy = Policy.from_dict({"services": services, "network": {"ca_file": str(ca_file)}})
    return Dialer(policy, environ or {}, None).tls_context(("http/1.1",))


def trusts(context, authority):
    name = authority.name.rfc4514_string().removeprefix("CN=")
    return any(root["subject"] == ((("commonName", name),),) for root in context.get_ca_certs())


@pytest.fixture
def other(tmp_path):
    return CA(tmp_path)


def test_the_same_roots_are_loaded_once(ca):
    assert context_for(ca.file) is context_for(ca.file)


def test_a_folders_roots_are_loaded_at_once(ca, other, tmp_path):
    """OpenSSL would open them at the first handshake, when a broker has no files."""
    name = subject_hash(ssl.PEM_cert_to_DER_cert(other.file.read_text()))
    (tmp_path / f"{name}.0").symlink_to(other.file)
    (tmp_path / "00000000.0").symlink_to("nowhere")
    assert trusts(context_for(ca.file, {"SSL_CERT_DIR": str(tmp_path)}), other)


def test_one_sandboxs_roots_are_not_anothers(ca, other):
    assert trusts(context_for(ca.file, {"SSL_CERT_FILE": str(other.file)}), other)
    assert trusts(context_for(other.file), other)
    assert trusts(context_for(ca.file), ca) and not trusts(context_for(ca.file), other)


def test_the_next_sandbox_sees_a_changed_or_removed_file(ca, other):
    assert trusts(context_for(other.file), other)
    other.file.write_bytes(ca.file.read_bytes())
    assert trusts(context_for(other.file), ca) and not trusts(context_for(other.file), other)
    other.file.unlink()
    with pytest.raises(SetupError, match="cannot load the trusted roots"):
        roots.verifying_context(None, None, str(other.file))


def test_few_are_kept_and_none_for_long(ca, monkeypatch):
    def make(number):
        return roots.verifying_context(str(ca.file), f"/no-folder-{number}", None)

    made = [make(number) for number in range(2 * roots.MAX_CONTEXTS)]
    assert len(roots.contexts) == roots.MAX_CONTEXTS and make(len(made) - 1) is made[-1]
    monkeypatch.setattr(roots, "FRESH_SECONDS", 0)
    assert make(len(made) - 1) is not made[-1]
