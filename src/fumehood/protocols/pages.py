"""GitHub's links to further pages name a repository or an owner by number, where rules use names."""

import re

from fumehood.protocols.http import Headers

BY_NAME = re.compile(rb"(/api/v3)?/(?:repos/[^/]+|orgs/[^/]+/teams|orgs|users)/[^/]+(/.*)?")
PAGE = re.compile(
    rb"(<https?://[^/<>]+)(/api/v3)?/(?:repositories|organizations/\d+/team|organizations|user)/\d+"
    rb'(/[^?<>]*)?(\?[^<>]*>; *rel="(?:next|prev|first|last)")'
)


def links_by_name(target: bytes, headers: Headers) -> Headers:
    """Each link to another page of the same list gets the path by which that list was asked for."""
    path = target.partition(b"?")[0]
    if not (asked := BY_NAME.fullmatch(path)) or re.search(rb"[<>]", path):
        return headers

    def rewrite(link: re.Match[bytes]) -> bytes:
        same = link[2] == asked[1] and (link[3] or b"").rstrip(b"/") == (asked[2] or b"").rstrip(b"/")
        return link[1] + path + link[4] if same else link[0]

    return [(name, PAGE.sub(rewrite, value) if name.lower() == b"link" else value) for name, value in headers]
