"""Prepares what will turn a request's output tokens into text, reasoning and tool calls."""

from baton.messages import Task
from baton.request import Request
from orchestrator.answers.answer import NewTranscript
from orchestrator.answers.text import Detokenizer
from orchestrator.answers.transcript import Transcript
from orchestrator.intake.tokenizer import PromptTokenizer


def transcript_maker(request: Request, task: Task, tokenizer: PromptTokenizer | None) -> NewTranscript | None:
    """Returns a function that makes each sequence's transcript, or None if the answer has no text."""
    if tokenizer is None or task.pooling:
        return None
    prompt = task.without_virtual(task.prompt)
    new_reader = tokenizer.chat.reader_maker(request, prompt)

    def new_transcript(index: int) -> Transcript:
        detokenizer = Detokenizer(tokenizer.whole_tokens, continues=[] if request.messages else prompt)
        call_id_seed = f"{task.sampling.seed} {len(task.prompt)} {index}"  # a chat's turns differ in length
        return Transcript(request, task, index, detokenizer, new_reader(call_id_seed) if new_reader else None)

    return new_transcript
