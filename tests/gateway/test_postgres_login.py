"""The gateway's own login: against the real server, and against scripted ones that misbehave."""

import asyncio
import base64
import hashlib
import random
import socket
from contextlib import suppress
from urllib.parse import quote

import pytest
from certificates import CA
from gateways import gateway_for
from hypothesis import given
from hypothesis import strategies as st

import fumehood
from fumehood.broker import sources
from fumehood.broker.services.postgres.credential import PostgresCredential
from fumehood.broker.services.postgres.login import LoginError, sized
from fumehood.broker.services.postgres.scram import saslprep
from fumehood.broker.services.postgres.url import parse
from fumehood.errors import SetupError

WORD = "fake-Hx7word"
READY = b"Z" + sized(b"I")


def credential_for(url, ca=None, secret=None, more=(), **network):
    service = {"protocol": "postgres", "secret": secret or {"env": "URL"}, "expose": "DATABASE_URL"}
    services = {"db": service} | {name: {**service, "expose": name.upper()} for name in more}
    network |= {"ca_file": str(ca.file)} if ca else {}
    policy = fumehood.Policy.from_dict({"services": services, "network": network})

    async def resolver(host):
        return ["127.0.0.1"]

    gateway = gateway_for(policy, {"URL": url})
    gateway.dialer.resolver = resolver
    return PostgresCredential("db", policy.services["db"], gateway)


def loaded(*args, **options):
    credential = credential_for(*args, **options)
    asyncio.run(credential.load())
    return credential


def log_in(*args, **options):
    async def run():
        credential = credential_for(*args, **options)
        await credential.load()
        upstream = await credential.connect({})
        upstream.transport.abort()
        return upstream

    return asyncio.run(run())


def asks(method, data=b""):
    return b"R" + sized(method.to_bytes(4) + data)


@pytest.fixture
def scripted(tcp_server):
    """A server that answers each message with the next step: bytes, or a function of the message."""

    def start(*steps, **query):
        heard = []

        def handle(sock):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(OSError):
                for step in steps:
                    heard.append(sock.recv(65536))
                    reply = step(heard[-1]) if callable(step) else step
                    for part in reply if isinstance(reply, list) else [reply]:
                        sock.sendall(part)
                while data := sock.recv(65536):
                    heard.append(data)

        parameters = "&".join(f"{name}={value}" for name, value in query.items())
        return f"postgres://app:{WORD}@127.0.0.1:{tcp_server(handle).port}/db?{parameters}", heard

    return start


def test_the_sandbox_gets_a_url_with_the_same_scheme_and_no_password():
    assert loaded(f"postgresql+psycopg://a%40b:{WORD}@db.test:6543/my%20shop?sslmode=require").exposed == {
        "DATABASE_URL": "postgresql+psycopg://a%40b@db.fumehood.internal:5432/my%20shop",
        "PGHOST": "db.fumehood.internal",
        "PGUSER": "a@b",
        "PGDATABASE": "my shop",
    }


def test_with_two_databases_neither_is_the_default():
    assert list(loaded("postgres://app@db.test/shop", more=["other"]).exposed) == ["DATABASE_URL"]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"host=db.test password={WORD}", "not a PostgreSQL connection URL"),
        (f"mysql://app:{WORD}@db.test/shop", "not a PostgreSQL connection URL"),
        (f"postgres://app:1/{WORD}@db.test/shop", "not a PostgreSQL connection URL"),
        (f"postgres://app:{WORD}", "not a PostgreSQL connection URL"),
        (f"postgres://app%00options:{WORD}@db.test", "not a PostgreSQL connection URL"),
        (f"postgres://app:{WORD}@db.test?port=99999", "not a PostgreSQL connection URL"),
        (f"postgres://:{WORD}@db.test", "names no user"),
        (f"postgres://app:{WORD}@/shop?host=/run/postgresql", "one server"),
        (f"postgres://app:{WORD}@a.test,b.test/shop", "one server"),
        (f"postgres://app@db.test?ssl=require&{WORD}=1", "number 2"),
        ("postgres://app@db.test?options=-crole%3Dadmin", "cannot honour"),
        ("postgres://app@db.test?sslcert=/client.pem", "cannot honour"),
        (f"postgres://app@db.test?sslmode={WORD}", "value of sslmode"),
        ("postgres://app@db.test?sslmode=require&sslmode=disable", "twice"),
        (f"postgres://app:{WORD}@db.test?sslmode=disable", "not on loopback"),
        (f"postgres://app@db.test?sslrootcert=/missing/{WORD}", "cannot be read"),
    ],
)
def test_a_url_that_cannot_be_honoured_is_refused_without_being_shown(url, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        loaded(url)
    assert "services.db.secret" in caught.value.message
    assert WORD not in repr(caught.value)


@pytest.mark.once
@given(*[st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)] * 3)
def test_any_user_password_and_database_survive_escaping(user, password, database):
    url = parse(
        f"postgres://{quote(user, '')}:{quote(password, '')}@[::1]:7/{quote(database, '')}".encode(), ""
    )
    assert (url.user, url.password, url.host, url.port, url.database) == (user, password, "::1", 7, database)


def test_a_mangled_url_is_read_or_refused_and_never_shown():
    chance, refused = random.Random(5), 0
    for _ in range(3000):
        parts = [b"postgres://", b"app", b":", WORD.encode(), b"@", b"db.test", b":5", b"/x", b"?port=", b"1"]
        for _ in range(chance.randint(1, 3)):
            parts.insert(chance.randint(1, len(parts)), bytes([chance.choice(b"@:/?&=%[],#. \xff0")]))
        try:
            assert WORD not in repr(parse(b"".join(parts), "it"))
        except SetupError as error:
            refused += 1
            assert WORD not in repr(error)
    assert 0 < refused < 3000


@pytest.mark.parametrize("user", ["app", "by_md5", "by_cleartext"])
@pytest.mark.parametrize("sslmode", ["prefer", "require"])
def test_each_kind_of_password_logs_in_on_loopback_and_by_tls(postgres, ca, user, sslmode):
    upstream = log_in(postgres.url("postgres", user, sslmode=sslmode), ca)
    assert upstream.status["session_authorization"] == user
    assert len(upstream.key) == 8
    assert bool(upstream.transport.tls) == (sslmode == "require")


@pytest.mark.parametrize("sslmode", ["allow", "prefer", "require", "verify-ca", "verify-full"])
def test_a_named_server_is_fully_verified_whatever_sslmode_says(postgres, ca, tmp_path, sslmode):
    url = postgres.url("postgres", host="db.test", sslmode=sslmode)
    assert log_in(url, ca).transport.tls
    with pytest.raises(LoginError, match="certificate is not trusted"):
        log_in(url, CA(tmp_path))
    with pytest.raises(LoginError, match="is for another host"):
        log_in(url.replace("db.test", "other.test"), ca)


def test_sslrootcert_replaces_the_other_roots(postgres, ca, tmp_path):
    assert log_in(postgres.url("postgres", sslrootcert=ca.file)).transport.tls
    with pytest.raises(LoginError, match="certificate is not trusted"):
        log_in(postgres.url("postgres", sslrootcert=CA(tmp_path).file), ca)


def test_channel_binding_can_be_required(postgres, ca):
    assert log_in(postgres.url("postgres", channel_binding="require"), ca).key
    with pytest.raises(LoginError, match="requires channel binding"):
        log_in(postgres.url("postgres", "by_cleartext", channel_binding="require"), ca)


def test_passwords_are_prepared_as_the_server_prepares_them(postgres):
    passwords = ["I\u00adX\u2168\u00a0\u00aa", "\u0627\u00aa1", "\u2168\U0001f600", "a,b=c@d/e%"]
    assert saslprep(passwords[0]) == "IXIX a"
    for number, password in enumerate(passwords):
        postgres.sql(f"CREATE ROLE prepared{number} LOGIN PASSWORD '{password}'")
        assert log_in(postgres.url("postgres", f"prepared{number}", password)).key


def test_a_wrong_password_gets_the_servers_reason(postgres):
    with pytest.raises(LoginError, match="password authentication failed") as caught:
        log_in(postgres.url("postgres", password=WORD))
    assert caught.value.sqlstate == "28P01"


def test_a_rotated_password_is_read_again_and_each_key_is_derived_once(postgres, tmp_path, monkeypatch):
    derived, derive, file = [], hashlib.pbkdf2_hmac, tmp_path / "url"
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *args: derived.append(args[1]) or derive(*args))
    monkeypatch.setattr(sources, "PAUSE_SECONDS", 0)

    async def run():
        credential = credential_for("", secret={"file": str(file)})
        for verb, password in ("CREATE", "first"), ("ALTER", "second"):
            postgres.sql(f"{verb} ROLE rotated LOGIN PASSWORD '{password}'")
            file.write_text(postgres.url("postgres", "rotated", password))
            for upstream in await asyncio.gather(*(credential.connect({}) for _ in range(3))):
                upstream.transport.abort()

    asyncio.run(run())
    assert (derived[0], derived.count(b"second")) == (b"first", 1)
    assert derived.count(b"first") == 2  # once more for the new salt, before the refusal


def test_a_server_without_tls_hears_nothing_of_the_login(scripted):
    url, heard = scripted(b"N" + asks(3))
    with pytest.raises(LoginError, match="does not offer TLS"):
        log_in(url.replace("127.0.0.1", "db.test"))
    assert b"".join(heard) == sized((80877103).to_bytes(4))


def test_what_comes_before_the_handshake_is_not_believed(scripted, ca):
    url, _ = scripted(b"S" + asks(0) + READY, sslmode="require")
    with pytest.raises(LoginError, match="TLS failed"):
        log_in(url, ca)


def challenge(iterations=1, echo=True):
    def step(first):
        nonce = first.rpartition(b"r=")[2] if echo else b"other"
        return asks(11, b"r=%bmore,s=%b,i=%d" % (nonce, base64.b64encode(b"salt"), iterations))

    return step


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([challenge(), asks(12, b"v=" + base64.b64encode(bytes(32))) + asks(0) + READY], "did not prove"),
        ([challenge(), asks(0) + READY], "did not follow"),
        ([asks(3)], "did not follow"),
        ([challenge(iterations=2_000_000_000)], "iterations"),
        ([challenge(echo=False)], "malformed"),
    ],
)
def test_a_server_that_cheats_at_scram_is_refused(scripted, steps, cause):
    url, heard = scripted(asks(10, b"SCRAM-SHA-256\0\0"), *steps)
    with pytest.raises(LoginError, match=cause):
        log_in(url)
    assert WORD.encode() not in b"".join(heard)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak"),
        (asks(7), "did not follow"),
        ((b"N" + sized(bytes(1000))) * 400, "closed the connection"),
        (b"E" + sized(b"C53300\0Mno \x1b" + WORD.encode() + b"\0\0"), r"(?m)login: no \.\.\.$"),
        (b"", "no answer in time"),
    ],
    ids=["http", "kerberos", "endless", "echo", "silent"],
)
def test_a_server_that_answers_oddly_gives_a_plain_error(scripted, reply, cause):
    with pytest.raises(LoginError, match=cause):
        log_in(scripted(reply, connect_timeout=30 if reply else 1)[0])


def test_a_login_that_arrives_bytewise_is_the_same(scripted):
    reply = (
        asks(0) + b"S" + sized(b"TimeZone\0UTC\0") + b"N" + sized(b"\0") + b"K" + sized(b"12345678") + READY
    )
    for parts in reply, [bytes([byte]) for byte in reply]:
        upstream = log_in(scripted(parts)[0])
        assert (upstream.status, upstream.key) == ({"TimeZone": "UTC"}, b"12345678")
