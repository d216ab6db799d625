"""A sequence's text and finish reason, from its tokens."""

import pytest

from baton.messages import RequestKey, Token, TokenizedRequest
from baton.request import GuidedDecoding, Request
from baton.response import FinishReason
from orchestrator.inputs.output_setup import build_sequence_output_factory
from tests.support.chat_tokenizers import prompt_tokenizer

QUESTION = {"role": "user", "content": "q"}


def result_of(request, tokens, design="byte level"):
    """Returns the result if the model writes these tokens, and the last reaches the limit."""
    tokenizer = prompt_tokenizer(design)
    tokenized = TokenizedRequest(
        prompt_token_ids=tokenizer.encode(request, 1000), max_tokens=len(tokens)
    )
    output = build_sequence_output_factory(request, tokenized, tokenizer)(0)
    for position, token in enumerate(tokens):
        reason = FinishReason.LENGTH if position == len(tokens) - 1 else None
        output.add(
            Token(RequestKey(1, 0), 0, position, tokenizer.backend.token_to_id(token), reason)
        )
        if output.finish_reason:
            break
    return output.take_result(is_last=True)


@pytest.mark.parametrize(
    ("stop", "text", "num_tokens"),
    [
        ("<|im_start|>", "ab", 3),
        ("b<|im_start|>c", "a", 4),
        ("<|im_", "ab", 3),
        ("b<|im_start", "a", 3),
        ("a<|im_start", "abcd", None),
        ("b<", "abcd", None),
        ("bc", "a", 4),  # the text never shows a stop string, whatever was left out of it
        ("cd", "ab", 5),  # it ends in the last allowed token
        ("<|im_start|>x", "abcd", None),
        ("start", "abcd", None),
    ],
)
def test_stop_strings_match_special_tokens_and_the_last_token(stop, text, num_tokens):
    result = result_of(Request(prompt="q", stop=[stop]), ["a", "b", "<|im_start|>", "c", "d"])
    ending = (FinishReason.STOP_WORDS, stop) if num_tokens else (FinishReason.LENGTH, None)
    assert (result.text, len(result.output_token_ids[0])) == (text, num_tokens or 5)
    assert (result.finish_reason, result.stop_reason) == ending


def test_a_special_token_that_the_model_spells_out_stops_it_too():
    assert result_of(Request(prompt="q", stop=["</s>"]), [*"a</s>bc"]).text == "a"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "a a"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, " a a"),
        ({"guided_decoding": GuidedDecoding(choice=[" a a"])}, " a a"),
    ],
)
def test_only_a_new_and_unguided_message_loses_sentencepieces_leading_space(fields, text):
    request = Request(messages=[QUESTION, {"role": "assistant", "content": "b"}], **fields)
    assert result_of(request, ["▁a", "▁a"], "sentencepiece").text == text
