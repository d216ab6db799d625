"""A regex for each string `format` of JSON Schema, OpenAPI, pydantic and zod.

Each allows what validators accept. llguidance's own are wider: they allow 2023-02-29. But a model
that is kept from copying a value writes a different one. So where no regex can check a part, as
with punycode, allowing real values comes before banning invalid ones.
"""

import re
import zoneinfo
from functools import cache

from orchestrator.inputs.structured_outputs.regex_lookaround import (
    find_matching_shape,
    to_plain_pattern,
)
from orchestrator.inputs.structured_outputs.schema_errors import WorkBudget

# zod gives any other format a `pattern` that says all there is to say about it.
STANDARD_FORMATS = frozenset(
    {"date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
)
MAX_LENGTHS = {"email": 254, "idn-email": 254, "hostname": 253, "idn-hostname": 253}
HTTP_URL_MAX_LENGTH = 2083  # in a schema, only this tells pydantic's HttpUrl from its AnyUrl

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MONTH_AND_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_LOCAL_TIME = (
    rf"{_HOUR_AND_MINUTE}(?::[0-5]\d(?:\.\d+)?)?(?:Z|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?"
)
_SECONDS = r"\d{1,8}(?:\.\d{1,9})?S"
_COUNT = r"\d{1,6}"
_DURATION_TIME = f"T(?:{_COUNT}H(?:{_COUNT}M)?(?:{_SECONDS})?|{_COUNT}M(?:{_SECONDS})?|{_SECONDS})"
_DURATION_DATE = f"(?:{_COUNT}Y(?:{_COUNT}M)?(?:{_COUNT}D)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"
_DURATION = f"-?P(?:{_DURATION_DATE}(?:{_DURATION_TIME})?|{_DURATION_TIME}|{_COUNT}W)"

# A shape is a sample value in which 1 stands for any digit.
_SECONDS_SHAPES = [":11", *(":11." + "1" * count for count in range(1, 10))]
_ZONED_SHAPES = [
    f"11:11{seconds}{zone}" for seconds in _SECONDS_SHAPES for zone in ("Z", "+11:11", "-11:11")
]
_LOCAL_SHAPES = [
    f"11:11{seconds}{zone}" for seconds in ("", *_SECONDS_SHAPES) for zone in ("", "Z", "+11:11")
]
# A `pattern` overrides these formats where they disagree. Each has a regex for every shape that its
# values can have, with the standard shapes first.
_TIME_REGEXES_BY_SHAPE = {
    "date": {"1111-11-11": _DATE},
    "time": {
        shape: _TIME if shape in _ZONED_SHAPES else _LOCAL_TIME
        for shape in _ZONED_SHAPES + _LOCAL_SHAPES
    },
}
_TIME_REGEXES_BY_SHAPE["date-time"] = {
    f"1111-11-11T{shape}": f"{_DATE}T{time}"
    for shape, time in _TIME_REGEXES_BY_SHAPE["time"].items()
}
TIME_FORMATS = frozenset(_TIME_REGEXES_BY_SHAPE)

_HEX = "[0-9a-fA-F]"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_HEXTET = f"{_HEX}{{1,4}}"
_IPV6_PREFIX = r"(?:12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ALNUM = "[A-Za-z0-9]"
_LDH = "[A-Za-z0-9-]"  # a letter, digit or hyphen
# IDNA, by which email addresses are checked, reserves `--` as the third and fourth characters for
# punycode.
_IDNA_LABEL = (
    f"(?:{_ALNUM}(?:{_LDH}{{0,2}}{_ALNUM})?"
    f"|(?:{_ALNUM}{_LDH}(?:{_ALNUM}{_LDH}|-{_ALNUM})|xn--){_LDH}{{0,58}}{_ALNUM})"
)
_LETTERS = "ß-öø-ÿа-я一-龥"  # beyond ASCII, and valid in a domain
# A label with such letters is kept short, since it grows when it is converted to punycode.
_INTERNATIONAL_LABEL = f"(?:{_IDNA_LABEL}|[a-z0-9{_LETTERS}](?:-?[a-z0-9{_LETTERS}]){{0,14}})"
_ATOM = r"\w!#$%&'*+/=?^`{|}~"
# This is used beside a `pattern`, with which the full regex, which counts characters, would be too
# complex.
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
# The last label begins with a letter, since one of digits is read as IPv4.
_HOST_NAME = r"(?:\w(?:[\w-]{0,61}\w)?\.)*[A-Za-z](?:[\w-]{0,61}\w)?\.?"
_SCHEME = "[a-z][a-z0-9+.-]*"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_COLOR_NAMES = (
    "black|blue|brown|cyan|gold|gray|green|grey|magenta|navy|orange|pink|purple|red|silver|teal"
    "|white|yellow"
)
_ANY_STRING = r"[\s\S]*"
# These are the only pairs of standard formats that one string can have.
_OVERLAPS = [
    {"ipv6", "uri"},
    *({"hostname", name} for name in ("date", "duration", "ipv4", "uuid")),
]


def format_pattern(name: str, max_length: int | None = None) -> str | None:
    """Returns the anchored regex for a format, or None if the format is unknown."""
    if name == "uri" and max_length == HTTP_URL_MAX_LENGTH:
        return f"^https?://(?:{_USER})?{_host()}{_path_onwards(_HTTP_URL_CHAR)}$"
    body = _format_regexes().get(name)
    return None if body is None else f"^(?:{body})$"


def time_patterns(name: str, pattern: str, budget: WorkBudget) -> list[str]:
    """Returns the regexes that enforce a date or time format beside a `pattern`.

    The pattern wins where the two disagree, as when it has no time zone.
    """
    regexes = _TIME_REGEXES_BY_SHAPE[name]
    shape = find_matching_shape(pattern, list(regexes), budget)
    return [] if shape is None else [f"^(?:{regexes[shape]})$"]


def email_patterns(pattern: str, has_max_length: bool) -> list[str]:
    """Returns the regexes for an email address that has a `pattern`, in place of that pattern.

    llguidance can count characters along only one such regex.
    """
    if pattern == _ZOD_EMAIL:
        return [_ZOD_EMAIL_WITHOUT_LOOK_AHEAD]
    return [pattern] if has_max_length and "@" in pattern else [pattern, _UNCOUNTED_EMAIL]


def lacks_a_format(value: object, names: list[str]) -> bool:
    """Returns whether `value` is a string that fails one of the standard formats in `names`."""
    patterns = [_format_regexes()[name] for name in names if name in STANDARD_FORMATS]
    if not isinstance(value, str):
        return False
    return any(not re.fullmatch(pattern, value, re.IGNORECASE) for pattern in patterns)


def are_formats_disjoint(firsts: list[str], seconds: list[str]) -> bool:
    """Returns whether it is certain that no string has all the formats of both lists."""
    pairs = (
        {first, second}
        for first in STANDARD_FORMATS & set(firsts)
        for second in STANDARD_FORMATS & set(seconds)
    )
    return any(len(pair) == 2 and pair not in _OVERLAPS for pair in pairs)


@cache
def _format_regexes() -> dict[str, str]:
    """Builds the unanchored regex of every known format, by the format's name."""
    email = _email(_ATOM, _IDNA_LABEL)
    name_word = "[A-Za-zÀ-ÖØ-öø-ÿ'-]+"
    uri = _uri(_URI_CHAR)
    iri = _uri(_IRI_CHAR)
    ipv6 = _ipv6()
    ipv6_interface = f"{ipv6}/{_IPV6_PREFIX}"
    path = r"[^\x00]+"
    time_zones = sorted(zoneinfo.available_timezones() - {"localtime"} | {"UTC"})
    return {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": _DURATION,
        "zoneinfo": "|".join(map(re.escape, time_zones)),
        "email": email,
        "idn-email": _email(_ATOM + _LETTERS, _INTERNATIONAL_LABEL),
        "name-email": f"{email}|{name_word}(?: {name_word})* <{email}>",
        "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
        "idn-hostname": rf"{_INTERNATIONAL_LABEL}(?:\.{_INTERNATIONAL_LABEL})*",
        "uri": uri,
        "url": iri,
        "iri": iri,
        "multi-host-uri": (
            f"{_scheme_except('file')}://(?:{_USER})?{_host()}(?:,{_host()})*"
            f"{_path_onwards(_URI_CHAR)}"
        ),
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
        "int32": f"-?(?:{_integers_up_to(2**31 - 1)})",
        "int64": f"-?(?:{_integers_up_to(2**63 - 1)})",
        "color": (
            f"#(?:{_HEX}{{3,4}}|{_HEX}{{6}}|{_HEX}{{8}})"
            rf"|rgb\({_OCTET}(?:, ?{_OCTET}){{2}}\)"
            f"|{_COLOR_NAMES}"
        ),
        "regex": _portable_regexes(),
    }


def _other_than(words: str, allowed: str) -> str:
    """Returns a regex without look-around for what `allowed` matches, except for `words`."""
    pattern = to_plain_pattern(rf"^(?!(?:{words})\Z){allowed}$", WorkBudget())
    return pattern.removeprefix("^").removesuffix("$")


def _email(characters: str, label: str) -> str:
    """Returns a regex for email addresses, from the mailbox's characters and a domain's label.

    A regex cannot both count to 64 and forbid `..`, so the mailbox is counted in pairs of
    characters. A dot may take up a pair.
    """
    mailbox = f"[{characters}-](?:[.{characters}-]?[{characters}-]){{0,31}}[{characters}-]?"
    short_domain = _other_than("(?i:arpa|invalid|local|localhost|onion|test)", "[A-Za-z]{2,9}")
    top_domain = f"{short_domain}|[A-Za-z]{{10,63}}|xn--[a-z0-9-]{{0,58}}[a-z]"
    return rf"{mailbox}@(?:{label}\.)+(?:{top_domain})"


@cache
def _scheme_except(words: str) -> str:
    return _other_than(words, _SCHEME)


def _host() -> str:
    return rf"(?:{_HOST_NAME}|{_IPV4}|\[{_ipv6()}\]){_PORT}"


def _path_onwards(character: str) -> str:
    """Returns a regex for a URI's path, query and fragment, each of which may be missing."""
    return f"(?:[/?](?:{character}|[/?])*)?(?:#(?:{character}|[/?])*)?"


def _uri(character: str) -> str:
    with_host = f"{_scheme_except('file')}://(?:{_USER})?{_host()}"
    without_host = f"{_scheme_except('file|ftp|https?|wss?')}:(?:///|/)?{character}+"
    file_uri = f"file://(?:{_HOST_NAME})?/{character}*"
    return f"(?:{with_host}|{without_host}|{file_uri}){_path_onwards(character)}"


def _relative_reference(character: str) -> str:
    """Returns a regex for a relative URI. Two slashes at its start must be followed by a host."""
    first_segment = rf"(?:[\w.~!$&'()*+,;=@-]|%{_HEX}{{2}})+"
    starts = f"//(?:{_USER})?{_host()}|/{character}+|{first_segment}"
    without_segments = rf"/?(?:\?(?:{character}|[/?])*)?(?:#(?:{character}|[/?])*)?"
    return f"(?:{starts}){_path_onwards(character)}|{without_segments}"


def _integers_up_to(largest: int) -> str:
    """Returns a regex for the whole numbers from 0 to `largest`."""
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


def _hextets(min_count: int, max_count: int) -> str:
    if max_count == 0:
        return ""
    hextets = f"(?:{_HEXTET}(?::{_HEXTET}){{{max(min_count - 1, 0)},{max_count - 1}}})"
    return hextets if min_count else f"{hextets}?"


def _ipv6() -> str:
    shortened = (f"{_hextets(count, count)}::{_hextets(0, 7 - count)}" for count in range(8))
    return f"(?:{_hextets(8, 8)}|{'|'.join(shortened)}|::(?:[fF]{{4}}:)?{_IPV4})"


def _ipv4_network() -> str:
    """Returns a regex for IPv4 networks, in which no bit is set after the prefix."""
    networks = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        num_whole = (length - 1) // 8
        step = 1 << (-length % 8)
        last = _OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})"
        networks.append(rf"(?:{_OCTET}\.){{{num_whole}}}{last}(?:\.0){{{3 - num_whole}}}/{length}")
    return "|".join(networks)


def _ipv6_network() -> str:
    """Returns a regex for IPv6 networks.

    The prefix covers every group that is written, or ends within the last of up to four, as in
    fe80::/10.
    """
    lengths = ["|".join(map(str, range(16 * count, 129))) for count in range(8)]
    networks = [f"{_hextets(count, count)}::/(?:{lengths[count]})" for count in range(8)]
    for count in range(4):
        endings = "|".join(
            f"{_hextet_with_leading(bits)}::/{16 * count + bits}" for bits in range(1, 16)
        )
        networks.append(f"(?:{_HEXTET}:){{{count}}}(?:{endings})")
    return "|".join(networks)


def _hextet_with_leading(num_bits: int) -> str:
    """Returns a regex for four hex digits in which only the first `num_bits` bits may be set."""
    num_whole = (num_bits - 1) // 4
    last = "0123456789abcdef"[:: 1 << (-num_bits % 4)]
    return f"{_HEX}{{{num_whole}}}[{last}]{'0' * (3 - num_whole)}"


def _portable_regexes() -> str:
    """Returns a regex for the regexes that every dialect can compile, with groups two deep."""
    escape = r"\\[dDwWsS.+*?()\[\]{}|^$\\/]"
    literal = r"""[\w .,:;@#%=!<>'"/-]"""
    char_class = rf"\[\^?(?:a-z|A-Z|a-f|A-F|[01]-9|[\w .,:@%+]|{escape})+-?\]"
    atom = f"{literal}|{escape}|{char_class}"
    one_digit_ranges = "|".join(f"{low},[{low}-9]" for low in range(1, 10))
    quantifier = rf"(?:[*+?]\??|\{{(?:\d{{1,3}},?|0,[1-9]|{one_digit_ranges}|\d,[1-9]\d\d?)\}})?"
    body = rf"(?:(?:{atom}){quantifier}|[|^$]|\\b)*"
    for _ in range(2):
        body = rf"(?:(?:{atom}|\((?:\?:)?{body}\)){quantifier}|[|^$]|\\b)*"
    return body
