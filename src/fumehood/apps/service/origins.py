"""Keeps other sites' pages away from a server on this machine."""

import re
from collections.abc import Callable, Collection, Sequence

from fumehood.apps.service.refusal import Refusal

HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
LOOPBACK = ("localhost", "127.0.0.1", "::1")
Header = Callable[[str], Sequence[str]]  # gives every value of the header with that name


def require_own_origin(method: str, path: str, header: Header, names: Collection[str], remedy: str) -> None:
    """Another site's page can make a browser send requests here, even under that site's own name.

    `names` are the accepted values of the Host header, and `remedy` is for any other.
    """
    host = ",".join(header("host")).lower()
    found = HOST.fullmatch(host)
    if not found or (found[1] or found[2]) not in names:
        raise Refusal(403, "the Host header does not name this server", remedy)
    # A link from any site may open the page, which holds no data. A frame may not.
    if (method, path, *header("sec-fetch-mode"), *header("sec-fetch-dest")) == (
        "GET",
        "/",
        "navigate",
        "document",
    ):
        return
    foreign = any(origin.lower() not in (f"http://{host}", f"https://{host}") for origin in header("origin"))
    if foreign or any(site not in ("same-origin", "none") for site in header("sec-fetch-site")):
        raise Refusal(403, "requests from other sites are refused", "open the server's address directly")
