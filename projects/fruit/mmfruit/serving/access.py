"""Which requests are admitted: the token, the Host header, and the origin of a write."""

import hmac
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

# The methods that change nothing.
_SAFE_METHODS = frozenset({"GET", "HEAD"})


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, a name or an IP address, means this machine without asking a DNS server."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def validate_access(request: Request, token: str | None) -> None:
    """Raise `HTTPException` unless `request` is admitted.

    Args:
        request: The request. Its body is not read.
        token: The bearer token that it must have. Without one, it must be addressed to a loopback host.
    """
    if token:
        _validate_token(request.headers, token)
    else:
        validate_host(request.headers)
    if request.method not in _SAFE_METHODS and _is_cross_origin(request.headers):
        raise HTTPException(403, f"{request.method} from a page of another origin is refused")


def validate_host(headers: Headers) -> None:
    """Raise `HTTPException` unless the Host in `headers` is loopback. Any other name may be a DNS rebinding."""
    authority = headers.get("host", "").lower()
    host = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    if not is_loopback_host(host):
        raise HTTPException(403, "Host: expected localhost or a loopback address; other names need --token")


def _validate_token(headers: Headers, token: str) -> None:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.strip().encode(), token.encode()):
        detail = "expected the header `Authorization: Bearer TOKEN`, with the server's token"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site only to HTTPS and loopback, and Origin with each write. Programs send neither."""
    if fetch_site := headers.get("sec-fetch-site"):
        return fetch_site not in {"same-origin", "none"}
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()
