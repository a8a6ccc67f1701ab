"""The web page: three fixed files. They hold no data, so they need no token; the script asks `/v1` for it."""

from importlib import resources

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",  # the token never goes into a URL, even if the script has not loaded
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, no string can become markup
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",  # a page that opens this one keeps no handle on it
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def static(path: str, name: str, media_type: str) -> Route:
    content = (resources.files("fumehood.apps.service") / "static" / name).read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, media_type=media_type, headers=HEADERS)

    return Route(path, send, name=name, include_in_schema=False)


ROUTES = [
    static("/", "index.html", "text/html"),
    static("/page.js", "page.js", "text/javascript"),
    static("/page.css", "page.css", "text/css"),
]
