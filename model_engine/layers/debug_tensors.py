"""Keeps copies of named tensors from a model's latest steps, for debugging."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from baton.config import DebugConfig
from baton.errors import ConfigError


class DebugTensorRecorder:
    """With any names, a model must run its Python in every step, so it is neither replayed nor run from graphs."""

    def __init__(self, names: Collection[str] = (), num_steps: int = 0) -> None:
        self.names = frozenset(names)
        self._steps: deque[tuple[int, dict[str, list[Tensor]]]] = deque(maxlen=num_steps)

    @classmethod
    def checked(cls, config: DebugConfig, known: Sequence[str]) -> "DebugTensorRecorder":
        for name in config.debug_tensor_names:
            if name not in known:
                raise ConfigError(
                    f"debug_tensor_names has {name!r}, and the model has {', '.join(known)}"
                )
        return cls(config.debug_tensor_names, config.debug_tensors_max_iterations)

    def begin_step(self, **inputs: Tensor) -> None:
        if self.names:
            number = self._steps[-1][0] + 1 if self._steps else 0
            self._steps.append((number, defaultdict(list)))
            for name, tensor in inputs.items():
                self(name, tensor)

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.names:
            _, tensors = self._steps[-1]
            tensors[name].append(tensor.to("cpu", copy=True))
        return tensor

    def clear(self) -> None:
        self._steps.clear()

    def kept(self) -> dict[str, Tensor]:
        """By step and name. Any thread may call it."""
        return {
            f"{number}.{name}": torch.cat(parts)
            for number, tensors in self._steps.copy()
            for name, parts in tensors.copy().items()
            if parts
        }
