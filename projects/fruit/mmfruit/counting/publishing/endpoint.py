"""The URL of a receiver. No message repeats a URL as it was given, since it may hold a password."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from mmfruit.counting.publishing.register_map import REGISTER_COUNT
from mmfruit.errors import InputError

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "modbus": 502}
_MQTT_SYNTAX = "mqtt[s]://[USER:PASSWORD@]HOST[:PORT]/TOPIC"
_MODBUS_SYNTAX = "modbus://HOST[:PORT][?unit=N&address=N]"
_SYNTAX_MESSAGE = f"expected {_MQTT_SYNTAX} or {_MODBUS_SYNTAX}, with any / ? # @ [ ] in a password percent-encoded"
# The highest value of each query parameter of a Modbus URL.
_MODBUS_PARAMETER_LIMITS = {"unit": 255, "address": 2**16 - REGISTER_COUNT}


@dataclass(frozen=True)
class Endpoint:
    """Where events are sent.

    Args:
        name: The URL without its credentials, for messages.
        scheme: "mqtt", "mqtts" or "modbus".
        host: The host's name or IP address.
        port: The TCP port.
        topic: For MQTT, the events' topic.
        username: For MQTT, if the broker needs one.
        password: For MQTT, if the broker needs one.
        unit: For Modbus, the unit identifier.
        address: For Modbus, the address of the first holding register.
    """

    name: str
    scheme: str
    host: str
    port: int
    topic: str = ""
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    unit: int = 1
    address: int = 0


def parse_endpoints(urls: Sequence[str]) -> list[Endpoint]:
    """Parse the `urls` of `--publish`. Raise `InputError`, which names a URL by its position, if one is invalid."""
    endpoints: list[Endpoint] = []
    for number, url in enumerate(urls, 1):
        source = f"publish URL {number}"
        endpoint = _parse_endpoint(url.strip(), source)
        if any(endpoint.name == other.name for other in endpoints):
            raise InputError(source, f"repeats {endpoint.name}, which would get each event twice")
        endpoints.append(endpoint)
    return endpoints


def _parse_endpoint(url: str, source: str) -> Endpoint:
    try:
        parts = urlsplit(url)
        port = parts.port
        # Raises for a name that cannot be resolved in any DNS.
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise InputError(source, _SYNTAX_MESSAGE) from None
    # An unescaped "/" in a password would make a host and a topic of the credentials.
    is_ambiguous = url.count("@") > parts.netloc.count("@") or "#" in url
    if is_ambiguous or parts.scheme not in _DEFAULT_PORTS or not parts.hostname or port == 0:
        raise InputError(source, _SYNTAX_MESSAGE)
    parse_parts = _parse_modbus_parts if parts.scheme == "modbus" else _parse_mqtt_parts
    name = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    endpoint = Endpoint(name, parts.scheme, parts.hostname, port or _DEFAULT_PORTS[parts.scheme])
    return parse_parts(parts, endpoint, source)


def _parse_mqtt_parts(parts: SplitResult, endpoint: Endpoint, source: str) -> Endpoint:
    topic = unquote(parts.path.removeprefix("/"))
    if not topic or parts.query:
        raise InputError(source, f"expected {_MQTT_SYNTAX}")
    if "+" in topic or "#" in topic or not topic.isprintable() or topic.startswith("$"):
        raise InputError(source, "expected a topic of printable characters, without a wildcard or a leading $")
    username = parts.username and unquote(parts.username)
    password = parts.password and unquote(parts.password)
    return replace(endpoint, topic=topic, username=username, password=password)


def _parse_modbus_parts(parts: SplitResult, endpoint: Endpoint, source: str) -> Endpoint:
    parameters = dict(parse_qsl(parts.query, keep_blank_values=True))
    has_unknown_parameter = bool(parameters.keys() - _MODBUS_PARAMETER_LIMITS.keys())
    if "@" in parts.netloc or parts.path.strip("/") or has_unknown_parameter:
        raise InputError(source, f"expected {_MODBUS_SYNTAX}")
    for name, value in parameters.items():
        if not value.isdecimal() or int(value) > _MODBUS_PARAMETER_LIMITS[name]:
            raise InputError(source, f"expected `{name}` from 0 to {_MODBUS_PARAMETER_LIMITS[name]}")
    unit = int(parameters.get("unit", endpoint.unit))
    return replace(endpoint, unit=unit, address=int(parameters.get("address", endpoint.address)))
