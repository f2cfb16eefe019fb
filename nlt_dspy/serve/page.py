"""The page at / and /docs: a form to try a message, and the routes. FastAPI's own would run a CDN's script."""

import json
import secrets
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from starlette.responses import HTMLResponse

_PAGE = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
_POLICY = "default-src 'none'; connect-src 'self'; img-src data:; script-src 'nonce-{0}'; style-src 'nonce-{0}'"


def page(api: dict[str, Any], needs_token: bool) -> HTMLResponse:
    """`api` is the service's OpenAPI document."""
    routes = [_route(path, method, api) for path, methods in api["paths"].items() for method in methods]
    text = _PAGE.substitute(
        title=escape(api["info"]["title"]),
        routes="\n".join(routes),
        form="" if "/select" in api["paths"] else "hidden",
        token="" if needs_token else "hidden",
        nonce=(nonce := secrets.token_hex(16)),
    )
    return HTMLResponse(text, headers={"content-security-policy": _POLICY.format(nonce)})


def _route(path: str, method: str, api: dict[str, Any]) -> str:
    route = api["paths"][path][method]
    note = ' <span class="note">needs the token</span>' if route.get("security") else ""
    request, reply = route.get("requestBody", {}), route["responses"]["200"]
    about = f"<p>{escape(route['description'])}</p>{_fields('Request', request, api)}{_fields('Reply', reply, api)}"
    return f"<dt><code>{method.upper()} {escape(path)}</code>{note}</dt><dd>{about}</dd>"


def _fields(heading: str, body: dict[str, Any], api: dict[str, Any]) -> str:
    reference = body.get("content", {}).get("application/json", {}).get("schema", {}).get("$ref")
    if not reference:
        return ""
    schema = api["components"]["schemas"][reference.rpartition("/")[2]]
    names, whole = escape(", ".join(schema["properties"])), escape(json.dumps(schema, indent=2))
    return f"<details><summary>{heading}: <code>{names}</code></summary><pre>{whole}</pre></details>"
