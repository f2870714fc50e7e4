"""Quotes one word of a command, in the same way for POSIX shells and cmd.exe wherever they can agree."""

import re
import shlex

_PLAIN = re.compile(r"[\w+:,./-][\w+:,./@=-]*", re.ASCII)
# Controls, line breaks, marks of direction and undecodable bytes, none of which may reach a terminal or a page.
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LIVE_IN_DOUBLE_QUOTES = re.compile(r'["$`!]|\\\\|\\$')  # in a POSIX shell


def for_posix(word: str) -> str:
    if _UNSHOWABLE.search(word):
        return _through_printf(word)
    return shlex.quote(word) if _LIVE_IN_DOUBLE_QUOTES.search(word) else for_cmd(word)


def for_cmd(word: str) -> str:
    """cmd.exe cannot spell an unshowable character, so that is only described."""
    if _PLAIN.fullmatch(word):
        return word
    word = _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], word)
    # The C runtime halves the backslashes before a quote, and reads "" as one quote, which keeps cmd.exe inside quotes.
    word = re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""')
    # cmd.exe expands %PATH% even inside quotes, but has no variable called "PATH" with its quotes.
    word = re.sub(r"%([\w=]+)(?=.*%)", r'%"\1"', word)
    return f'"{word}"'


def _through_printf(word: str) -> str:
    """Older shells lack $'...'. A substitution drops the newlines at its end, so those follow it in quotes."""
    body = word.rstrip("\n")
    spelt = "".join(c if c.isalnum() or c in " ./_" else _octal(c) for c in body)
    ending = shlex.quote(word[len(body) :]) if body != word else ""
    return f"\"$(printf '{spelt}')\"{ending}"


def _octal(character: str) -> str:
    is_raw_byte = "\udc80" <= character <= "\udcff"
    encoded = character.encode(errors="surrogateescape" if is_raw_byte else "surrogatepass")
    return "".join(f"\\{byte:03o}" for byte in encoded)
