"""A regex for each string `format` of JSON Schema, OpenAPI, pydantic and zod.

Each allows what validators accept. llguidance's own are wider: they allow 2023-02-29. But a model that copies a
forbidden value writes another one, so where no regex can check a part, as with punycode, real values come first.
"""

import re
import zoneinfo
from functools import cache

from orchestrator.inputs.structured_outputs.regex_lookaround import (
    first_shape_matching,
    plain_pattern,
)
from orchestrator.inputs.structured_outputs.schema_errors import WorkBudget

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
_LOCAL_TIME = (
    rf"{_HOUR_AND_MINUTE}(?::[0-5]\d(?:\.\d+)?)?(?:Z|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?"
)
_SECONDS = r"\d{1,8}(?:\.\d{1,9})?S"
_DURATION_TIME = f"T(?:#H(?:#M)?(?:{_SECONDS})?|#M(?:{_SECONDS})?|{_SECONDS})"
_DURATION_DATE = "(?:#Y(?:#M)?(?:#D)?|#M(?:#D)?|#D)"
_DURATION = f"-?P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|#W)".replace(
    "#", r"\d{1,6}"
)
_SECONDS_SHAPES = [":11", *(":11." + "1" * count for count in range(1, 10))]
_ZONED_SHAPES = [
    f"11:11{seconds}{zone}" for seconds in _SECONDS_SHAPES for zone in ("Z", "+11:11", "-11:11")
]
_LOCAL_SHAPES = [
    f"11:11{seconds}{zone}" for seconds in ("", *_SECONDS_SHAPES) for zone in ("", "Z", "+11:11")
]
# For a format that gives way to a `pattern`: a regex for each shape that its values can have, the standard ones first.
_SPELLINGS = {
    "date": {"1111-11-11": _DATE},
    "time": {
        shape: _TIME if shape in _ZONED_SHAPES else _LOCAL_TIME
        for shape in _ZONED_SHAPES + _LOCAL_SHAPES
    },
}
_SPELLINGS["date-time"] = {
    f"1111-11-11T{shape}": f"{_DATE}T{time}" for shape, time in _SPELLINGS["time"].items()
}
TIME_FORMATS = frozenset(_SPELLINGS)

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_HEXTET = f"{_HEX}{{1,4}}"
_IPV6_PREFIX = r"(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
# IDNA, by which email addresses are checked, keeps a third and fourth character of `--` for punycode.
_IDNA_LABEL = "(?:#(?:%{0,2}#)?|(?:#%(?:#%|-#)|xn--)%{0,58}#)".replace("#", "[A-Za-z0-9]").replace(
    "%", "[A-Za-z0-9-]"
)
_LETTERS = "ß-öø-ÿа-я一-龥"  # beyond ASCII, and valid in a domain
# short, since punycode grows
_WORLD_LABEL = f"(?:{_IDNA_LABEL}|[a-z0-9{_LETTERS}](?:-?[a-z0-9{_LETTERS}]){{0,14}})"
_ATOM = r"\w!#$%&'*+/=?^`{|}~"
# For use beside a pattern. The full regex counts characters, and the two together would be too complex.
_UNCOUNTED_EMAIL = (
    rf"^[{_ATOM}-]+(?:\.[{_ATOM}-]+)*@(?:[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*\.)+[A-Za-z]{{2,}}$"
)
_ZOD_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _ZOD_DOMAIN
_ZOD_EMAIL_WITHOUT_LOOK_AHEAD = (
    r"^(?:[A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]" + _ZOD_DOMAIN
)
_PORT = r"(?::(?:[1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_URI_CHAR = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_IRI_CHAR = rf"(?:{_URI_CHAR}|[¡-\uD7FF])"
_HTTP_URL_CHAR = rf"(?:{_IRI_CHAR}|[\[\]|])"  # pydantic takes what a browser takes
_USER = rf"(?:[\w.~!$&'()*+,;=:-]|%{_HEX}{{2}})+@"
# a last label of digits is read as IPv4
_HOST_NAME = r"(?:\w(?:[\w-]{0,61}\w)?\.)*[A-Za-z](?:[\w-]{0,61}\w)?\.?"
_SCHEME = "[a-z][a-z0-9+.-]*"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_COLOR_NAMES = "black|blue|brown|cyan|gold|gray|green|grey|magenta|navy|orange|pink|purple|red|silver|teal|white|yellow"
_ANY_STRING = r"[\s\S]*"
# The only pairs of standard formats that one string can have.
_OVERLAPS = [
    {"ipv6", "uri"},
    *({"hostname", name} for name in ("date", "duration", "ipv4", "uuid")),
]


def format_pattern(name: str, max_length: int | None = None) -> str | None:
    """None for an unknown format."""
    if name == "uri" and max_length == HTTP_URL_MAX_LENGTH:
        return f"^https?://(?:{_USER})?{_host()}{_path_onwards(_HTTP_URL_CHAR)}$"
    body = _formats().get(name)
    return None if body is None else f"^(?:{body})$"


def time_patterns(name: str, pattern: str, budget: WorkBudget) -> list[str]:
    """What is enforced of a date's or time's format beside a pattern. The pattern wins, as where it has no zone."""
    spellings = _SPELLINGS[name]
    shape = first_shape_matching(pattern, list(spellings), budget)
    return [] if shape is None else [f"^(?:{spellings[shape]})$"]


def email_patterns(pattern: str, has_max_length: bool) -> list[str]:
    """What is enforced of an email address that has a pattern. llguidance can count along only one such regex."""
    if pattern == _ZOD_EMAIL:
        return [_ZOD_EMAIL_WITHOUT_LOOK_AHEAD]
    return [pattern] if has_max_length and "@" in pattern else [pattern, _UNCOUNTED_EMAIL]


def lacks_a_format(value: object, names: list[str]) -> bool:
    """Whether this is a string that does not have one of the standard formats among `names`."""
    patterns = [_formats()[name] for name in names if name in STANDARD_FORMATS]
    return isinstance(value, str) and any(
        not re.fullmatch(each, value, re.IGNORECASE) for each in patterns
    )


def are_formats_apart(firsts: list[str], seconds: list[str]) -> bool:
    """Whether no string has all the formats of both lists."""
    pairs = (
        {first, second}
        for first in STANDARD_FORMATS & set(firsts)
        for second in STANDARD_FORMATS & set(seconds)
    )
    return any(len(pair) == 2 and pair not in _OVERLAPS for pair in pairs)


@cache
def _formats() -> dict[str, str]:
    email = _email(_ATOM, _IDNA_LABEL)
    name_word = "[A-Za-zÀ-ÖØ-öø-ÿ'-]+"
    uri = _uri(_URI_CHAR)
    iri = _uri(_IRI_CHAR)
    ipv6 = _ipv6()
    ipv6_interface = f"{ipv6}/{_IPV6_PREFIX}"
    path = r"[^\x00]+"
    return {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": _DURATION,
        "zoneinfo": "|".join(
            map(re.escape, sorted(zoneinfo.available_timezones() - {"localtime"} | {"UTC"}))
        ),
        "email": email,
        "idn-email": _email(_ATOM + _LETTERS, _WORLD_LABEL),
        "name-email": f"{email}|{name_word}(?: {name_word})* <{email}>",
        "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
        "idn-hostname": rf"{_WORLD_LABEL}(?:\.{_WORLD_LABEL})*",
        "uri": uri,
        "url": iri,
        "iri": iri,
        "multi-host-uri": f"{_scheme_but('file')}://(?:{_USER})?{_host()}(?:,{_host()})*{_path_onwards(_URI_CHAR)}",
        "uri-reference": f"{uri}|{_relative_reference(_URI_CHAR)}",
        "iri-reference": f"{iri}|{_relative_reference(_IRI_CHAR)}",
        "uri-template": rf"(?:{_URI_CHAR}|[/?#]|\{{[+#./;?&]?\w+\*?(?:,\w+\*?)*\}})*",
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
        "jwt": r"eyJ[\w-]+\.[\w-]+\.[\w-]+",
        "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
        "decimal": r"-?\d+(?:\.\d+)?",
        "int32": f"-?(?:{_up_to(2**31 - 1)})",
        "int64": f"-?(?:{_up_to(2**63 - 1)})",
        "color": rf"#(?:{_HEX}{{3,4}}|{_HEX}{{6}}|{_HEX}{{8}})|rgb\({_OCTET}(?:, ?{_OCTET}){{2}}\)|{_COLOR_NAMES}",
        "regex": _regex(),
    }


def _other_than(words: str, allowed: str) -> str:
    return (
        plain_pattern(rf"^(?!(?:{words})\Z){allowed}$", WorkBudget())
        .removeprefix("^")
        .removesuffix("$")
    )


def _email(characters: str, label: str) -> str:
    """A regex cannot both count to 64 and forbid `..`, so the mailbox is counted in pairs. A dot may take a pair."""
    mailbox = f"[{characters}-](?:[.{characters}-]?[{characters}-]){{0,31}}[{characters}-]?"
    short_domain = _other_than("(?i:arpa|invalid|local|localhost|onion|test)", "[A-Za-z]{2,9}")
    return (
        rf"{mailbox}@(?:{label}\.)+(?:{short_domain}|[A-Za-z]{{10,63}}|xn--[a-z0-9-]{{0,58}}[a-z])"
    )


@cache
def _scheme_but(words: str) -> str:
    return _other_than(words, _SCHEME)


def _host() -> str:
    return rf"(?:{_HOST_NAME}|{_IPV4}|\[{_ipv6()}\]){_PORT}"


def _path_onwards(character: str) -> str:
    """The path, query and fragment. Each may be missing."""
    return f"(?:[/?](?:{character}|[/?])*)?(?:#(?:{character}|[/?])*)?"


def _uri(character: str) -> str:
    with_host = f"{_scheme_but('file')}://(?:{_USER})?{_host()}"
    without_host = f"{_scheme_but('file|ftp|https?|wss?')}:(?:///|/)?{character}+"
    return f"(?:{with_host}|{without_host}|file://(?:{_HOST_NAME})?/{character}*){_path_onwards(character)}"


def _relative_reference(character: str) -> str:
    """Two slashes at its start must be followed by a host."""
    first_segment = rf"(?:[\w.~!$&'()*+,;=@-]|%{_HEX}{{2}})+"
    starts = f"//(?:{_USER})?{_host()}|/{character}+|{first_segment}"
    return f"(?:{starts}){_path_onwards(character)}|/?(?:\\?(?:{character}|[/?])*)?(?:#(?:{character}|[/?])*)?"


def _up_to(largest: int) -> str:
    """The whole numbers from 0 to this one."""
    digits = str(largest)
    cases = ["0", rf"[1-9]\d{{0,{len(digits) - 2}}}", digits]
    for index, digit in enumerate(map(int, digits)):
        lowest = 0 if index else 1
        if digit > lowest:
            cases.append(rf"{digits[:index]}[{lowest}-{digit - 1}]\d{{{len(digits) - index - 1}}}")
    return "|".join(cases)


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
    return f"(?:{_hextets(8, 8)}|{'|'.join(shortened)}|::(?:[fF]{{4}}:)?{_IPV4})"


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
    """The prefix covers every group that is written, or ends within the last of up to four, as in fe80::/10."""
    lengths = ["|".join(map(str, range(16 * count, 129))) for count in range(8)]
    networks = [f"{_hextets(count, count)}::/(?:{lengths[count]})" for count in range(8)]
    for count in range(4):
        endings = "|".join(
            f"{_hextet_with_leading(bits)}::/{16 * count + bits}" for bits in range(1, 16)
        )
        networks.append(f"(?:{_HEXTET}:){{{count}}}(?:{endings})")
    return "|".join(networks)


def _hextet_with_leading(num_bits: int) -> str:
    """Four digits in which no later bit is set."""
    num_whole = (num_bits - 1) // 4
    last = "0123456789abcdef"[:: 1 << (-num_bits % 4)]
    return f"{_HEX}{{{num_whole}}}[{last}]{'0' * (3 - num_whole)}"


def _regex() -> str:
    """Regexes that every dialect can compile, with groups two deep."""
    escape = r"\\[dDwWsS.+*?()\[\]{}|^$\\/]"
    atom = rf"""[\w .,:;@#%=!<>'"/-]|{escape}|\[\^?(?:a-z|A-Z|a-f|A-F|[01]-9|[\w .,:@%+]|{escape})+-?\]"""
    one_digit_ranges = "|".join(f"{low},[{low}-9]" for low in range(1, 10))
    quantifier = rf"(?:[*+?]\??|\{{(?:\d{{1,3}},?|0,[1-9]|{one_digit_ranges}|\d,[1-9]\d\d?)\}})?"
    body = rf"(?:(?:{atom}){quantifier}|[|^$]|\\b)*"
    for _ in range(2):
        body = rf"(?:(?:{atom}|\((?:\?:)?{body}\)){quantifier}|[|^$]|\\b)*"
    return body
