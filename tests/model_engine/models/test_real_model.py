"""A real model against transformers. Run with -s to see the measured errors."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.messages import TokenizedRequest
from orchestrator.hub.model_source import download
from tests.support.engine_harness import Harness, load_decoder, oracle_log_probs
from tests.support.models import REAL_MODEL
from tests.support.oracles import check_equals_generate
from tests.support.pipeline import worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


QUESTIONS = [
    "Why do leaves change colour in autumn?",
    "Write a four-line poem about a lighthouse.",
    "What is 17 times 23? Show your working.",
    "Translate into French: The train leaves at nine.",
    "Write a Python function that reverses a string.",
    "Give me three tips for sleeping better.",
    "Who painted the ceiling of the Sistine Chapel?",
    "Explain a hash table to a ten-year-old.",
    "I have eggs, rice and spinach. What can I cook?",
    "Draft a polite email that moves a meeting to Friday.",
    "How does a virus differ from a bacterium?",
    "Fix the grammar: Me and him goes to school yesterday.",
    "Plan a weekend in Lisbon on a small budget.",
    "¿Cuál es el río más largo de América del Sur?",
    "Write an SQL query that counts orders by customer.",
    "Tell me a story about a robot that is afraid of rain.",
    "My bicycle chain keeps slipping. What should I check?",
    "List the planets as a JSON array.",
    "Hi! 👋",
    (
        "Summarise: The council met on Monday and, after a long debate about cost, "
        "voted to repair the old bridge."
    ),
]


@pytest.fixture(scope="module")
def folder():
    return download("model", REAL_MODEL, ["config.json", "*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def requests(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return [TokenizedRequest(prompt, max_tokens=32) for prompt in prompts]


def decode(folder, dtype, requests, forced=None):
    outputs = Harness(load_decoder(folder, dtype), dtype).generate(requests, forced)
    return [output.token_ids for output in outputs], torch.stack(
        [output.log_probs for output in outputs]
    )


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def score_with_transformers(model, requests, outputs):
    pairs = zip(requests, outputs, strict=True)
    return torch.stack(
        [oracle_log_probs(model, tokenized.prompt_token_ids, output) for tokenized, output in pairs]
    )


@pytest.fixture(scope="module")
def in_float32(folder, model, requests):
    """Returns Baton's greedy outputs, its log-probs along them, and transformers' log-probs."""
    outputs, log_probs = decode(folder, torch.float32, requests)
    return outputs, log_probs, score_with_transformers(model, requests, outputs)


def test_float32_agrees_with_transformers(in_float32):
    outputs, log_probs, expected = in_float32
    error = (log_probs - expected).abs().max()
    print(f"\nfloat32: largest log-probability error over the whole vocabulary {error:.2e}")
    assert expected.shape[:2] == (20, 32)
    # Each token is transformers' best after the ones before it, so its greedy decoding agrees.
    assert outputs == expected.argmax(-1).tolist()
    assert error <= 1e-3


def test_bfloat16_errs_less_than_transformers(folder, requests, in_float32):
    outputs, _, expected = in_float32
    ours = (decode(folder, torch.bfloat16, requests, forced=outputs)[1] - expected).abs()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs = (score_with_transformers(model, requests, outputs) - expected).abs()
    for name, errors in [("Baton", ours), ("transformers", theirs)]:
        print(
            f"\nbfloat16, {name}: log-probability error, "
            f"mean {errors.mean():.2e}, largest {errors.max():.2e}"
        )
    assert ours.mean() < theirs.mean()
    assert ours.max() < theirs.max()


def test_beams_penalties_and_bans_equal_transformers_across_the_split(folder, model, requests):
    prompt = requests[2].prompt_token_ids
    settings = worker(pool_tokens=1024, dtype="float32")
    with Serving(folder, context=[settings], generation=[settings]) as split:
        check = partial(check_equals_generate, split, model, prompt, max_tokens=16)
        [plain] = check()
        outputs = [
            check(repetition_penalty=1.5),
            check(no_repeat_ngram_size=2),
            check(bad_words=[plain[:2], plain[5:6]]),
            check(beam_width=3),
            check(
                beam_width=3,
                length_penalty=0.5,
                repetition_penalty=1.3,
                no_repeat_ngram_size=2,
                bad_words=[plain[:3]],
            ),
        ]
    assert len({str(beams) for beams in [[plain], *outputs]}) == 6
