"""Completion scripts. They list every word, so pressing Tab starts no Python."""

from collections.abc import Iterator
from shlex import quote
from typing import Any

_BASH = """\
_ezpz() {{
  local typed=ezpz at word words=
  for ((at = 1; at < COMP_CWORD; at++)); do
    word=${{COMP_WORDS[at]}}
    case $word in --) return ;; esac
    case "$typed $word" in {commands}) typed="$typed $word" ;; esac
  done
  case $typed in
{cases}
  esac
  word=${{COMP_WORDS[COMP_CWORD]}}
  case $words:$word in
    -*:-* | [a-z]*) COMPREPLY=($(compgen -W "$words" -- "$word")) ;;
  esac
}}
complete -o default -F _ezpz ezpz
"""
_ZSH = "autoload -Uz compinit bashcompinit\n(( $+functions[compdef] )) || compinit\nbashcompinit\n"


def _walk(command: Any, name: str = "ezpz") -> Iterator[tuple[str, list[str]]]:
    """Yield each command with what may follow it: its own commands first, and then its options."""
    children = {k: v for k, v in getattr(command, "commands", {}).items() if not v.hidden}
    shown = (parameter for parameter in command.params if not parameter.hidden)
    options = [word for parameter in shown for word in parameter.opts if word.startswith("-")]
    yield name, [*children, *options, "--help"]
    for word, child in children.items():
        yield from _walk(child, f"{name} {word}")


def completion_script(root: Any, shell: str) -> str:
    words = dict(_walk(root))
    cases = (f"    {quote(name)}) words={quote(' '.join(own))} ;;" for name, own in words.items())
    text = _BASH.format(commands=" | ".join(map(quote, words)), cases="\n".join(cases))
    return _ZSH + text if shell == "zsh" else text
