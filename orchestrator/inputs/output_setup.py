"""Prepares what will turn a request's output tokens into text, reasoning and tool calls.

This is part of input processing because the choices depend on the prompt and the chat template.
"""

from baton.messages import TokenizedRequest
from baton.request import Request
from orchestrator.inputs.tokenizer import PromptTokenizer
from orchestrator.outputs.detokenizer import Detokenizer
from orchestrator.outputs.sequence_output import SequenceOutput, SequenceOutputFactory


def build_sequence_output_factory(
    request: Request, tokenized: TokenizedRequest, tokenizer: PromptTokenizer | None
) -> SequenceOutputFactory | None:
    """Returns a function that makes each SequenceOutput, or None if the output has no text."""
    if tokenizer is None or tokenized.pooling:
        return None
    prompt = tokenized.drop_virtual_tokens(tokenized.prompt_token_ids)
    new_parser = tokenizer.chat.make_parser_factory(request, prompt)
    continues_message = request.chat_template_kwargs.get("continue_final_message")
    starts_new_message = request.messages and not continues_message
    continues = [] if starts_new_message else prompt
    # A grammar has matched the space in the first token too, so the text must keep it.
    is_guided = request.guided_decoding is not None
    token_texts = tokenizer.token_texts

    def new_sequence_output(index: int) -> SequenceOutput:
        # The prompt's length gives each turn of a chat its own tool call IDs, even with one seed.
        call_id_seed = f"{tokenized.sampling.seed} {len(tokenized.prompt_token_ids)} {index}"
        return SequenceOutput(
            request,
            tokenized,
            index,
            detokenizer=Detokenizer(token_texts, continues, keeps_leading_space=is_guided),
            parser=new_parser(call_id_seed) if new_parser else None,
            special_tokens=token_texts.special_tokens,
        )

    return new_sequence_output
