"""Prepares what will turn a request's output tokens into text, reasoning and tool calls."""

from baton.messages import TokenizedRequest
from baton.request import Request
from orchestrator.inputs.tokenizer import PromptTokenizer
from orchestrator.outputs.detokenizer import Detokenizer
from orchestrator.outputs.sequence_output import SequenceOutput, SequenceOutputFactory


def transcript_maker(
    request: Request, tokenized: TokenizedRequest, tokenizer: PromptTokenizer | None
) -> SequenceOutputFactory | None:
    """Returns a function that makes each sequence's transcript, or None if the answer has no text."""
    if tokenizer is None or tokenized.pooling:
        return None
    prompt = tokenized.without_virtual(tokenized.prompt)
    new_reader = tokenizer.chat.reader_maker(request, prompt)
    starts_new_message = request.messages and not request.chat_template_kwargs.get(
        "continue_final_message"
    )
    continues = [] if starts_new_message else prompt
    # a grammar counts the space in the first token too
    is_guided = request.guided_decoding is not None
    token_texts = tokenizer.token_texts

    def new_sequence_output(index: int) -> SequenceOutput:
        detokenizer = Detokenizer(token_texts, continues, keeps_leading_space=is_guided)
        # a chat's turns differ in length
        call_id_seed = f"{tokenized.sampling.seed} {len(tokenized.prompt)} {index}"
        reader = new_reader(call_id_seed) if new_reader else None
        return SequenceOutput(
            request, tokenized, index, detokenizer, reader, token_texts.special_tokens
        )

    return new_sequence_output
