"""The ASGI application: who may ask, and how answers and errors are written."""

import logging
import re
from collections.abc import Collection

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fumehood.apps.service import page
from fumehood.apps.service.live import Live
from fumehood.apps.service.operation import JSON, Operation
from fumehood.apps.service.refusal import HEADERS, Refusal, status_of
from fumehood.apps.service.routes import OPERATIONS
from fumehood.apps.service.tokens import Tokens
from fumehood.errors import FumehoodError

log = logging.getLogger("fumehood.serve")
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")
# Answers hold a workload's text and files, which no browser may take for a page.
INERT = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
}


def application(live: Live, tokens: Tokens, names: Collection[str]) -> ASGIApp:
    """`names` are the accepted values of the Host header."""

    def route(path: str) -> Route:
        by_method = {op.method: op for op in OPERATIONS if op.path == path}

        async def endpoint(request: Request) -> Response:
            op = by_method["GET" if request.method == "HEAD" else request.method]
            response = await answer(op, live, tokens, request)
            response.headers.update(INERT)
            live.metrics.count("requests_total", operation=op.handler.__name__, code=response.status_code)
            return response

        return Route(path, endpoint, methods=list(by_method))

    routes = [*map(route, dict.fromkeys(op.path for op in OPERATIONS)), *page.ROUTES]
    inner = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    inner.router.redirect_slashes = False

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            require_own_host(headers, {*names, (scope.get("server") or [""])[0]})
            if not opens_the_page(scope, headers):
                require_own_site(headers)
        except Refusal as error:
            live.metrics.count("requests_total", operation="foreign", code=error.status)
            await failure(error)(scope, receive, send)
        else:
            await inner(scope, receive, send)

    return app


def require_own_host(headers: Headers, names: Collection[str]) -> None:
    """Another site's page can make a browser send requests here, even under that site's own name."""
    host = ",".join(headers.getlist("host")).lower()
    found = HOST.fullmatch(host)
    if not found or (found[1] or found[2]) not in names:
        raise Refusal(403, "the Host header does not name this server", "use localhost, or add --server-name")


def opens_the_page(scope: Scope, headers: Headers) -> bool:
    """A link from any site may: the page holds no data, and asks for the token. A frame may not."""
    how = headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest")
    return (scope.get("method"), scope.get("path"), *how) == ("GET", "/", "navigate", "document")


def require_own_site(headers: Headers) -> None:
    host = headers["host"].lower()
    foreign = any(o.lower() not in (f"http://{host}", f"https://{host}") for o in headers.getlist("origin"))
    if foreign or any(site not in ("same-origin", "none") for site in headers.getlist("sec-fetch-site")):
        raise Refusal(403, "requests from other sites are refused", "open the server's address directly")


async def answer(op: Operation, live: Live, tokens: Tokens, request: Request) -> Response:
    try:
        if op.roles:  # before any of the body is read
            tokens.admit(request.headers.get("authorization"), op.roles)
        given = await op.handler(await op.call(live, request))
    except FumehoodError as error:
        return failure(error)
    except ClientDisconnect:
        return failure(Refusal(400, "the body was cut short", "send it again"))
    except Exception:
        log.exception("%s failed", op.handler.__name__)
        return failure(Refusal(500, "the server failed", "see its standard error"))
    if isinstance(given, Response):
        return given
    if given is None:
        return Response(status_code=op.status)
    return Response(msgspec.json.encode(given) + b"\n", op.status, media_type=JSON)


def failure(error: FumehoodError) -> Response:
    status = status_of(error)
    words = {"error": error.message, "remedy": error.remedy}
    body = msgspec.json.encode({key: text.encode(errors="replace").decode() for key, text in words.items()})
    return Response(body + b"\n", status, INERT | HEADERS.get(status, {}), JSON)


async def no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = failure(Refusal(error.status_code, error.detail.lower(), "see /openapi.json for the routes"))
    response.headers.update(error.headers or {})
    return response
