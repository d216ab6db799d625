"""`truncate_prompt_tokens`, against transformers' truncation on the left."""

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from baton import InvalidRequestError, Request
from tests.support.input_processors import make_input_processor
from tests.support.models import save_tiny_model

CONTEXT = 64
TEXT = "The runner hands the baton to her teammate before the exchange zone ends. " * 20
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The input processor and transformers' tokenizer of a model that adds a BOS token."""
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"))
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    bos = tokenizer.convert_ids_to_tokens(0)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, 0)]
    )
    tokenizer.save_pretrained(folder)
    return make_input_processor(folder, max_seq_len=CONTEXT), tokenizer


def truncate(input_processor, count, **fields):
    request = Request(truncate_prompt_tokens=count, **fields)
    return input_processor.process_request(request).tokenized.prompt_token_ids


@pytest.mark.parametrize("count", [2, 10, CONTEXT - 1])
def test_a_text_keeps_its_end_and_its_bos_token(model, count):
    input_processor, tokenizer = model
    expected = tokenizer(TEXT, truncation=True, max_length=count).input_ids
    assert expected[0] == 0
    assert truncate(input_processor, count, prompt=TEXT) == expected


def test_a_chat_and_token_ids_keep_their_ends(model):
    input_processor, tokenizer = model
    whole = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    kept = truncate(input_processor, 20, messages=MESSAGES)
    assert (len(kept), kept[1:]) == (20, whole[-19:])
    assert truncate(input_processor, 2, input_token_ids=[5, 6, 7]) == [6, 7]
    assert truncate(input_processor, 9, input_token_ids=[5, 6, 7]) == [5, 6, 7]
    assert truncate(input_processor, 3, input_token_ids=[0, 5, 6, 7]) == [0, 6, 7]


def test_minus_one_leaves_space_for_the_output(model):
    input_processor, _ = model
    request = Request(prompt=TEXT, max_tokens=10, truncate_prompt_tokens=-1)
    tokenized = input_processor.process_request(request).tokenized
    assert (len(tokenized.prompt_token_ids), tokenized.max_tokens) == (CONTEXT - 10, 10)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"truncate_prompt_tokens": 0}, "at least 1, or -1"),
        ({"truncate_prompt_tokens": -1, "max_tokens": CONTEXT}, "no room"),
        ({"truncate_prompt_tokens": 5, "position_ids": [0] * 5}, "position_ids cannot be used"),
        ({"truncate_prompt_tokens": 5, "prompt": "a" * 3_000_000}, "up to 2097152 characters"),
    ],
)
def test_what_cannot_be_truncated_is_refused(model, fields, cause):
    input_processor, _ = model
    with pytest.raises(InvalidRequestError, match=cause):
        input_processor.process_request(Request(**{"prompt": TEXT} | fields))
