"""Knows which adapters one worker process has, so that each travels to it once."""

from dataclasses import replace

from baton.messages import Command, DropLora, Lora, TaskCommand


class Deliveries:
    def __init__(self) -> None:
        self._sizes: dict[bytes, int] = {}  # by digest, the least recently used first
        self._num_bytes = 0

    def commands_for(self, command: TaskCommand, lora: Lora, max_bytes: int) -> list[Command]:
        if size := self._sizes.pop(lora.digest, 0):
            self._sizes[lora.digest] = size
            return [replace(command, task=replace(command.task, lora=Lora(lora.digest, {}, b"")))]
        drops: list[Command] = []
        self._num_bytes += len(lora.weights)
        while self._sizes and self._num_bytes > max_bytes:
            drops.append(DropLora(oldest := next(iter(self._sizes))))
            self._num_bytes -= self._sizes.pop(oldest)
        self._sizes[lora.digest] = len(lora.weights)
        return [*drops, command]
