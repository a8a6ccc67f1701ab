"""Tells a credential in a line of a settings file. It errs towards a secret, and takes linear time."""

import re

SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credential|_auth|authident|api[_-]?key|private[_-]?key)"
)
# A word for a secret that is given a literal value; an Authorization header; curl's -u.
GIVEN = (
    rf"(?i)(?:{SECRET_WORD}|_key\b|_pass\b|_pat\b)[\w-]{{0,40}}[\"']?\s{{0,8}}[=:]\s{{0,8}}"
    r"[\"']?[^\s\"'$`{\[]"
    rf"|{SECRET_WORD}\"? \"[^\"$]"
    r"|\b(?:pass|\w*_pwd)=[\"']?[^\s\"'$]"
    rf"|--{SECRET_WORD}[\"',\s]{{1,8}}[^\s\"'$]"
    r"|\b(?:bearer|basic|authorization: *token)\s{1,8}[\w+/=.-]{8}"
    r"|\s(?:-u|--user)\s{1,8}[\"']?[^\s:]{1,200}:[^\s$]"
)
# Each of its matches has one of these, so most launches need not compile it.
IN_EACH = ("token", "secret", "pass", "credential", "auth", "key", "_pat", "_pwd", "bearer", "basic", "-u")
IN_CODE = (
    rf"(?i)(?:{SECRET_WORD}\w{{0,40}}(?:=|[\"']?\s{{0,8}}[=:]\s{{0,8}}[\"'])|bearer )"
    r"(?=[\w+/-]{0,63}\d)[\w+/-]{7,}(?![\w.(])"
    r"|://[\w.-]{1,64}:(?!pass(?:word|wd)?@)[^\s/@$%{<\[]{1,128}@"
)
URL = r"\b([A-Za-z][A-Za-z0-9+.-]{0,30}://)(?:([^\s/\"']{0,4000})@)?([^\s?\"']*)(\?[^\s\"']*)?"


def without_credentials(text: str) -> str:
    """Takes the user, password and query out of each URL. SSH needs its user, which is no secret."""

    def bare(url: re.Match[str]) -> str:
        user = url[2].partition(":")[0] + "@" if url[2] and "ssh" in url[1] else ""
        has_slash_in_password = not url[2] and re.match(r"[^/:\[]*:(?!\d*(/|$))", url[3])
        return url[1] + user + (url[3].rpartition("@")[2] if has_slash_in_password else url[3])

    return re.sub(URL, bare, text) if "://" in text else text


def holds_secret(text: str) -> bool:
    lowered = text.lower()
    may_be_given = any(part in lowered for part in IN_EACH)
    return bool(may_be_given and re.search(GIVEN, text)) or (len(text) >= 20 and _has_known_format(text))


def code_holds_secret(text: str) -> bool:
    """Code has many names such as `token`, so there the value must look like a credential too."""
    may_be_given = "://" in text or any(part in text.lower() for part in IN_EACH)
    return bool(may_be_given and re.search(IN_CODE, text)) or _has_known_format(text)


def _has_known_format(text: str) -> bool:
    if not re.search(r"[\w-]{20}|PRIVATE", text):  # each format has this, and few settings do
        return False
    from fumehood.protocols.leaks import find

    return find(text.encode(errors="replace")) is not None
