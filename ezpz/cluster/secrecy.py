"""Decides what is a secret, for all that ezpz prints, records, sends or packs.

A secret is whatever has a secret's name, a URL's password, and any copy of such a value.
"""

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

HIDDEN = "(hidden)"
ALLOWING_COMMENT = "allowlist secret"

# Shorter values, such as 1 or true, would be found everywhere.
_SHORTEST = 8
_SHORTEST_NUMBER = 100_000

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN = re.compile(
    r"secrets?( |$)|passw(or)?d|passphrase|(api|access|private) ?key"
    r"|(^| )(hf|hub|github|gh|gitlab|access|auth|api|bearer) ?token( |$)"
)
_LAST_WORDS = re.compile(r"\w*token|key|pass|pat|credentials?|auth|authorization|cookie")
# Training has tokens, keys and passes of its own.
_ORDINARY = re.compile(
    r"(^| )((tik|pad|eos|bos|unk|eo[dlt]|mask|sep|cls|class|start|end|stop|special|blank|null"
    r"|per|by|first|last|next|new|max|min|num|n|image|video|audio|placeholder|prefix|suffix) ?token"
    r"|(public|text|labels?|inputs?|outputs?|image|target|sort|metric|cache|jsonl?|content|prompt"
    r"|answer|response|question|query|data|column|group|primary|stage|loss|reward|x|y|state|index"
    r"|features?|obs|mask|caption|monitor|split|batch|dict|p?rng|by|per) key"
    r"|(forward|backward|first|second|single|one|two|multi|per|low|high|band|num|n) pass"
    r"|secrets? (len|length|size|dim|bits|rate|prob|weight))$"
)
# No list of such names is complete, so a doubtful name with words for its value is ordinary too.
_SURE_NAME = re.compile(
    r"^\w+$|(^| )(wandb|wb|openai|anthropic|comet|neptune|mlflow|aws) |pat$|credential"
)
_PLAIN_VALUE = re.compile(
    r"(?!.*(secret|token|pass|key))[a-z]{1,12}([_./-][a-z]{1,12})*|-?\d{1,5}(\.\d+)?(e-?\d+)?"
)
_NEAR_WORD = r"\w*(key|token|secret|pass|credential|auth)s?\b"
_NO_VALUE = re.compile(
    r"(?i:true|false|none|null|yes|no|[01]|)|\$[A-Z_][A-Z0-9_]*|\$[{(].*|\(hidden\)", re.DOTALL
)
_FILE_NAME = re.compile(r"[~.]{0,2}/.*|.*\.(json|ya?ml|toml|txt|pem|key|env|ini|cfg)")
_SECRET_FILE = re.compile(
    r"\.env(\.(?!example|sample|template|dist)\S+)?|\.envrc|[._]netrc|\.pypirc|\.pgpass"
    r"|\.git-credentials|id_(rsa|dsa|ecdsa|ed25519)|\.?(secrets?|credentials)(\.(ya?ml|json|toml))?"
    r"|.*\.(p12|pfx|keytab)"
)

# A password may hold / and @, so it runs to the last @. A port is no password.
_URL_PASSWORD = (
    r"(?<=://)(?!git@|(?:localhost|[\w-]+\.[\w.-]+):\d+[/\s])"
    r"""(?:[^/@\s:"']{0,200}:[^\s"']{1,300}|[^/@\s:"']{1,300})(?=@(?!sha256:))"""
)
_NAME_AND_SIGN = (
    r"(?<![\w.-])(?:(?P<option>--?[A-Za-z][\w.-]{1,99})[ \t]+(?![-=])"
    r"""|(?P<name>[\w.-]{1,100})(?P<sign>["']?\]?(?:: ?str)?[ \t]*:?=(?!=)[ \t]*"""
    r"""|["']:[ \t]*|:[ \t]+)|(?<=[{,])(?P<key>[\w.-]{1,100}):)(?:(?:Bearer|Basic) )?"""
)
# As in getenv("KEY", "..."), ${KEY:-...}, `ENV KEY ...`, or a notebook's escaped quotes.
_NAME_NEAR_NOISE = (
    r"(?<![\w.-])(?P<name>[\w.-]{3,100})"
    r"""(?=(?P<gap>(?:[\\"' \t:,=\]-]|default|type=str|Bearer){1,25})"""
    r"(?P<value>\w{0,12}?(?=[A-Za-z]{0,19}\d)(?=\d{0,19}[A-Za-z])[A-Za-z\d]{20}))"
)
_VALUE = r""""([^"\n]{0,4000})"|'([^'\n]{0,4000})'|(\S+)"""
_QUERY_VALUE = r"""([^&#\s"']+)"""
_DICT_VALUE = r""""([^"\n]{0,4000})"|'([^'\n]{0,4000})'|([^,}\s]+)"""
_PLACEHOLDER = (
    r"(?i:your|example|change.?me|xxx|placeholder|dummy|\.\.\.)|[\s<>{}()\[\]|\\]|^[A-Z_]+$"
)
_PROGRAM_TEXT = r".*\.(pyi?|ipynb|c|cc|cpp|cuh?|h|hpp|js|ts|rs|go|md|rst|tex|html)"


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    words = _words(name)
    if _CERTAIN.search(words) or words.endswith(" pwd"):
        return not re.search(r"secrets? \w+$", words) or not _ORDINARY.search(words)
    return bool(_LAST_WORDS.fullmatch(words.rpartition(" ")[2])) and not _ORDINARY.search(words)


def _is_secret_value(name: str, value: str) -> bool:
    """`name` is a secret's."""
    if _NO_VALUE.fullmatch(value):
        return False
    is_sure = _CERTAIN.search(words := _words(name)) or _SURE_NAME.search(words)
    return bool(is_sure) or not _PLAIN_VALUE.fullmatch(value)


def is_secret_file(path: str) -> bool:
    return bool(_SECRET_FILE.fullmatch(path.rpartition("/")[2]))


class _Setting(NamedTuple):
    """A secret's name in some text, and where its value is."""

    name: str
    start: int
    end: int
    is_quoted: bool


def _settings_in(text: str) -> Iterator[_Setting]:
    for found in re.finditer(_NAME_AND_SIGN, text):
        name = found["option"] or found["name"] or found["key"]
        is_in_query = text[found.start() - 1 : found.start()] in ("?", "&")
        if not (is_secret(name) or (is_in_query and re.search(r"(?i)^sig$|signature$", name))):
            continue
        form = _QUERY_VALUE if is_in_query else _DICT_VALUE if found["key"] else _VALUE
        value = re.compile(form).match(text, found.end())
        if not (value and value.lastindex and _is_secret_value(name, value[value.lastindex])):
            continue
        is_quoted = value[0] != value[value.lastindex]
        # Prose and programs say "missing key: x" and "token = next(x)".
        is_loose = (found["sign"] or "").endswith(" ") and name.isalpha() and not is_quoted
        if not (is_loose and re.match(r"[A-Za-z_.]+([(\[]|[,;]?$)", value[0])):
            yield _Setting(name, *value.span(value.lastindex), is_quoted)


def _spans_in(word: str, follows: str) -> Iterator[tuple[int, int]]:
    """`word` may be a whole script. `follows` is the word before it."""
    name, equals, value = word.partition("=")
    if _is_secret_option(follows) and not re.match(r"--|-\w{1,6}$", word):
        if _is_secret_value(follows, word):
            yield 0, len(word)
    elif equals and name.startswith("-") and _is_secret_option(name):
        if _is_secret_value(name, value):
            yield len(name) + 1, len(word)
    else:
        if "=" in word or " " in word or ":" in word:
            yield from ((one.start, one.end) for one in _settings_in(word) if not _sorts(one, word))
        if "://" in word:
            yield from (found.span() for found in re.finditer(_URL_PASSWORD, word))


def _sorts(setting: _Setting, script: str) -> bool:
    """As in `python -c "sorted(words, key=len)"`."""
    is_a_name = re.match(r"[a-z.]+(\)|$)", script[setting.start : setting.end])
    return setting.name == "key" and " " in script and not setting.is_quoted and bool(is_a_name)


def _is_secret_option(word: str) -> bool:
    """yacs takes WANDB.API_KEY as an option, with no dash."""
    if not re.fullmatch(r"[\w.-]{3,100}", word):
        return False
    if word.startswith("-"):
        return is_secret(word)
    group, _, last = word.rpartition(".")
    return bool(group) and last != "key" and is_secret(last)


def _with_previous(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    return zip(words, ["", *words], strict=False)


def secret_values(env: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """Return what the variables and a command hold as secrets, be it a value or a file's name."""
    values = []
    for name, value in env.items():
        if is_secret(name):
            values.append(value)
        elif "://" in value:
            values += [value[start:end] for start, end in _spans_in(value, "")]
    for word, previous in _with_previous(words):
        values += [word[start:end] for start, end in _spans_in(word, previous)]
    return values


def known_secrets(env: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """Return the values to hide wherever they turn up, the longest first."""
    values = set(secret_values(env, words))
    values |= {value.partition(":")[2] for value in values}  # Of USER:PASSWORD.
    long = (value for value in values if len(value) >= _SHORTEST)
    real = (v for v in long if not (_FILE_NAME.fullmatch(v) or _NO_VALUE.fullmatch(v)))
    return sorted(real, key=len, reverse=True)


def own_secrets() -> list[str]:
    return known_secrets(os.environ, sys.argv)


def hide_values(text: str, known: Iterable[str]) -> str:
    for secret in known:
        text = text.replace(secret, HIDDEN)
    return text


def hide_text(text: str, known: Iterable[str], follows: str = "") -> str:
    pieces, done = [], 0
    for start, end in sorted(_spans_in(text := hide_values(text, known), follows)):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def hide_words(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    known = known_secrets(env, words)
    return [hide_text(word, known, previous) for word, previous in _with_previous(words)]


def hide_variables(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    known = known_secrets(env)

    def shown(name: str, value: str) -> str:
        words = _words(name)
        is_near = re.search(_NEAR_WORD, words) and not _ORDINARY.search(words)
        ends_so = re.search(f"{_NEAR_WORD}$", words) and not value.isdecimal()
        if is_secret(name) or (is_near and (ends_so or not _PLAIN_VALUE.fullmatch(value))):
            return HIDDEN
        return hide_text(value, known)

    return {name: shown(name, value) for name, value in variables.items()}


def hide_settings(value: Any, known: Sequence[str], under: str = "") -> Any:
    """`value` is what JSON can hold. `under` is the secret's name that it stands under, if any."""
    if isinstance(value, dict):
        return {
            k: hide_settings(v, known, under or (k if is_secret(k) else ""))
            for k, v in value.items()
        }
    if isinstance(value, list):
        options = ["", *(v if isinstance(v, str) and _is_secret_option(v) else "" for v in value)]
        pairs = zip(value, options, strict=False)
        return [hide_settings(item, known, under or option) for item, option in pairs]
    if isinstance(value, str):
        return HIDDEN if under and _is_secret_value(under, value) else hide_text(value, known)
    return HIDDEN if under and type(value) is int and value >= _SHORTEST_NUMBER else value


class Finding(NamedTuple):
    line: int
    what: str
    """Never the secret itself."""


def finding_at(text: str, offset: int, what: str) -> Finding:
    return Finding(text.count("\n", 0, offset) + 1, what)


def is_allowed_at(text: str, offset: int) -> bool:
    return ALLOWING_COMMENT in text[offset : offset + 500].partition("\n")[0]


def find_known(text: str, known: Iterable[str]) -> Finding | None:
    if offsets := [offset for secret in known if (offset := text.find(secret)) >= 0]:
        return finding_at(text, min(offsets), "a secret of your environment or command")
    return None


def find_named(text: str, file_name: str) -> Finding | None:
    """A file says `token` often and harmlessly, so here the value must look real too."""
    needs_quotes = re.fullmatch(_PROGRAM_TEXT, file_name)
    for one in _settings_in(text):
        value = text[one.start : one.end].rstrip(",;")
        if (one.is_quoted or not needs_quotes) and _looks_real(one.name, value):  # noqa: SIM102
            if not is_allowed_at(text, one.start):
                return finding_at(text, one.start, "a value with a secret's name")
    for found in re.finditer(_NAME_NEAR_NOISE, text):
        is_text = not file_name.endswith(".py") or {*found["gap"]} & {'"', "'"}
        if is_text and is_secret(found["name"]) and not is_allowed_at(text, found.start()):
            return finding_at(text, found.start(), "a value with a secret's name")
    for found in re.finditer(_URL_PASSWORD, text):
        password = found[0].partition(":")[2]
        if _looks_real("password", password) and not is_allowed_at(text, found.start()):
            return finding_at(text, found.start(), "a password in a URL")
    return None


def _looks_real(name: str, value: str) -> bool:
    if len(value) < _SHORTEST or value.isdecimal() or value.startswith("$"):
        return False
    if re.search(_PLACEHOLDER, value) or _FILE_NAME.fullmatch(value):
        return False
    if _CERTAIN.search(words := _words(name)):
        # As in FIELD = "password", it may only name one.
        is_a_name = re.search("token|key|secret|password", _words(value)) and len(value) < 30
        return not is_a_name or any(map(str.isdigit, value))
    if words.endswith(("key", "pat")):  # Far more often a dictionary's, or a pattern.
        return bool(re.search(r"(?=[A-Za-z]{0,15}\d)[A-Za-z\d]{16}", value))
    return bool(re.search(r"\d|[A-Z][a-z]+[A-Z]{2}", value))
