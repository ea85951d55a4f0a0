import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers

from setpoint_engine.model.text.detokenizer import Detokenizer, StopStrings
from setpoint_engine.model.text.tokenizer import Tokenizer
from testkit.engines.checkpoints import byte_level_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2 has it: a marker for spaces, bytes as a fallback, and the first space dropped."""
    pieces = ["▁", *"aeknov", "▁o", "▁ok", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "o"), ("▁o", "k")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


TOKENIZERS = {
    "bytes": Tokenizer(byte_level_tokenizer()),
    "sentencepiece": Tokenizer(sentencepiece_tokenizer()),
}


def streamed(tokenizer, tokens, after=()):
    detokenizer = Detokenizer(tokenizer, after)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=st.just("naïve 🦊 東京 ok") | st.text(" aokï🦊東\n", max_size=30))
def test_streamed_text_is_the_whole_text(kind, text):
    tokenizer = TOKENIZERS[kind]
    assert "".join(streamed(tokenizer, tokenizer.encode(text, add_special_tokens=False))) == text


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(("prompt", "rest"), [("ok", " ok"), ("東京", " ok"), ("🦊東", "京 ok")])
def test_a_completion_goes_on_from_its_prompt(kind, prompt, rest):
    tokenizer = TOKENIZERS[kind]
    before, whole = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + rest))
    assert "".join(streamed(tokenizer, whole[len(before) :], after=before)) == rest


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_tokens_bytes_join_up_to_the_text(kind):
    tokenizer = TOKENIZERS[kind]
    tokens = tokenizer.encode("ï 🦊\x00\xad ok", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode().lstrip(" ") == "ï 🦊\x00\xad ok"


def cut(pieces, stops, **options):
    strings, text = StopStrings(stops, **options), ""
    for piece in pieces:
        text += strings.push(piece)
        if strings.matched:
            return text, strings.matched
    return text + strings.flush(), None


def test_a_stop_string_across_tokens():
    assert cut(["one", " EN", "D", " two"], ["END"]) == ("one ", "END")
    assert cut(["one", " EN", "D!", " two"], ["END"], keep=True) == ("one END", "END")
    assert cut(["one", " EN"], ["END"]) == ("one EN", None)


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_where_it_stops_does_not_depend_on_how_the_text_is_split(pieces, stops):
    assert cut(pieces, stops) == cut(["".join(pieces)], stops)
