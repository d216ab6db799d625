"""What the served model is for, which decides the parts of the page."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from orchestrator.inputs.input_processor import InputProcessor

ModelTask = Literal["generate", "embed", "score", "transcribe"]


def model_task(input_processor: "InputProcessor") -> ModelTask:
    if input_processor.pooling_processor:
        return "score" if input_processor.pooling_processor.scores_by_default else "embed"
    return "transcribe" if input_processor.limits.kind == "speech_to_text" else "generate"
