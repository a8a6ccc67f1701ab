"""The ASGI application: who may ask, and how answers and errors are written."""

import logging
from collections.abc import Collection

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fumehood.apps.service import answers, page
from fumehood.apps.service.live import Live
from fumehood.apps.service.operation import JSON, Operation
from fumehood.apps.service.origins import require_own_origin
from fumehood.apps.service.refusal import HEADERS, Refusal, status_of
from fumehood.apps.service.routes import OPERATIONS
from fumehood.apps.service.tokens import Tokens
from fumehood.errors import FumehoodError

log = logging.getLogger("fumehood.serve")


def application(live: Live, tokens: Tokens, names: Collection[str]) -> ASGIApp:
    """`names` are the accepted values of the Host header."""

    def route(path: str) -> Route:
        by_method = {op.method: op for op in OPERATIONS if op.path == path}

        async def endpoint(request: Request) -> Response:
            op = by_method["GET" if request.method == "HEAD" else request.method]
            response = await answer(op, live, tokens, request)
            response.headers.update(page.INERT)
            live.metrics.count("requests_total", operation=op.handler.__name__, code=response.status_code)
            return response

        return Route(path, endpoint, methods=list(by_method))

    routes = [*map(route, dict.fromkeys(op.path for op in OPERATIONS)), *map(static, page.FILES)]
    inner = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    inner.router.redirect_slashes = False

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        hosts, remedy = {*names, (scope.get("server") or [""])[0]}, "use localhost, or add --server-name"
        try:
            require_own_origin(scope["method"], scope["path"], Headers(scope=scope).getlist, hosts, remedy)
        except Refusal as error:
            live.metrics.count("requests_total", operation="foreign", code=error.status)
            await failure(error)(scope, receive, send)
        else:
            await inner(scope, receive, send)

    return app


def static(path: str) -> Route:
    content, media_type = page.FILES[path]

    async def send(_: Request) -> Response:
        return Response(content, media_type=media_type, headers=page.HEADERS)

    return Route(path, send, include_in_schema=False)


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
    return Response(answers.error_body(error), status, page.INERT | HEADERS.get(status, {}), JSON)


async def no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = failure(Refusal(error.status_code, error.detail.lower(), "see /openapi.json for the routes"))
    response.headers.update(error.headers or {})
    return response
