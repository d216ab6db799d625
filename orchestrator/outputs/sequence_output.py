"""Gathers one sequence's tokens and text, and cuts them into results."""

from collections.abc import Callable, Mapping

from baton.messages import Token, TokenizedRequest
from baton.request import OutputConfig, Request
from baton.response import FinishReason, Logits, LogProb, Result, ToolCall
from orchestrator.outputs.copies import BLANK_RESULT, copy_with
from orchestrator.outputs.detokenizer import Detokenizer, StopStrings
from orchestrator.outputs.parsers.parsed_output import ParsedDelta, merged_calls
from orchestrator.outputs.parsers.reasoning_parser import ChatOutputParser


class SequenceOutput:
    def __init__(
        self,
        request: Request,
        tokenized: TokenizedRequest,
        index: int,
        detokenizer: Detokenizer | None = None,
        reader: ChatOutputParser | None = None,
        special_tokens: Mapping[int, str] | None = None,
    ) -> None:
        self.index = index
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | list[int] | None = None
        self._min_tokens = tokenized.sampling.min_tokens
        self._detokenizer = detokenizer
        self._reader = reader
        self._stop_strings = StopStrings(request.stop) if request.stop else None
        # their spellings by ID, which stop strings may have
        self._special_tokens = special_tokens or {}
        # These are signals, not text.
        self._silent_ids = (
            *tokenized.end_ids,
            *(word[0] for word in tokenized.stop_words if len(word) == 1),
            request.pad_id,
        )
        self._num_tokens = 0
        self._num_steps = 0
        self._repeats = request.return_all_generated_tokens
        self._outputs = _TokenOutputs(tokenized.output) if tokenized.output else None
        self._due_ids = (
            tokenized.prompt[tokenized.num_encoded :] if request.include_input_in_output else []
        )
        self._due_text = self._due_reasoning = ""
        self._due_calls: list[ToolCall] = []

    def add(self, token: Token) -> None:
        self._num_tokens += 1
        self._due_ids.append(token.token_id)
        self._num_steps += not token.follows_draft
        self.finish_reason = token.finish_reason
        self.stop_reason = token.stop_word
        if self._outputs:
            self._outputs.add(token)
        if self._detokenizer is None:
            return
        text = "" if token.token_id in self._silent_ids else self._detokenizer.push(token.token_id)
        if self._stop_strings:
            may_stop = self._num_tokens > self._min_tokens
            if token.token_id in self._special_tokens:
                text, stop_string = self._stop_strings.push_special(
                    self._special_tokens[token.token_id], may_stop
                )
            else:
                text, stop_string = self._stop_strings.push(text, may_stop)
            if stop_string and self.finish_reason in (None, FinishReason.LENGTH):
                self.finish_reason = FinishReason.STOP_WORDS
                self.stop_reason = stop_string
        self._write(text)
        if self.finish_reason:
            self.end(self.finish_reason)

    def end(self, reason: FinishReason) -> None:
        """Text that was held back, because it might have become a stop string or a tag, is due after all."""
        self.finish_reason = reason
        if self._stop_strings:
            self._write(self._stop_strings.flush())
        if self._reader:
            self._note(self._reader.flush())

    def take_result(self, is_last: bool) -> Result:
        will_repeat = self._repeats and not is_last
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
        if self._reader:
            result = copy_with(
                result, reasoning=self._due_reasoning, tool_calls=merged_calls(self._due_calls)
            )
            if not will_repeat:
                self._due_reasoning = ""
                self._due_calls = []
        return self._outputs.put_into(result, will_repeat) if self._outputs else result

    def _write(self, text: str) -> None:
        if self._reader:
            self._note(self._reader.push(text))
        else:
            self._due_text += text

    def _note(self, said: ParsedDelta) -> None:
        self._due_text += said.text
        self._due_reasoning += said.reasoning
        self._due_calls += said.tool_calls


SequenceOutputFactory = Callable[[int], SequenceOutput]  # takes the sequence's index


class _TokenOutputs:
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
            self._vocab_size = len(token.logits) // 4

    def put_into(self, result: Result, will_repeat: bool) -> Result:
        """Logits are too large to repeat, so there they wait for the last result."""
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
