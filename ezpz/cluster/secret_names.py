"""Decides whether a named value, such as a variable's or an option's, is a secret.

The user's word comes first: `secrets` and `not_secrets` in ezpz.toml. The rest is a guess from
the name and, since training has keys, tokens and passes of its own, from the look of the value.
"""

import contextlib
import enum
import functools
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ezpz.common.errors import EzpzError
from ezpz.common.text import InputError, decode, parse_toml, read_bytes

VARIABLE = "EZPZ_SECRET_NAMES"
"""The user's names, with spaces between them, and `!` before those that are no secrets."""
NAME_FORM = r"[\w.*-]*\w[\w.*-]*"


class Secrecy(enum.IntEnum):
    """What a name says about its value."""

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
# These say something about a secret, or count them.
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
_FILE_NAME = r"[\w./~-]*\.(json|ya?ml|toml|txt|pem|key|env|ini|cfg)"

SHAPES = {
    "a Hugging Face token": r"hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{30,}",
    "a W&B key": r"wandb_v1_\w{30,}",
    "a GitHub token": r"github_pat_\w{40,}|gh[pousr]_[A-Za-z\d]{36,}",
    "a GitLab token": r"glpat-[\w-]{20,}",
    "an API key": r"sk-(?:ant|proj|or)-[\w-]{30,}|sk-[A-Za-z\d]{32,}|AIzaSy[\w-]{33}"
    r"|nvapi-[\w-]{40,}",
    "a Slack token": r"xox[abprs]-\d+-[\w-]{10,}|hooks\.slack\.com/services/T\w+/B\w+/\w{20,}",
    "a JSON web token": r"eyJ[\w-]{10,2000}\.eyJ[\w-]{10,8000}\.[\w-]{10,}",
}
"""Tokens that show what they are, under any name or none."""


def users_names() -> Sequence[str]:
    """Return what `VARIABLE` holds, or else the same from the working directory's project."""
    if VARIABLE in os.environ:
        return os.environ[VARIABLE].replace(",", " ").split()
    try:
        return names_in_project(os.getcwd())  # noqa: PTH109 (a Path costs more)
    except FileNotFoundError:
        return ()


@functools.cache
def names_in_project(folder: str) -> Sequence[str]:
    """Read `secrets` and `not_secrets` from the ezpz.toml in that folder or above."""
    files = (one / "ezpz.toml" for one in (Path(folder), *Path(folder).parents))
    text = ""
    if file := next(filter(os.path.isfile, files), None):
        with contextlib.suppress(OSError):
            text = decode(read_bytes(file), errors="replace")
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
            isinstance(name, str) and re.fullmatch(NAME_FORM, name) for name in own
        ):
            # Not the value, where someone may have written the secret itself.
            raise EzpzError(f'{file}: {key} is no list of names; write {key} = ["NAME", "--name"]')
        names += [sign + name for name in own]
    return names


@contextlib.contextmanager
def names_in_force(names: Sequence[str]) -> Iterator[None]:
    """Go by these names, and not by those of the working directory."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = " ".join([*names, before or ""])
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        if before is not None:
            os.environ[VARIABLE] = before


def _plain(name: str) -> str:
    return name.lstrip("!+-").replace("-", "_").lower()


def users_verdict(name: str) -> bool | None:
    """Whether the user calls it a secret. `a.b` is also known as `b`, and a secret wins."""
    if not (patterns := users_names()):
        return None
    forms = (_plain(name), _plain(name).rpartition(".")[2])
    fitting = [one for one in patterns if any(fnmatchcase(form, _plain(one)) for form in forms)]
    return any(not one.startswith("!") for one in fitting) if fitting else None


def words_of(name: str) -> str:
    """`--hfToken` and `HF_TOKEN_2` are both "hf token"."""
    return " ".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4096)
def guess_secrecy(name: str) -> Secrecy:
    """What the name alone suggests, whatever the user says."""
    words = words_of(name)
    if not re.search("tok|key|pa[st]|pw|sec|jwt|cred|auth|cook|bea|ses|sig|dsn|hook|sas", words):
        return Secrecy.NONE
    if name == "PWD" or re.search(_OF_TRAINING, words):
        return Secrecy.NONE
    if re.search(_SURE, words):
        return Secrecy.POSSIBLE if re.search(_ABOUT, words) else Secrecy.SURE
    if re.search(_LIKELY, words):
        # A variable is seldom named so for another reason, and nor is a plain --token.
        is_sure = words == "token" or (name.isupper() and not words.endswith("key"))
        return Secrecy.SURE if is_sure else Secrecy.LIKELY
    return Secrecy.POSSIBLE if re.search(_POSSIBLE, words) else Secrecy.NONE


def secrecy_of(name: str) -> Secrecy:
    verdict = users_verdict(name)
    return guess_secrecy(name) if verdict is None else Secrecy.SURE if verdict else Secrecy.NONE


def is_password(name: str) -> bool:
    """Whether a person chooses the value, so that it may look like anything."""
    return bool(users_verdict(name) or re.search(rf"\b({_PASSWORD}|secret)$", words_of(name)))


def holds_secret(name: str, value: str) -> bool:
    secrecy = secrecy_of(name)
    if not secrecy or is_no_value(value):
        return False
    if users_verdict(name):
        return True
    last = words_of(name).rpartition(" ")[2]
    if re.fullmatch(_FILE_NAME, value) and not is_password(name):
        return False
    if last.endswith("pwd") and re.match(r"[/~]|\.\.?(/|$)", value):  # A working directory.
        return False
    if last == "pw" and re.fullmatch(r"\d{1,3}(\.\d+)?", value):  # A positive class's weight.
        return False
    if last == "token" and re.fullmatch(r"\d{1,6}", value):  # Its number in a vocabulary.
        return False
    if secrecy == Secrecy.POSSIBLE:
        return not value.startswith("/") and looks_generated(value)
    if secrecy == Secrecy.LIKELY and last.endswith(("pass", "auth", "cookie")):
        return not re.fullmatch(r"[a-z_-]{1,20}|\d{1,3}", value) or not reads_as_words(value)
    return secrecy == Secrecy.SURE or not reads_as_words(value)


def is_no_value(value: str) -> bool:
    """Whether it is a switch, a reference to a variable, or a model's special token."""
    return bool(re.fullmatch(_NO_VALUE, value))


def may_name_secret_file(name: str) -> bool:
    """As `--credentials` and `--password-file` do, and a vocabulary's `--token_file` does not."""
    stem = re.sub(r"(?i)[_.-]?(file|path)$", "", name)
    if stem != name and words_of(stem) == "token":
        return False
    return users_verdict(name) is not False and secrecy_of(stem) == Secrecy.SURE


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


def reads_as_words(value: str) -> bool:
    """Whether it is what people call models, columns and tokens: `gpt2`, `X_pca` or `val/loss`."""
    if re.search(r"(?i)secret|s3cr|passw|(token|key|pass)-?\w{0,3}\d\d", value):
        return False
    if re.fullmatch(r"(?=.*[A-Za-z])(?=.*\d)(?=.*[!#$%&^])\S+|([A-Z\d]{4,6}-){3,}[A-Z\d]+", value):
        return False  # A password, or a licence's key.
    pieces = re.findall(r"[A-Za-z\d]+", value)
    return all(map(_is_wordy, pieces))


def looks_generated(value: str) -> bool:
    """Whether it is as long and as unreadable as the keys that services hand out."""
    runs = re.findall(r"[A-Za-z\d_+/-]{16,}", value)
    return any(re.search("[A-Za-z]", run) and not reads_as_words(run) for run in runs)
