"""The values of `format` that are known, each as a pattern."""

_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-{_MONTH_AND_DAY}|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
# pydantic writes these formats for times with no zone too, and a zone that was forced would be a guess.
_TIME = rf"({_CLOCK}:[0-5]\d|23:59:60)(\.\d{{1,9}})?([Zz]|[-+]{_CLOCK})?"
_SECONDS = r"\d+(\.\d+)?S"
_HOURS = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_LABEL = "[A-Za-z0-9]([-A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_WORD = "[-A-Za-z0-9!#$%&'*+/=?^_`{|}~]+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_HEX = "[0-9A-Fa-f]"
_IN_A_URI = rf"([-A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=]|%{_HEX}{{2}})"
_SCHEME = "[A-Za-z][-A-Za-z0-9+.]*:"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    ways = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        head = ":".join([group] * before) + "::"
        ways.append(head + f"(({group}:){{0,{6 - before}}}{group})?" * (before < 7))
        ways += [f"{head}({group}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
    return "|".join(ways)


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
    "email": rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*\.?",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": f"{_SCHEME}{_IN_A_URI}*",
    "uri-reference": f"{_IN_A_URI}*",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89ABab]") for version in range(1, 9)},
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _PATTERNS.items()}
ANY_TEXT = ("path", "file-path", "directory-path", "password", "binary")  # these rule nothing out
