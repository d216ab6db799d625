"""The adapters that a worker has in host memory. The orchestrator decides when one goes."""

from dataclasses import replace

from baton.messages import Lora, TaskCommand


class LoraStore:
    def __init__(self) -> None:
        self._loras: dict[bytes, Lora] = {}

    def completed(self, command: TaskCommand) -> TaskCommand:
        """Its task then has the weights, and so can outlive a `drop`."""
        if (lora := command.task.lora) is None:
            return command
        if lora.weights:
            self._loras[lora.digest] = lora
        return replace(command, task=replace(command.task, lora=self._loras[lora.digest]))

    def drop(self, digest: bytes) -> None:
        del self._loras[digest]
