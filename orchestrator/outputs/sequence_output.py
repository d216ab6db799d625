"""One sequence's output: its tokens, text, reasoning, tool calls and log-probs.

A token's text goes through the detokeniser, then the search for stop strings, then the parser for
reasoning and tool calls. What comes out is "due" until `take_result` puts it into a Result.
"""

from collections.abc import Callable, Mapping

from baton.messages import Token, TokenizedRequest
from baton.request import OutputConfig, Request
from baton.response import FinishReason, Logits, LogProb, Result, ToolCall
from orchestrator.outputs.copies import BLANK_RESULT, copy_with
from orchestrator.outputs.detokenizer import Detokenizer, StopStrings
from orchestrator.outputs.parsers.chat_output_parser import ChatOutputParser
from orchestrator.outputs.parsers.parsed_output import ParsedDelta, merge_tool_call_deltas

FLOAT32_BYTES = 4  # of a logit


class SequenceOutput:
    """Gathers one sequence's output, and cuts it into results. With no detokenizer it has no text.

    `special_tokens` has their spellings by ID, because a stop string may contain one.
    """

    def __init__(
        self,
        request: Request,
        tokenized: TokenizedRequest,
        index: int,
        detokenizer: Detokenizer | None = None,
        parser: ChatOutputParser | None = None,
        special_tokens: Mapping[int, str] | None = None,
    ) -> None:
        self.index = index
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | list[int] | None = None
        self._min_tokens = tokenized.sampling.min_tokens
        self._detokenizer = detokenizer
        self._parser = parser
        self._stop_strings = StopStrings(request.stop) if request.stop else None
        self._special_tokens = special_tokens or {}
        # End, stop and padding tokens add nothing to the text.
        stop_ids = [word[0] for word in tokenized.stop_words if len(word) == 1]
        self._silent_ids = (*tokenized.end_ids, *stop_ids, request.pad_id)
        self._num_tokens = 0
        self._num_steps = 0  # fewer than the tokens, with speculative decoding
        self._return_all_generated_tokens = request.return_all_generated_tokens
        self._scores = _TokenScores(tokenized.output_config) if tokenized.output_config else None
        self._due_ids: list[int] = []
        if request.include_input_in_output:
            self._due_ids = tokenized.prompt_token_ids[tokenized.num_encoder_tokens :]
        self._due_text = ""
        self._due_reasoning = ""
        self._due_calls: list[ToolCall] = []

    def add(self, token: Token) -> None:
        """Takes the next token. If that completes a stop string, it sets `finish_reason` itself."""
        self._num_tokens += 1
        self._due_ids.append(token.token_id)
        if not token.follows_draft:
            self._num_steps += 1
        self.finish_reason = token.finish_reason
        self.stop_reason = token.stop_word
        if self._scores:
            self._scores.add(token)
        if self._detokenizer is None:
            return
        text = "" if token.token_id in self._silent_ids else self._detokenizer.push(token.token_id)
        if self._stop_strings:
            may_stop = self._num_tokens > self._min_tokens
            if token.token_id in self._special_tokens:
                spelling = self._special_tokens[token.token_id]
                text, stop_string = self._stop_strings.push_special(spelling, may_stop)
            else:
                text, stop_string = self._stop_strings.push(text, may_stop)
            if stop_string and self.finish_reason in (None, FinishReason.LENGTH):
                self.finish_reason = FinishReason.STOP_WORDS
                self.stop_reason = stop_string
        self._add_text(text)
        if self.finish_reason:
            self.end(self.finish_reason)

    def end(self, reason: FinishReason) -> None:
        """Ends the sequence, and releases text held back as a possible stop string or tag."""
        self.finish_reason = reason
        if self._stop_strings:
            self._add_text(self._stop_strings.flush())
        if self._parser:
            self._add_parsed(self._parser.flush())

    def take_result(self, is_last: bool) -> Result:
        """Returns what is new since the last result, or all if return_all_generated_tokens."""
        will_repeat = self._return_all_generated_tokens and not is_last
        result = copy_with(
            BLANK_RESULT,
            output_token_ids=[self._due_ids.copy() if will_repeat else self._due_ids],
            text=self._due_text,
            sequence_index=self.index,
            decoding_iterations=self._num_steps,
        )
        if not will_repeat:
            self._due_ids = []
            self._due_text = ""
        if is_last:
            result = copy_with(
                result,
                is_sequence_final=True,
                finish_reason=self.finish_reason,
                stop_reason=self.stop_reason,
            )
        if self._parser:
            result = copy_with(
                result,
                reasoning=self._due_reasoning,
                tool_calls=merge_tool_call_deltas(self._due_calls),
            )
            if not will_repeat:
                self._due_reasoning = ""
                self._due_calls = []
        return self._scores.attach_to(result, will_repeat) if self._scores else result

    def _add_text(self, text: str) -> None:
        if self._parser:
            self._add_parsed(self._parser.push(text))
        else:
            self._due_text += text

    def _add_parsed(self, delta: ParsedDelta) -> None:
        self._due_text += delta.text
        self._due_reasoning += delta.reasoning
        self._due_calls += delta.tool_calls


SequenceOutputFactory = Callable[[int], SequenceOutput]  # takes the sequence's index


class _TokenScores:
    """The log-probs and logits of one sequence's tokens, for a request that asks for them."""

    def __init__(self, config: OutputConfig) -> None:
        self._config = config
        self._cum_log_prob = 0.0
        self._due_log_probs: list[LogProb] = []
        self._due_logits: list[bytes] = []
        self._vocab_size = 1

    def add(self, token: Token) -> None:
        if token.log_prob:
            self._due_log_probs.append(token.log_prob)
            self._cum_log_prob += token.log_prob.log_prob
        if token.logits:
            self._due_logits.append(token.logits)
            self._vocab_size = len(token.logits) // FLOAT32_BYTES

    def attach_to(self, result: Result, will_repeat: bool) -> Result:
        """Returns `result` with the scores that are due.

        Logits are too large to repeat, so with `will_repeat` they wait for the last result.
        """
        if self._config.log_probs is not None:
            result = copy_with(
                result, log_probs=[self._due_log_probs.copy()], cum_log_probs=[self._cum_log_prob]
            )
        if will_repeat:
            return result
        if self._due_logits:
            logits = Logits(vocab_size=self._vocab_size, data=b"".join(self._due_logits))
            result = copy_with(result, generation_logits=[logits])
        self._due_log_probs = []
        self._due_logits = []
        return result
