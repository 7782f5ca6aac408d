"""The tokenizer of the .POMDP format. Tokens carry line numbers for error messages."""

import re
import reprlib
from collections import deque
from collections.abc import Iterator
from io import StringIO
from typing import NamedTuple

from pcmeta.errors import PcmetaError

_UNSIGNED_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
NUMBER = re.compile(rf"[+-]?{_UNSIGNED_NUMBER}", re.ASCII)
# In the format's grammar, `*`, `+` and `-` are tokens that need no white space around them. A `-`
# after a letter is part of a name.
_FIRST_LEXEME = re.compile(rf"[*+-]|{_UNSIGNED_NUMBER}(?=[*+-]|$)|[^*+]+", re.ASCII)
_WORD = re.compile(r":|[^\s:]+")


class Token(NamedTuple):
    """A word or a colon, and its line number. `text` is empty at the end of the file."""

    text: str
    line: int

    def __str__(self) -> str:
        return reprlib.repr(self.text) if self.text else "the end of the file"

    @property
    def integer_value(self) -> int | None:
        """The value of an unsigned integer literal, or None for any other token."""
        return int(self.text) if re.fullmatch(r"[0-9]{1,100}", self.text) else None


class TokenStream:
    """The tokens of a file, without comments. After the last one, it yields empty tokens.

    Args:
        text: The file's content.
        name: The file's name, for error messages.
    """

    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self._tokens = _scan_tokens(text)
        self._lookahead: deque[Token] = deque()

    def peek_token(self, offset: int = 0) -> Token:
        """Return the token `offset` positions after the next one, without consuming any."""
        while len(self._lookahead) <= offset:
            self._lookahead.append(next(self._tokens))
        return self._lookahead[offset]

    def take_token(self) -> Token:
        """Consume and return the next token."""
        return self._lookahead.popleft() if self._lookahead else next(self._tokens)

    def split_word(self, word: Token) -> Token:
        """Return the first lexeme of `word`, the last token consumed, and push back the rest."""
        match = _FIRST_LEXEME.match(word.text)
        if match is None or match[0] == word.text:
            return word
        self._lookahead.appendleft(Token(word.text[match.end() :], word.line))
        return Token(match[0], word.line)

    def take_number(self) -> Token:
        """Consume a token where a number is expected, and join a separate sign to its digits."""
        word = self.take_token()
        if NUMBER.fullmatch(word.text):
            return word
        lexeme = self.split_word(word)
        if lexeme.text not in ("+", "-"):
            return lexeme
        return Token(lexeme.text + self.split_word(self.take_token()).text, lexeme.line)

    def accept_token(self, text: str) -> bool:
        """Consume the next token if it equals `text`, and return whether it did."""
        is_match = self.peek_token().text == text
        if is_match:
            self.take_token()
        return is_match

    def expect_colon(self, keyword: Token) -> None:
        """Consume the colon that must follow `keyword`, or raise `PcmetaError`."""
        if not self.accept_token(":"):
            message = f"expected ':' after {keyword}, found {self.peek_token()}"
            raise self.make_error(keyword.line, message)

    def parse_number(
        self, token: Token, description: str, minimum: float, maximum: float, tolerance: float = 0
    ) -> float:
        """Convert a token to a number within a range.

        Args:
            token: The token.
            description: What the number is, for error messages, such as "a reward".
            minimum: The smallest valid value.
            maximum: The largest valid value.
            tolerance: By how much the value may exceed `maximum`.

        Raises:
            PcmetaError: If `token` is not a number, or is out of range.
        """
        if not NUMBER.fullmatch(token.text):
            raise self.make_error(token.line, f"expected {description}, found {token}")
        value = float(token.text)
        if not minimum <= value <= maximum + tolerance:
            message = f"{description} must be from {minimum:g} to {maximum:g}, not {token}"
            raise self.make_error(token.line, message)
        return value

    def make_error(self, line: int, message: str) -> PcmetaError:
        """Return an error that prefixes `message` with the file's name and `line`."""
        return PcmetaError(f"{self._name}, line {line}: {message}")


def _scan_tokens(text: str) -> Iterator[Token]:
    last_line = 1
    # Not `str.splitlines`, which also splits at characters that a comment may contain.
    for line, content in enumerate(StringIO(text, newline=None), start=1):
        for word in _WORD.finditer(content.partition("#")[0]):
            last_line = line
            yield Token(word[0], line)
    while True:
        yield Token("", last_line)
