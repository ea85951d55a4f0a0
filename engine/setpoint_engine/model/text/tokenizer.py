"""Text to token ids and back, as the checkpoint's own tokenizer does it."""

import re
from collections.abc import Sequence
from functools import cache

import tokenizers

from setpoint_engine.model.loading.description import Description

# No token spans it, and it comes to none itself. Unicode keeps these two for a program's own use.
TOKEN_BREAK = "\ufdd0\ufdd1"
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        self._whole_texts: dict[int, str] = {}
        self._added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {each.content: token for token, each in self._added.items()}
        self.size: int = backend.get_vocab_size()
        self.longest_token = max(map(len, backend.get_vocab()))

    @classmethod
    def load(cls, description: Description) -> "Tokenizer":
        backend = tokenizers.Tokenizer.from_str(description.tokenizer)
        backend.encode_special_tokens = description.splits_special_tokens  # which isn't serialised
        return cls(backend)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases Python's lock; the single one would hold up the step.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_with_breaks(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Where a `TOKEN_BREAK` stands inside an added token, that is spelled out as ordinary text."""
        first, *others = text.split(TOKEN_BREAK)
        tokens = self.encode(first, add_special_tokens=add_special_tokens)
        if others:
            # Led by an added token, a piece doesn't get the space that SentencePiece puts at a text's start.
            lead = min(self.added_tokens, key=self.added_tokens.__getitem__, default="")
            skipped = len(self.encode(lead, add_special_tokens=False))
            pieces = self._backend.encode_batch_fast(
                [lead + each for each in others], add_special_tokens=False
            )
            tokens += (token for piece in pieces for token in piece.ids[skipped:])
        return tokens

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def whole_text(self, token: int) -> str:
        """What it decodes to after any whole text. Empty if that depends on its neighbours."""
        if (text := self._whole_texts.get(token)) is None:
            text = self.decode([token], skip_special_tokens=False) if self._byte_level else ""
            text = self._whole_texts[token] = "" if "\N{REPLACEMENT CHARACTER}" in text else text
        return text

    def is_hidden(self, token: int) -> bool:
        """Whether decoding leaves it out when it skips special tokens."""
        return self._added[token].special if token in self._added else token >= self.size

    def token_bytes(self, token: int) -> bytes:
        """One token alone, which may be part of a character."""
        piece: str = self._backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(_byte_alphabet().get(letter) or letter.encode() for letter in piece)
        if match := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(match[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def serialised(self) -> str:
        text: str = self._backend.to_str()
        return text


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    letters = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}
    return {letter: bytes([byte]) for letter, byte in letters.items()}
