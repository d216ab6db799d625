"""Small tokenizers of each common design, with a chat template in Qwen 3's manner."""

from functools import cache

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from orchestrator.inputs.tokenizer import PromptTokenizer

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<image>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
ORDINARY = ["<b>", "\n\n"]  # added tokens that give a chat no structure
DESIGNS = ["byte level", "sentencepiece", "unigram"]

TEMPLATE = """<s>
{%- if tools %}<|im_start|>system
{{ tools | tojson(ensure_ascii=true) }}<|im_end|>{% endif %}
{%- for doc in documents or [] %}{{ doc.text }}{% endfor %}{{ greeting }}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ '\n\n' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {%- if m.role == 'tool' %}<tool_response>{{ m.tool_call_id }} {{ m.content }}</tool_response>
    {%- elif m.content is not string %}
        {%- for part in m.content %}{{ (part.text or '<image>') | trim }}{% endfor %}
    {%- elif m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] }}
    {%- else %}{{ m.content }}{% endif %}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{{ c.id }}
    {%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}"""

_CHARACTERS = [chr(code) for code in range(33, 127)] + ["▁", "\n"]
_MERGES = [("▁", "a"), ("a", "<"), (">", "b"), ("<", "|")]


def bare_backend(design):
    """Builds a tokenizer without added tokens, to which everything is plain text."""
    if design == "byte level":
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        backend = Tokenizer(models.BPE(vocabulary, [("<", "|")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        return backend
    pieces = ["<unk>", *_CHARACTERS, *map("".join, _MERGES)]
    if design == "unigram":  # as T5's, whose vocabulary has the special tokens
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces + SPECIAL], unk_id=0))
        backend.normalizer = normalizers.NFKC()
    else:
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        backend = Tokenizer(models.BPE(vocabulary, _MERGES, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    return backend


@cache
def reference(design, template=TEMPLATE, frame="<s> $A"):
    """Builds transformers' tokenizer. `frame` says which special tokens it puts around a text."""
    backend = bare_backend(design)
    strips = design == "sentencepiece"  # as Phi-3's
    backend.add_special_tokens(
        [AddedToken(token, rstrip=strips, normalized=False) for token in SPECIAL]
    )
    backend.add_tokens(
        [AddedToken(token, normalized=design == "unigram") for token in TAGS + ORDINARY]
    )
    ends = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@cache
def prompt_tokenizer(design, template=TEMPLATE, frame="<s> $A"):
    return PromptTokenizer(reference(design, template, frame), None)
