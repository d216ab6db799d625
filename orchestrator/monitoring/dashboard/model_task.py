"""What the served model is for, which decides the parts of the page."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from orchestrator.inputs.input_processor import Intake

ModelTask = Literal["generate", "embed", "score", "transcribe"]


def model_task(intake: "Intake") -> ModelTask:
    if intake.texts:
        return "score" if intake.texts.scores_by_default else "embed"
    return "transcribe" if intake.limits.kind == "speech_to_text" else "generate"
