"""A regex for each string `format` of JSON Schema, OpenAPI, pydantic and zod.

Each allows only what the standard and pydantic both accept. llguidance's own are wider: they allow 2023-02-29.
"""

import re
import zoneinfo
from functools import cache

from orchestrator.requests.regex_lookaround import plain_pattern
from orchestrator.requests.schema_errors import WorkBudget

# zod gives any other format a `pattern` that says all there is to say about it.
STANDARD_FORMATS = frozenset(
    {"date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
)
MAX_LENGTHS = {"email": 254, "idn-email": 254, "hostname": 253, "idn-hostname": 253}
HTTP_URL_MAX_LENGTH = 2083  # all that tells pydantic's HttpUrl from its AnyUrl in a schema

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DURATION = f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_DURATION_TIME})?|{_DURATION_TIME}|#W)".replace("#", r"\d{1,6}")

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_HEXTET = f"{_HEX}{{1,4}}"
_IPV6_PREFIX = r"(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "(?:[A-Za-z0-9](?:-?[A-Za-z0-9]){0,30}|[A-Za-z0-9]{1,63})"
_MAILBOX = r"[\w%+'-](?:\.?[\w%+'-]){0,31}"
_PORT = r"(?::(?:[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_URI_CHAR = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_URI_PATH = f"(?:/{_URI_CHAR}*)*"
_URI_END = rf"(?:\?(?:{_URI_CHAR}|[/?])*)?(?:#(?:{_URI_CHAR}|[/?])*)?"
_HOST = rf"(?:(?:{_LABEL}\.)*[A-Za-z](?:-?[A-Za-z0-9]){{0,30}}|{_IPV4})"  # a last label of digits is read as IPv4
_AFTER_SCHEME = rf"://(?:[\w.~-]+(?::[\w.~-]+)?@)?{_HOST}{_PORT}{_URI_PATH}{_URI_END}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_COLOR_NAMES = "black|blue|brown|cyan|gold|gray|green|grey|magenta|navy|orange|pink|purple|red|silver|teal|white|yellow"
_JWT_HEADER = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9"  # {"alg":"HS256","typ":"JWT"}
_ANY_STRING = r"[\s\S]*"


def format_pattern(name: str, max_length: int | None = None) -> str | None:
    """None for an unknown format."""
    if name == "uri" and max_length == HTTP_URL_MAX_LENGTH:
        return f"^https?{_AFTER_SCHEME}$"
    body = _formats().get(name)
    return None if body is None else f"^(?:{body})$"


@cache
def _formats() -> dict[str, str]:
    top_level_domain = _other_than("arpa|invalid|local|localhost|onion|test", "[a-z]{2,}")
    email = rf"{_MAILBOX}@(?:{_LABEL}\.)+{top_level_domain}"
    hostname = rf"{_LABEL}(?:\.{_LABEL})*"
    scheme = _other_than("file", "[a-z][a-z0-9+]*")
    scheme_without_host = _other_than("file|ftp|https?|wss?", "[a-z][a-z0-9+]*")
    uri = (
        f"{scheme}{_AFTER_SCHEME}|file:///{_URI_CHAR}*{_URI_PATH}"
        f"|{scheme_without_host}:{_URI_CHAR}+{_URI_PATH}{_URI_END}"
    )
    uri_reference = rf"{uri}|/?[\w.~-]+{_URI_PATH}{_URI_END}|/?{_URI_END}"
    ipv6 = _ipv6()
    ipv6_interface = f"{ipv6}/{_IPV6_PREFIX}"
    path = r"[^\x00]+"
    return {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": _DURATION,
        "zoneinfo": "|".join(map(re.escape, sorted(zoneinfo.available_timezones() - {"localtime"} | {"UTC"}))),
        "email": email,
        "idn-email": email,
        "name-email": f"{email}|[A-Za-z]+(?: [A-Za-z]+)* <{email}>",
        "hostname": hostname,
        "idn-hostname": hostname,
        "uri": uri,
        "url": uri,
        "iri": uri,
        "multi-host-uri": scheme + _AFTER_SCHEME,
        "uri-reference": uri_reference,
        "iri-reference": uri_reference,
        "uri-template": rf"(?:{_URI_CHAR}|[/?#]|\{{\w+\}})*",
        "json-pointer": _POINTER,
        "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
        "ipv4": _IPV4,
        "ipv6": ipv6,
        "ipvanyaddress": f"{_IPV4}|{ipv6}",
        "ipv4interface": _IPV4_INTERFACE,
        "ipv6interface": ipv6_interface,
        "ipvanyinterface": f"{_IPV4_INTERFACE}|{ipv6_interface}",
        "ipv4network": _ipv4_network(),
        "ipv6network": _ipv6_network(),
        "ipvanynetwork": f"{_ipv4_network()}|{_ipv6_network()}",
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
        "path": path,
        "file-path": path,
        "directory-path": path,
        "binary": _ANY_STRING,
        "password": _ANY_STRING,
        "base64": _base64("+/"),
        "byte": _base64("+/"),
        "base64url": _base64("_-"),
        "jwt": rf"{_JWT_HEADER}\.[\w-]+\.[\w-]+",
        "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
        "decimal": r"-?\d+(?:\.\d+)?",
        "int32": r"-?(?:0|[1-9]\d{0,8})",
        "int64": r"-?(?:0|[1-9]\d{0,17})",
        "color": f"#(?:{_HEX}{{3}}){{1,2}}|{_COLOR_NAMES}",
        "regex": _regex(),
    }


def _other_than(words: str, allowed: str) -> str:
    return plain_pattern(rf"^(?!(?:{words})\Z){allowed}$", WorkBudget()).removeprefix("^").removesuffix("$")


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(last_digits: str) -> str:
    digit = f"[A-Za-z0-9{last_digits}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _hextets(least: int, most: int) -> str:
    if most == 0:
        return ""
    return f"(?:{_HEXTET}(?::{_HEXTET}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


def _ipv6() -> str:
    shortened = (f"{_hextets(count, count)}::{_hextets(0, 7 - count)}" for count in range(8))
    return f"(?:{_hextets(8, 8)}|{'|'.join(shortened)})"


def _ipv4_network() -> str:
    """No bit is set after the prefix."""
    networks = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        num_whole = (length - 1) // 8
        step = 1 << (-length % 8)
        last = _OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})"
        networks.append(rf"(?:{_OCTET}\.){{{num_whole}}}{last}(?:\.0){{{3 - num_whole}}}/{length}")
    return "|".join(networks)


def _ipv6_network() -> str:
    """The prefix covers every group that is written."""
    lengths = ["|".join(map(str, range(16 * count, 129))) for count in range(8)]
    return "|".join(f"{_hextets(count, count)}::/(?:{lengths[count]})" for count in range(8))


def _regex() -> str:
    """Regexes that every dialect can compile, with groups two deep."""
    escape = r"\\[dDwWsS.+*?()\[\]{}|^$\\/]"
    atom = rf"""[\w .,:;@#%=!<>'"/-]|{escape}|\[\^?(?:a-z|A-Z|a-f|A-F|[01]-9|[\w .,:@%+]|{escape})+\]"""
    quantifier = r"(?:[*+?]|\{\d{1,2},?\}|\{[01],[1-9]\d?\}|\{[2-9],[1-9]\d\})?"
    body = rf"(?:(?:{atom}){quantifier}|[|^$])*"
    for _ in range(2):
        body = rf"(?:(?:{atom}|\((?:\?:)?{body}\)){quantifier}|[|^$])*"
    return body
