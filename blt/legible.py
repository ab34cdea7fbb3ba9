"""Makes any bytes safe and readable, in a terminal, a page or a plot."""

import unicodedata

_VISIBLE = {"\n": "↵", "\t": "⇥", "\r": "␍"}
_UNSAFE = ("Cc", "Cs", "Zl", "Zp")
_REORDERING = {*map(chr, range(0x202A, 0x202F)), *map(chr, range(0x2066, 0x206A))}


def _escaped(character: str) -> str:
    code = ord(character)
    if 0xDC80 <= code <= 0xDCFF:  # A byte that is not part of a character.
        return f"\\x{code - 0xDC00:02x}"
    if unicodedata.category(character) in _UNSAFE or character in _REORDERING or character in "\ufffe\uffff":
        return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"
    return character


def printable(text: str) -> str:
    """Without control codes, except for newlines and tabs."""
    return "".join(character if character in "\n\t" else _escaped(character) for character in text)


def legible(data: bytes) -> str:
    """On one line. Bytes of a character that a boundary has split appear in hexadecimal."""
    return "".join(_VISIBLE.get(each) or _escaped(each) for each in data.decode(errors="surrogateescape"))
