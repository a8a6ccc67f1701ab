"""The tokens are fake, and are put together here so that no scanner takes this file for a leak."""

import base64
import random
from urllib.parse import quote

import pytest

from fumehood.evidence.redaction import Redactor
from fumehood.protocols import leaks

FAKES = {
    "an AWS access key": "AK" + "IA" + "Q" * 16,
    "a Google API key": "AI" + "za" + "x" * 35,
    "a Google access token": "ya" + "29." + "x" * 60,
    "an Azure storage key": "Account" + "Key=" + "x/" * 43 + "==",
    "a GitHub token": "gh" + "p_" + "x" * 36,
    "a GitLab token": "gl" + "pat-" + "x" * 20,
    "a Slack token": "xo" + "xb-123456-" + "x" * 24,
    "a Stripe key": "sk" + "_live_" + "x" * 24,
    "an Anthropic key": "sk" + "-ant-api03-" + "x" * 90,
    "an OpenAI key": "sk" + "-proj-" + "x" * 90,
    "an npm token": "np" + "m_" + "x" * 36,
    "a PyPI token": "py" + "pi-AgE" + "x" * 90,
    "a Hugging Face token": "h" + "f_" + "x" * 34,
    "a SendGrid key": "S" + "G." + "x" * 22 + "." + "x" * 43,
    "a private key": "-----BEGIN " + "OPENSSH PRIVATE" + " KEY-----",
}
TOKEN = FAKES["a GitHub token"].encode()


@pytest.mark.parametrize("kind", leaks.FORMATS)
def test_each_format_is_found_plain_and_escaped_but_not_cut_short(kind):
    fake = FAKES[kind]
    percent = "".join(f"%{ord(c):02x}" for c in fake)
    for form in (fake, percent, quote(percent), "".join(f"\\u{ord(c):04x}" for c in fake)):
        assert leaks.find(f"a={form}&b".encode()) == kind
    assert leaks.find(fake[:12].encode()) is None
    assert Redactor().scrub(f"a log with {fake}") == "a log with [redacted]"


def test_a_token_is_found_wherever_a_step_ends():
    for before in range(leaks.STEP - 45, leaks.STEP + 5):
        assert leaks.find(b" " * before + TOKEN + b" " * 5000)


def test_a_stand_in_passes_and_hides_nothing():
    stand_in = b"gh" + b"p_fumehood" + b"a" * 32
    assert leaks.find(stand_in)
    assert not leaks.find(stand_in, [stand_in])
    assert leaks.find(stand_in + TOKEN, [stand_in])


def test_a_basic_login_is_decoded():
    assert leaks.find_in_headers([(b"Authorization", b"Basic " + base64.b64encode(b"me:" + TOKEN))])
    assert not leaks.find_in_headers([(b"Authorization", b"Basic x")])


def test_ordinary_data_passes():
    noise = random.Random(1).randbytes(200_000)
    for data in (noise, noise.hex().encode(), base64.b64encode(noise), b"-----BEGIN PUBLIC KEY-----"):
        assert leaks.find(data) is None
