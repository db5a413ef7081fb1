"""Decides which requests to answer. There are no accounts, so a write must come from this machine's user."""

import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 128 * 1024

_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


@dataclass(frozen=True)
class Access:
    writable: bool = True
    any_address: bool = False  # accept every IP address as a Host: only a name can be rebound to us
    names: frozenset[str] = frozenset()  # besides localhost

    def knows(self, host: str) -> bool:
        match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?", host.lower())
        if not match:
            return False
        name = match[1] or match[2]
        try:
            return ipaddress.ip_address(name).is_loopback or self.any_address or name in self.names
        except ValueError:
            return name == "localhost" or name in self.names

    def refusal(self, method: str, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "")
        if not self.knows(host):
            return 400, "This index doesn't answer to that host name; start it with --allow-host NAME."
        if method in ("GET", "HEAD"):
            return None
        if not self.writable:
            return 403, "This index is read-only: other machines can reach it, or its file is."
        # Browsers send at least one of these with a write; other clients aren't acting for a foreign page.
        same_origin = headers.get("origin", f"http://{host}") == f"http://{host}"
        if not same_origin or headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
            return 403, "Writes from other sites are refused."
        if "transfer-encoding" in headers:
            return 411, "A write needs a Content-Length."
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, f"A request may be at most {MAX_BODY_BYTES // 1024} KiB."
        return None


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = scope["type"] == "http" and self.access.refusal(scope["method"], Headers(scope=scope))
        app = PlainTextResponse(refusal[1], refusal[0]) if refusal else self.app
        await app(scope, receive, send_guarded)
