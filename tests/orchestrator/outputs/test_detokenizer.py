"""Streamed text against Python's own UTF-8 decoder and a plain search."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from orchestrator.outputs.detokenizer import Detokenizer, StopStrings, TokenTexts

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def sentencepiece_style():
    """Returns a tokenizer whose IDs below 256 are bytes, and which drops a text's first space."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {
        "▁hello": 256,
        "▁world": 257,
        "\ufffd": 258,
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level():
    """Returns a byte-level tokenizer in which a token's ID is its byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    shifted = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(shifted)
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def streamed(tokenizer, token_ids, continues=()):
    detokenizer = Detokenizer(TokenTexts(tokenizer), continues)
    return "".join(detokenizer.push(token_id) for token_id in token_ids)


@seeded
@given(st.lists(st.sampled_from([*map(str.encode, "a é棒🏃\ufffd"), b"\xf0\x9f", b"\xa9"])))
def test_only_whole_characters_are_shown(parts):
    data = b"".join(parts)
    assert streamed(byte_level(), data) == data.decode(errors="ignore")
    assert (
        streamed(sentencepiece_style(), [256, *data, 257])
        == f"hello{data.decode(errors='ignore')} world"
    )


def test_a_replacement_character_that_is_a_token_is_shown():
    assert streamed(sentencepiece_style(), [256, 258, 0x21]) == "hello\ufffd!"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    assert streamed(byte_level(), b"ok", continues=b"abc\xf0\x9f") == "ok"


def test_a_continuation_keeps_its_leading_space_and_a_chat_message_does_not():
    assert streamed(sentencepiece_style(), [257], continues=[256]) == " world"
    assert streamed(sentencepiece_style(), [256, 257]) == "hello world"


@pytest.mark.parametrize("invalid", [[0xF0], [0xA9, 0xA9]])
def test_invalid_bytes_after_a_character_do_not_end_the_stream(invalid):
    assert (
        streamed(sentencepiece_style(), [256, *"é".encode(), *invalid, 257, 257])
        == "helloé world world"
    )


@seeded
@given(
    st.lists(st.text("abc", max_size=3)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_is_cut_before_the_first_stop_string_and_held_no_longer_than_needed(pieces, strings):
    stops = StopStrings(strings)
    whole = ""
    shown = ""
    for piece in pieces:
        whole += piece
        text, matched = stops.push(piece, may_stop=True)
        shown += text
        starts = [whole.find(string) for string in strings if string in whole]
        if starts:
            assert shown == whole[: min(starts)]
            assert whole[min(starts) :].startswith(matched)
            return
        assert matched is None
        partial_starts = [
            index
            for index in range(len(whole))
            if any(string.startswith(whole[index:]) for string in strings)
        ]
        assert shown == whole[: min(partial_starts, default=len(whole))]
    assert shown + stops.flush() == whole
