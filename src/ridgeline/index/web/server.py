"""Assembles the application and serves it."""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from .. import display, lookup, store
from . import api, pages
from .guard import Access, Guard


def create_app(db: Path | None, access: Access) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="Ridgeline index", version="1", docs_url=None, redoc_url=None)
    app.state.db, app.state.access = store.location(db), access
    app.include_router(api.router)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_middleware(Guard, access=access)
    for kind in (ValueError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


def _explain(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            first = error.errors()[0]
            status, message = 422, f"{'.'.join(map(str, first['loc'][1:])) or 'body'}: {first['msg']}"
        case _:
            status, message = {lookup.NotFound: 404, store.Unavailable: 503}.get(type(error), 400), str(error)  # type: ignore[arg-type]
    message = display.printable(message)
    headers = getattr(error, "headers", None)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"detail": message}, status, headers)
    return pages.render(request, "error.html", status, message=message)


def serve(db: Path | None, host: str, port: int, allowed_hosts: Sequence[str]) -> None:
    with store.reading(db):
        pass  # a file that isn't an index should fail now
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"can't listen on {host} port {port}: {error.strerror}") from None
    # Accepted sockets inherit this; without it each response waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        address_text, port = listener.getsockname()[:2]
        local = ipaddress.ip_address(address_text).is_loopback
        names = [host, *allowed_hosts, *([] if local else [socket.gethostname()])]
        writable = local and not allowed_hosts and not store.is_read_only(store.location(db))
        access = Access(writable, not local, frozenset(map(str.lower, names)))
        app = create_app(db, access)
        pages.compile_templates()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(
            f"Serving the index at {url}{'' if access.writable else ' (read-only)'}; Ctrl-C stops it.",
            flush=True,
        )
        config = uvicorn.Config(app, log_level="warning", proxy_headers=False, ws="none", lifespan="off")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
