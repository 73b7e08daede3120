"""The string formats that are enforced. Any other is an annotation, as the standard has it."""

_BUILT_IN = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ALIASES = {
    "url": "uri",
    "iri": "uri",
    "idn-email": "email",
    "idn-hostname": "hostname",
    "host-name": "hostname",
    "ip-address": "ipv4",
    "guid": "uuid",
}
_PLAIN = r"(?:[\w.~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2})"
_RELATIVE = (
    rf"(?:{_PLAIN}+|/{_PLAIN}+)?(?:/(?:{_PLAIN}|:)+)*/?(?:\?(?:{_PLAIN}|[:/?])*)?(?:#(?:{_PLAIN}|[:/?])*)?"
)
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_VARIABLE = r"\w+(?:\.\w+)*(?:\*|:[1-9]\d{0,2})?"
_EXPANSION = rf"\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}}"
_ESCAPE = r"\\[dDwWsSnrt.*+?^$(){}\[\]|/\\]"
_SET = rf"\[\^?(?:a-z|A-Z|0-9|a-f|A-F|[\w .,:;@#%/+*?!=]|{_ESCAPE})+-?\]"
_REPEAT = r"(?:(?:[*+?]|\{\d{1,3},?\}|\{[01],[1-9]\d{0,2}\})\??)?"
_ATOM = rf"[^\\*+?^$(){{}}\[\]|]|{_ESCAPE}|{_SET}"
_SIMPLE = rf"(?:(?:{_ATOM}){_REPEAT}|[|^$]|\\b)*"
_COLOURS = (
    "aqua|black|blue|fuchsia|gray|green|lime|maroon|navy|olive|orange|purple|red|silver|teal|white|yellow"
)
# Each matches only valid values, but not the rarest of them.
_PATTERNS = {
    "byte": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?",
    "color": f"#(?:[0-9A-Fa-f]{{3}}){{1,2}}|{_COLOURS}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
    "regex": rf"{_SIMPLE}(?:\((?:\?:)?{_SIMPLE}\){_REPEAT}{_SIMPLE})*",
    "uri-template": rf"(?:[\w.~!$&()*+,;=@:/?#-]|%[0-9A-Fa-f]{{2}}|{_EXPANSION})*",
}

# Each format as a schema in llguidance's keywords.
FORMATS: dict[str, dict[str, object]] = {
    **{name: {"format": name} for name in _BUILT_IN},
    **{name: {"format": other} for name, other in _ALIASES.items()},
    **{name: {"pattern": f"^(?:{pattern})$"} for name, pattern in _PATTERNS.items()},
    **{
        name: {"anyOf": [{"format": "uri"}, {"pattern": f"^{_RELATIVE}$"}]}
        for name in ("uri-reference", "iri-reference")
    },
}
