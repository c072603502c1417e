"""Finds and hides secrets in everything that ezpz prints, records, sends or packs.

A secret is a value with a secret's name, a password in a URL or in a known program's arguments, an
access token of a known form, or a copy of any of those. For names, `secrets` and `not_secrets` in
ezpz.toml come first. The rest is guessed from the name and also from the value, since training has
keys, tokens and passes of its own.
"""

import contextlib
import enum
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ezpz.common.errors import EzpzError
from ezpz.common.text import InputError, decode_utf8_or_utf16, parse_toml, read_bytes

SECRET_NAMES_VARIABLE = "EZPZ_SECRET_NAMES"
"""Lists the names that the user calls secrets, and with `!` before them those that are not."""
SECRET_NAME_PATTERN = r"[\w.*-]*\w[\w.*-]*"


class SecretLikelihood(enum.IntEnum):
    """How strongly a variable's or option's name suggests that its value is a secret."""

    NONE = 0
    POSSIBLE = 1
    """A secret only if the value looks generated, as for `--keys` or `SESSION`."""
    LIKELY = 2
    """A secret unless the value reads as words, as for `--model_key`."""
    SURE = 3


_WORD = re.compile(r"[A-Z]+s\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_OWNER = (
    "api|access|auth|bearer|refresh|private|service|admin|master|root"
    "|license|licence|signing|encryption|hmac|deploy|bot|hf|hub|huggingface|face|github|gh|gitlab"
    "|git|wandb|wb|openai|anthropic|gemini|comet|neptune|mlflow|aws|azure|kaggle|slack|ngc|pypi"
)
_PASSWORD = (
    r"\w*passw(or)?ds?|\w*passphrase|passcode|(?!old)\w*pwd|pw"
    rf"|({_OWNER}|db|pg|sql|mysql|redis|ssh|ftp|smtp|mail|proxy|user) ?pass"
)
_SURE = (
    rf"\b({_PASSWORD}|\w*secrets?|jwt|credentials?|creds|authorization|bearer$|\w*apikeys?"
    rf"|({_OWNER}) ?(token|key|pat)|(api|access|auth|private|hf|wandb|openai) ?(token|key)s)\b"
)
_LIKELY = r"\b(\w*(token|key|pass|auth)|pat|cookie)$"
_POSSIBLE = r"(token|key|pass|auth|cookie)s?\b|\b(pats?|session|sig|signature|dsn|webhook|sas)\b"
# These name a fact about a secret, or a count, and not the secret itself.
_ABOUT = (
    r"^(num|n|max|min|no) | (len|length|size|dim|bits|rate|prob|weight|count|number|frac"
    r"|ratio|name|env|var|file|path|dir|stdin|type|mode|method|header|dataset|data"
    r"|column|field|helper|provider|sock)s?$"
)
_OF_TRAINING = (
    r"\b((tik|pad|eos|bos|unk|eo[dlt]|mask|sep|cls|class|start|end|stop|special|blank|null"
    r"|per|by|first|last|next|new|max|min|num|n|image|video|audio|placeholder|prefix|suffix) ?token"
    r"|(public|text|labels?|inputs?|outputs?|image|target|sort|metric|cache|jsonl?|content|prompt"
    r"|answer|response|question|query|data|column|group|primary|stage|loss|reward|x|y|state|index"
    r"|features?|obs|mask|caption|monitor|split|batch|dict|p?rng|by|per|object) key"
    r"|(forward|backward|first|second|single|one|two|multi|per|by|low|high|band|num|n) ?pass)$"
)
_NO_VALUE = (
    r"(?s)(?i:true|false|none|null|yes|no|empty|[01]|)|\$[A-Z_][A-Z0-9_]*|\$[{(].*|\(hidden\)"
    r"|<[^<>]*>|\[[A-Z_]*\]"
)
_SETTINGS_FILE = r"[\w./~-]*\.(json|ya?ml|toml|txt|pem|key|env|ini|cfg)"

TOKEN_PATTERNS = {
    "a Hugging Face token": r"hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{30,}",
    "a W&B key": r"wandb_v1_\w{30,}",
    "a GitHub token": r"github_pat_\w{40,}|gh[pousr]_[A-Za-z\d]{36,}",
    "a GitLab token": r"glpat-[\w-]{20,}",
    "an API key": r"sk-(?:ant|proj|or)-[\w-]{30,}|sk-[A-Za-z\d]{32,}|AIzaSy[\w-]{33}"
    r"|nvapi-[\w-]{40,}",
    "a Slack token": r"xox[abprs]-\d+-[\w-]{10,}|hooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
    "a JSON web token": r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,8000}\.[\w-]{10,}",
}
"""For each kind of access token that can be recognised without a name, its pattern."""


def declared_secret_names() -> Sequence[str]:
    """Return the user's patterns for secrets' names, from `EZPZ_SECRET_NAMES` or else ezpz.toml."""
    if SECRET_NAMES_VARIABLE in os.environ:
        return os.environ[SECRET_NAMES_VARIABLE].replace(",", " ").split()
    try:
        return project_secret_names(os.getcwd())  # noqa: PTH109 (a Path costs more)
    except FileNotFoundError:
        return ()


@functools.cache
def project_secret_names(folder: str) -> Sequence[str]:
    """Return the names that the nearest ezpz.toml declares secret, and as `!NAME` not secret."""
    files = (one / "ezpz.toml" for one in (Path(folder), *Path(folder).parents))
    text = ""
    if file := next(filter(os.path.isfile, files), None):
        with contextlib.suppress(OSError):
            text = decode_utf8_or_utf16(read_bytes(file), errors="replace")
    if "secrets" not in text:  # Whatever else is wrong with it must not stop a command.
        return ()
    try:
        table = parse_toml(text.replace("\r\n", "\n").replace("\r", "\n"), file)
    except InputError as error:
        cause, _, remedy = str(error).rpartition("; ")
        raise EzpzError(f"{cause}, so its secrets are not known; {remedy}") from None
    names = []
    for key, sign in (("secrets", ""), ("not_secrets", "!")):
        own = table.get(key, [])
        if not isinstance(own, list) or not all(
            isinstance(name, str) and re.fullmatch(SECRET_NAME_PATTERN, name) for name in own
        ):
            # Not the value, where someone may have written the secret itself.
            raise EzpzError(f'{file}: {key} is no list of names; write {key} = ["NAME", "--name"]')
        names += [sign + name for name in own]
    return names


@contextlib.contextmanager
def using_secret_names(names: Sequence[str]) -> Iterator[None]:
    """Within the block, treat these variable and option names as secret, not ezpz.toml's."""
    before = os.environ.get(SECRET_NAMES_VARIABLE)
    os.environ[SECRET_NAMES_VARIABLE] = " ".join([*names, before or ""])
    try:
        yield
    finally:
        del os.environ[SECRET_NAMES_VARIABLE]
        if before is not None:
            os.environ[SECRET_NAMES_VARIABLE] = before


def _plain(name: str) -> str:
    return name.lstrip("!+-").replace("-", "_").lower()


def is_declared_secret(name: str) -> bool | None:
    """Whether the user declared a variable or option secret, or None if they have not said.

    `a.b` is also known as `b`. If a name is declared both ways, it is a secret.
    """
    if not (patterns := declared_secret_names()):
        return None
    forms = (_plain(name), _plain(name).rpartition(".")[2])
    fitting = [one for one in patterns if any(fnmatchcase(form, _plain(one)) for form in forms)]
    return any(not one.startswith("!") for one in fitting) if fitting else None


def _words_of(name: str) -> str:
    """Split a name into lower-case words: `--hfToken` and `HF_TOKEN_2` are both "hf token"."""
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4096)
def _guess_secrecy(name: str) -> SecretLikelihood:
    """What the name alone suggests, whatever the user says."""
    words = _words_of(name)
    if not re.search("tok|key|pa[st]|pw|sec|jwt|cred|auth|cook|bea|ses|sig|dsn|hook|sas", words):
        return SecretLikelihood.NONE
    if name == "PWD" or re.search(_OF_TRAINING, words):
        return SecretLikelihood.NONE
    if re.search(_SURE, words):
        return SecretLikelihood.POSSIBLE if re.search(_ABOUT, words) else SecretLikelihood.SURE
    if re.search(_LIKELY, words):
        # A variable is seldom named so for another reason, and nor is a plain --token.
        is_sure = words == "token" or (name.isupper() and not words.endswith("key"))
        return SecretLikelihood.SURE if is_sure else SecretLikelihood.LIKELY
    return SecretLikelihood.POSSIBLE if re.search(_POSSIBLE, words) else SecretLikelihood.NONE


def secret_likelihood(name: str) -> SecretLikelihood:
    """Return how likely a variable or option is to hold a secret, as declared or by its name."""
    verdict = is_declared_secret(name)
    if verdict is None:
        return _guess_secrecy(name)
    return SecretLikelihood.SURE if verdict else SecretLikelihood.NONE


def _is_password(name: str) -> bool:
    """Whether a person chooses the value, so that it may look like anything."""
    return bool(is_declared_secret(name) or re.search(rf"\b({_PASSWORD}|secret)$", _words_of(name)))


def holds_secret(name: str, value: str) -> bool:
    """Return whether a named value, such as a variable's or an option's, is a secret."""
    secrecy = secret_likelihood(name)
    if not secrecy or _is_no_value(value):
        return False
    if is_declared_secret(name):
        return True
    last = _words_of(name).rpartition(" ")[2]
    if re.fullmatch(_SETTINGS_FILE, value) and not _is_password(name):
        return False
    if last.endswith("pwd") and re.match(r"[/~]|\.\.?(/|$)", value):  # A working directory.
        return False
    if last == "pw" and re.fullmatch(r"\d{1,3}(\.\d+)?", value):  # A positive class's weight.
        return False
    if last == "token" and re.fullmatch(r"\d{1,6}", value):  # Its number in a vocabulary.
        return False
    if secrecy == SecretLikelihood.POSSIBLE:
        return not value.startswith("/") and _looks_generated(value)
    if secrecy == SecretLikelihood.LIKELY and last.endswith(("pass", "auth", "cookie")):
        return not re.fullmatch(r"[a-z_-]{1,20}|\d{1,3}", value) or not _reads_as_words(value)
    return secrecy == SecretLikelihood.SURE or not _reads_as_words(value)


def _is_no_value(value: str) -> bool:
    """Return whether a value is a switch, a reference to a variable, or a model's special token."""
    return bool(re.fullmatch(_NO_VALUE, value))


def _may_name_secret_file(name: str) -> bool:
    """Return True for `--credentials` or `--password-file`, but not for `--token_file`."""
    stem = re.sub(r"(?i)[_.-]?(file|path)$", "", name)
    if stem != name and _words_of(stem) == "token":
        return False
    is_sure = secret_likelihood(stem) == SecretLikelihood.SURE
    return is_sure and is_declared_secret(name) is not False


def _is_wordy(piece: str) -> bool:
    """Whether a run of letters and digits is a name, such as `resnet50` or `TinyLlama`."""
    if len(piece) < 8:
        return True
    if re.fullmatch(r"(?i)[\da-f]+", piece):
        return piece.isdecimal() and len(piece) == 8  # A date.
    if re.fullmatch(r"[A-Z]{1,4}\d{1,11}", piece):  # A sample's accession number.
        return True
    words, numbers = _WORD.findall(piece), re.findall(r"\d+", piece)
    if len(numbers) > 2 or any(len(number) > 5 for number in numbers):
        return False
    scraps = [word for word in words if len(word) < 3 or not re.search("(?i)[aeiouy]", word)]
    is_speakable = not any(re.search(r"(?i)[^aeiouy]{6}|q[^uw]|.{21}", word) for word in words)
    # A wrong yes costs most at the length of a real key.
    most_scraps = 2 if len(piece) > 16 else 4 if len(piece) < 12 and piece.islower() else 3
    return is_speakable and len(scraps) + len(numbers) <= most_scraps


def _reads_as_words(value: str) -> bool:
    """Return whether a value reads like a name: `gpt2`, `X_pca` or `val/loss`."""
    if re.search(r"(?i)secret|s3cr|passw|(token|key|pass)-?\w{0,3}\d\d", value):
        return False
    if re.fullmatch(r"(?=.*[A-Za-z])(?=.*\d)(?=.*[!#$%&^])\S+|([A-Z\d]{4,6}-){3,}[A-Z\d]+", value):
        return False  # A password, or a licence's key.
    return all(map(_is_wordy, re.findall(r"[A-Za-z\d]+", value)))


def _looks_generated(value: str) -> bool:
    """Return whether a value is as long and as unreadable as the keys that services hand out."""
    runs = re.findall(r"[A-Za-z\d_+/-]{16,}", value)
    return any(re.search("[A-Za-z]", run) and not _reads_as_words(run) for run in runs)


HIDDEN = "(hidden)"
MOST_LINES_BELOW = 50
"""How far below its name a secret is looked for."""

_Span = tuple[int, int]

# Shorter values, such as 1 or true, would be found everywhere.
_SHORTEST, _SHORTEST_NUMBER = 8, 100_000

_FILE_NAME = r"[~.]{0,2}/[\w./-]*|.*\.(json|ya?ml|toml|txt|pem|key|env|ini|cfg)"
_SECRET_FILE = (
    r"\.env(\.(?!example|sample|template|dist)\S+)?|\.envrc|[._]netrc|\.pypirc|\.pgpass"
    r"|\.git-credentials|id_(rsa|dsa|ecdsa|ed25519)|\.?(secrets?|credentials)(\.(ya?ml|json|toml))?"
    r"|.*\.(p12|pfx|keytab)"
)
_ANY_TOKEN = "|".join(TOKEN_PATTERNS.values())
# Looking for these is far quicker, so a launch need seldom compile the whole pattern.
_TOKEN_PREFIXES = "hf_ wandb_ github_ gh glpat sk- AIza nvapi xox hooks eyJ".split()  # noqa: SIM905

# A password may hold / and @, so it runs to the last @. A port is no password.
_URL_USER = (
    r"(?<=://)(?!git@|(?:localhost|[\w-]+\.[\w.-]+):\d+[/\s])"
    r"""(?:[^/@\s:"']{0,200}:[^\s"']{1,300}|[^/@\s:"']{1,300})(?=@(?!sha256:))"""
)
_NAME_AND_SIGN = (
    r"(?<![\w.-])(?:(?P<option>--?[A-Za-z][\w.-]{1,99})[ \t]+(?![-=])"
    r"""|(?P<name>[\w.-]{1,100})(?P<sign>["']?\]?(?:: ?str)?[ \t]*:?=(?!=)[ \t]*"""
    r"""|["']:[ \t]*|:[ \t]+)|(?<=[{,])(?P<key>[\w.-]{1,100}):)(?i:(?:bearer|basic|token) )?"""
)
# As in getenv("KEY", "..."), ${KEY:-...}, `ENV KEY ...`, <key>...</key>, or a notebook's quotes.
_NAME_NEAR_NOISE = (
    r"(?<![\w.-])(?P<name>[\w.-]{3,100})"
    r"""(?=(?P<gap>(?:[\\"' \t:,=\]>-]|default|type=str|Bearer){1,25})"""
    r"(?P<value>\w{0,12}?(?=[A-Za-z]{0,19}\d)(?=\d{0,19}[A-Za-z])[A-Za-z\d]{20,200}))"
)
# A line that stops after a name, or after the sign or bracket that follows one.
_NAME_AT_LINE_END = (
    r"(?m)(?<![\w.-])(?P<name>[\w.-]{2,100}+)"
    r"""(?P<sign>["']?\]?(?:: ?[a-z]+(?:\[str\])?(?= ?=))?[ \t]*+[:=,]?[ \t]*+"""
    r"""(?:[(\[{]|[|>][+-]?|f?\"{3}|f?'{3})?[ \t]*+\\?)(?:(?<=[ \t])#.{0,200})?\r?$"""
)
_ITEM = (
    r"[ \t]*+(?:#[ \t]*+)?(?:- +)?"
    r"""(?:["']?(?P<child>[\w.-]+)["']?[ \t]*(?::[ \t]+|= +|=(?=["'])))?"""
    r"""["']?(?P<value>[^\s"',]+)["']?[ \t,;)\]}\\]*(?:#.*)?\r?"""
)
_VALUE = r""""([^"\n]{0,4000})"|'([^'\n]{0,4000})'|(\S{1,4000})"""
_QUERY_VALUE = r"""([^&#\s"']{1,4000})"""
_DICT_VALUE = r""""([^"\n]{0,4000})"|'([^'\n]{0,4000})'|([^,}\s]{1,4000})"""
_LIST = r"""\[[^\[\]\n]{0,4000}+\](?=[\s,;)}"']|$)"""
_LIST_ITEM = r"""([^\s\[\]"',]{4,})"""
_PLACEHOLDER = (
    r"(?i:your|example|change.?me|xxx|placeholder|dummy|\.\.\.)|[\s<>{}()\[\]|\\]|^[A-Z_]+$"
)
_PROGRAM_TEXT = r".*\.(pyi?|ipynb|c|cc|cpp|cuh?|h|hpp|js|ts|rs|go|md|rst|tex|html)"

# Programs that take a secret by its place, or by an option whose name does not say so. The words
# may be a script's or a Python list's. <gap> is what lies between two, and <more> any further ones.
_PROGRAMS = {
    "curl": r"curl<more><gap>(?:-[A-Za-z]{0,5}[uU]|--(?:proxy-)?user)=?(?:<gap>)?[^\s:]*:<secret>",
    "login": r"(?:wandb|swanlab)<gap>login(?:<gap>(?:--host<gap>\S+|--?[\w-]+\S*))*"
    r"<gap>(?!-)<secret>"
    r"|(?:docker|podman|buildah|skopeo|oras|registry|remote|az|oc)<gap>login<more><gap>-p<gap><secret>"
    r"|echo<gap>(?:-n<gap>)?<secret>[\"']? ?\|[^|\n]{0,80}\blogin\b",
    "http": r"(?<![/.-])https?(?=[ \t])<more><gap>-a<gap>[^\s:]+:<secret>",
    "lftp": r"lftp<more><gap>-u<gap>[^\s,]+,<secret>",
    "smbclient": r"smbclient<more><gap>-U<gap>[^\s%]+%<secret>",
    "sshpass": r"sshpass<gap>-p(?:<gap>)?<secret>",
    "mysql": r"mysql(?:dump|admin)?<more><gap>-p<secret>",
    "redis-cli": r"redis-cli<more><gap>-a<gap><secret>",
    "mongo": r"mongo(?:sh|dump|restore)?<more><gap>-p<gap><secret>",
    "aws": r"configure<gap>set<gap>\S*(?:secret_access_key|session_token)<gap><secret>",
    "authtoken": r"authtoken<gap>(?!-)<secret>",
    "alias": r"mc<gap>alias<gap>set(?:<gap>\S+){3}<gap><secret>",
    "machine": r"machine\s+\S+\s+login\s+\S+\s+password\s+<secret>",
}
_PARTS = {
    "<more>": r"(?:[^\n;|&]|&(?=\w)|(?<=\\)\n){0,1000}?",
    "<gap>": r"""["']?,?(?:[ \t]|\\\r?\n){1,80}["']?""",
    "<secret>": r"""((?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?=')|[^\s"';|&]+)""",
}


def may_be_secret_variable(name: str, value: str) -> bool:
    """Whether to hide an environment variable from untrusted code, even one declared not secret."""
    is_named_so = _guess_secrecy(name) >= SecretLikelihood.LIKELY or is_declared_secret(name)
    is_near = _guess_secrecy(name) and not value.startswith("/") and _looks_generated(value)
    return bool(is_named_so or is_near or any(_unnamed_spans(value)))


def is_secret_file(path: str) -> bool:
    """Return whether a file's name is a usual one for credentials, such as `.env` or `id_rsa`."""
    return bool(re.fullmatch(_SECRET_FILE, path.rpartition("/")[2]))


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
        if is_in_query and re.search(r"(?i)^(sig|key)$|signature$", name):
            name = "api_key"
        if not secret_likelihood(name):
            continue
        for value in _values_after(text, found, is_in_query):
            start, end = value.span(value.lastindex or 0)
            if not holds_secret(name, text[start:end]):
                continue
            is_quoted = text[start - 1] in "\"'"
            if is_quoted or not _is_prose(name, found[0], value[0]):
                yield _Setting(name, start, end, is_quoted)
    if "\n" in text:
        yield from _settings_below(text)


def _values_after(text: str, name: re.Match[str], is_in_query: bool) -> Iterable[re.Match[str]]:
    """Return the one value, or a list's items. The last group of each has its text."""
    if items := re.compile(_LIST).match(text, name.end()):
        # A data set has long lists of tokens' numbers.
        has_words = re.search("[A-Za-z]", items[0]) and not _is_no_value(items[0])
        return re.compile(_LIST_ITEM).finditer(text, *items.span()) if has_words else ()
    is_in_dict = name["key"] or (name["sign"] or "")[:2] in ('":', "':")
    form = _QUERY_VALUE if is_in_query else _DICT_VALUE if is_in_dict else _VALUE
    values = list(filter(None, [re.compile(form).match(text, name.end())]))
    while values and (name["option"] or "").endswith("s"):  # As --api_keys, it takes several.
        more = re.compile(rf"[ \t]+(?!-)(?:{_VALUE})").match(text, values[-1].end())
        if not (more and _looks_generated(more[0])):
            break
        values.append(more)
    return values


def _is_prose(name: str, lead: str, value: str) -> bool:
    """Return True for text like "missing key: x" or "token = next(x)". `lead` is name and sign."""
    if not (name.isalpha() and re.search(r"[:=][ \t]+$", lead)):
        return False
    if re.match(r"[A-Za-z_.]+[(\[]", value):
        return True
    is_a_setting = ":" in lead and (_is_password(name) or _looks_generated(value))
    return not is_a_setting and bool(re.fullmatch(r"[A-Za-z_.]+[,;]?", value))


def _settings_below(text: str) -> Iterator[_Setting]:
    """Yield the values on the lines after their name: one, or a list or a table of them."""
    for found in re.finditer(_NAME_AT_LINE_END, text):
        name = found["name"]
        if not secret_likelihood(name):
            continue
        before = text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
        depth = len(before) - len(before.lstrip())
        has_block = bool(re.search(r"[:=(\[{]", found["sign"]))
        lines = re.compile(r"(?m)^[ \t]*+\S.*").finditer(text, found.end(), found.end() + 20_000)
        for number, line in enumerate(itertools.islice(lines, MOST_LINES_BELOW)):
            indent = len(line[0]) - len(line[0].lstrip())
            is_listed = indent == depth and line[0].lstrip().startswith("- ")
            is_inside = has_block and (indent > depth or is_listed)
            if number and not is_inside:
                break
            item = re.compile(_ITEM).fullmatch(text, *line.span())
            if item and _is_secret_below(name, item["child"], item["value"], is_inside):
                start, end = item.span("value")
                yield _Setting(name, start, end, text[start - 1] in "\"'")


def _is_secret_below(name: str, child: str | None, value: str, is_inside: bool) -> bool:
    """`child` is the value's own name, and `is_inside` whether its line is in the name's block."""
    is_in_sure_block = is_inside and secret_likelihood(name) == SecretLikelihood.SURE
    if child and child != "value":  # Kubernetes has `name: NAME`, and then `value: ...`.
        is_no_secret = re.search("hash|sha|integrity|commit|rev|id$|url|name", child)
        return is_in_sure_block and not is_no_secret and not _reads_as_words(value)
    if not holds_secret(name, value):
        return False
    if _is_password(name) and (is_inside or child or name.startswith("-")):
        return not value.startswith("-")
    return not _reads_as_words(value) if is_in_sure_block else _looks_generated(value)


def _program_spans(text: str) -> Iterator[_Span]:
    for pattern in (pattern for word, pattern in _PROGRAMS.items() if word in text):
        for part, meaning in _PARTS.items():
            pattern = pattern.replace(part, meaning)
        for found in re.finditer(rf"\b(?:{pattern})", text):
            if not _is_no_value(found[found.lastindex or 0]):
                yield found.span(found.lastindex or 0)


def _unnamed_spans(text: str) -> Iterator[_Span]:
    """Yield the passwords of URLs, and the tokens that have a known shape."""
    if "://" in text:
        users = re.finditer(_URL_USER, text)
        yield from (one.span() for one in users if ":" in one[0] or not _reads_as_words(one[0]))
    if any(start in text for start in _TOKEN_PREFIXES):
        yield from (found.span() for found in re.finditer(_ANY_TOKEN, text))


def _spans_in_text(text: str) -> Iterator[_Span]:
    yield from _unnamed_spans(text)
    if "=" in text or " " in text or ":" in text:
        yield from ((one.start, one.end) for one in _settings_in(text))
        yield from _program_spans(text)


def _option_named(word: str) -> str:
    """Return a word if it names an option. yacs's WANDB.API_KEY does, and server.key does not."""
    if not re.fullmatch(r"[\w.-]{3,100}", word):
        return ""
    return word if word.startswith("-") or re.search(r"\.(?!key$)", word) else ""


def _spans_in_words(words: Sequence[str]) -> list[list[_Span]]:
    """Return where the secrets are in each word of a command. A word may be a whole script."""
    spans: list[list[_Span]] = []
    option, is_first = "", False
    for word in words:
        name, equals, value = word.partition("=")
        is_option = re.match(r"--|-\w{1,6}$", word) and (equals or not _looks_generated(word))
        # An option such as --api_keys takes several values.
        takes_it = is_first or (option.endswith("s") and not equals and not _reads_as_words(word))
        is_setting = equals and re.fullmatch(r"[\w.+-]+", name) and value[:1] != "["
        if not is_option and takes_it and holds_secret(option, word):
            spans.append([(0, len(word))])
        elif is_setting and secret_likelihood(name):
            is_whole = holds_secret(name, value) and (name[0] == "-" or " " not in value)
            spans.append([(len(name) + 1, len(word))] if is_whole else [*_spans_in_text(word)])
        else:
            spans.append([*_spans_in_text(word)])
        is_first = bool(_option_named(word))
        option = word if is_first else "" if is_option else option

    # With each word as one run of letters, which only the next space ends.
    line = " ".join(re.sub(r"""[\s"';|&]""", "_", word) for word in words)
    for start, end in _program_spans(line):
        offset = line.rfind(" ", 0, start) + 1
        spans[line.count(" ", 0, start)].append((start - offset, end - offset))
    return spans


def paths_of_secret_files(env: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """Return the values of variables and options, like `--credentials`, that name secret files."""
    pairs = [*env.items(), *(word.partition("=")[::2] for word in words if "=" in word)]
    pairs += [(_option_named(name), value) for name, value in itertools.pairwise(words)]
    return [value for name, value in pairs if value and _may_name_secret_file(name)]


def collect_secret_values(env: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """Return the secrets in an environment and a command, longest first, to hide their copies."""
    values = set()
    for name, value in env.items():
        if holds_secret(name, value):
            values.add(value)
        elif is_declared_secret(name) is None:
            values |= {value[start:end] for start, end in _unnamed_spans(value)}
    for word, spans in zip(words, _spans_in_words(words), strict=True):
        values |= {word[start:end] for start, end in spans}
    values |= {value.partition(":")[2] for value in values if "://" not in value}  # USER:PASSWORD
    values |= {part for value in values for part in value.split(",") if _looks_generated(part)}
    return sorted(filter(_can_be_searched_for, values), key=len, reverse=True)


def _can_be_searched_for(value: str) -> bool:
    is_rare = len(value) >= _SHORTEST or re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z]).{7}", value)
    # A key in base64 may start with a slash too.
    is_a_file = re.fullmatch(_FILE_NAME, value) and ("." in value or not _looks_generated(value))
    return bool(is_rare) and not (is_a_file or _is_no_value(value))


def secrets_of_this_process() -> list[str]:
    """Return the secret values in this process's environment and command line."""
    return collect_secret_values(os.environ, sys.argv)


def _hide_spans(text: str, spans: Iterable[_Span]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def redact_secret_values(text: str, known: Iterable[str]) -> str:
    """Hide `known` secrets, URL passwords and access tokens in a text, quickly enough for logs."""
    for secret in known:
        text = text.replace(secret, HIDDEN)
    return _hide_spans(text, _unnamed_spans(text))


def redact_text(text: str, known: Iterable[str]) -> str:
    """Hide every secret in a text, including values that follow a secret's name."""
    text = redact_secret_values(text, known)
    return _hide_spans(text, _spans_in_text(text))


def redact_command(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Return a command's words with their secrets, and those of `env`, hidden."""
    return _hide_words(words, collect_secret_values(env, words))


def _hide_words(words: Sequence[str], known: Sequence[str]) -> list[str]:
    hidden = map(_hide_spans, words, _spans_in_words(words))
    return [redact_secret_values(word, known) for word in hidden]


def redact_variables(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return environment variables with their secrets, and copies of those in `env`, hidden."""
    known = collect_secret_values({**env, **variables})
    return {
        name: HIDDEN if holds_secret(name, value) else redact_text(value, known)
        for name, value in variables.items()
    }


def redact_settings(value: Any, known: Sequence[str], under: str = "") -> Any:
    """Hide secrets in nested dicts and lists. `under` is the parent key likeliest to name one."""
    if isinstance(value, dict):
        return {k: redact_settings(v, known, _more_secret(under, k)) for k, v in value.items()}
    if isinstance(value, list):
        items = [redact_settings(item, known, under) for item in value]
        # The items may be a command's words.
        texts = [item if isinstance(item, str) else str(item)[:20] for item in items]
        words = _hide_words(texts, [])
        pairs = zip(items, words, strict=True)
        return [word if isinstance(item, str) or word == HIDDEN else item for item, word in pairs]
    if isinstance(value, str):
        return HIDDEN if holds_secret(under, value) else redact_text(value, known)
    is_long = type(value) is int and value >= _SHORTEST_NUMBER
    return HIDDEN if is_long and holds_secret(under, str(value)) else value


def _more_secret(outer: str, inner: str) -> str:
    is_more_secret = secret_likelihood(outer) > secret_likelihood(inner)
    return outer if is_more_secret and is_declared_secret(inner) is None else inner


class SecretFinding(NamedTuple):
    """A likely secret in a file: its line number, and what kind it is."""

    line: int
    what: str
    """A description, and never the secret itself."""


def secret_finding_at(text: str, offset: int, what: str) -> SecretFinding:
    """Return a report, with the line number, of a secret found at a character offset in a text."""
    return SecretFinding(text.count("\n", 0, offset) + 1, what)


def is_secret_allowed_at(text: str, offset: int) -> bool:
    """Return whether the comment `allowlist secret` follows this offset on its line."""
    return "allowlist secret" in text[offset : offset + 500].partition("\n")[0]


def find_known_secret(text: str, known: Iterable[str]) -> SecretFinding | None:
    """Return the first place in a text that has one of the `known` secret values."""
    offsets = [offset for offset in map(text.find, known) if offset >= 0]
    what = "a secret of your environment or command"
    return secret_finding_at(text, min(offsets), what) if offsets else None


def contains_access_token(text: str) -> bool:
    """Whether a text has an access token of a known form, with no `allowlist secret` comment."""
    return not all(is_secret_allowed_at(text, one.start()) for one in re.finditer(_ANY_TOKEN, text))


def find_likely_secret(text: str, file_name: str) -> SecretFinding | None:
    """Return the first likely secret in a file's text, such as a value after `password =`."""
    text = re.sub(r"\r(?!\n)", "\n", text)
    for offset, what in _suspects(text, file_name):
        if not is_secret_allowed_at(text, offset):
            return secret_finding_at(text, offset, what)
    return None


def _suspects(text: str, file_name: str) -> Iterator[tuple[int, str]]:
    """Yield likely secrets. Files say `token` often and harmlessly, so values must look real."""
    needs_quotes = re.fullmatch(_PROGRAM_TEXT, file_name)
    for one in _settings_in(text):
        value = text[one.start : one.end].rstrip(",;")
        is_text = one.is_quoted or not needs_quotes or re.fullmatch(r"[\da-f]{32,}", value)
        lists_names = one.is_quoted and one.name in ("secrets", "not_secrets")  # As ezpz.toml does.
        is_listed_name = lists_names and _reads_as_words(value)
        if is_text and not is_listed_name and _looks_real(one.name, value):
            yield one.start, "a value with a secret's name"
    for found in re.finditer(_NAME_NEAR_NOISE, text):
        is_text = not file_name.endswith(".py") or re.search("[\"']", found["gap"])
        is_named_so = secret_likelihood(found["name"]) >= SecretLikelihood.LIKELY
        if is_text and is_named_so and _looks_generated(found["value"]):
            yield found.start(), "a value with a secret's name"
    for found in re.finditer(_URL_USER, text):
        if _looks_real("password", found[0].partition(":")[2]):
            yield found.start(), "a password in a URL"
    for start, end in _program_spans(text):
        is_prose = re.fullmatch(r"[a-z]+\W*", text[start:end])  # "Run wandb login beforehand."
        if not is_prose and _looks_real("password", text[start:end]):
            yield start, "a password in a command"


def _looks_real(name: str, value: str) -> bool:
    if value.isdecimal() or value.startswith("$") or not _can_be_searched_for(value):
        return False
    if re.search(_PLACEHOLDER, value):
        return False
    # In a file, capitals are a constant's, such as THINK_TOKEN.
    likelihood = secret_likelihood(name.lower() if name.isupper() else name)
    if likelihood == SecretLikelihood.SURE and _words_of(name) != "token":
        # As in FIELD = "password", it may only name one.
        has_such_a_word = re.search("token|key|secret|password|cred|auth", _words_of(value))
        is_a_name = has_such_a_word and (len(value) < 30 or re.fullmatch(r"[a-z_.:]+", value))
        return not is_a_name or any(map(str.isdigit, value))
    if _words_of(name).endswith(("token", "pass", "auth")):
        return bool(re.search(r"\d|[A-Z][a-z]+[A-Z]{2}", value))
    return _looks_generated(value)  # A key is far more often a dictionary's.
