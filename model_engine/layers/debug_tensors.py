"""Debug tensors: host copies of named tensors from a model's latest steps."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from baton.config import DebugConfig
from baton.errors import ConfigError


class DebugTensorRecorder:
    """Records the tensors that `debug_tensor_names` lists, for the last `num_steps` steps.

    If there are any names, a model must run its Python in every step, so it is neither replayed nor
    run from CUDA graphs.
    """

    def __init__(self, names: Collection[str] = (), num_steps: int = 0) -> None:
        self.names = frozenset(names)
        self._steps: deque[tuple[int, dict[str, list[Tensor]]]] = deque(maxlen=num_steps)

    @classmethod
    def from_config(cls, config: DebugConfig, known: Sequence[str]) -> "DebugTensorRecorder":
        """Returns a recorder, or raises ConfigError if the config has a name not in `known`."""
        for name in config.debug_tensor_names:
            if name not in known:
                raise ConfigError(
                    f"debug_tensor_names has {name!r}, and the model has {', '.join(known)}"
                )
        return cls(config.debug_tensor_names, config.debug_tensors_max_iterations)

    def begin_step(self, **inputs: Tensor) -> None:
        """Starts a new step, and records those of its inputs that are wanted."""
        if self.names:
            number = self._steps[-1][0] + 1 if self._steps else 0
            self._steps.append((number, defaultdict(list)))
            for name, tensor in inputs.items():
                self(name, tensor)

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """Records a copy of the tensor if its name is wanted, and returns the tensor."""
        if name in self.names:
            _, tensors = self._steps[-1]
            tensors[name].append(tensor.to("cpu", copy=True))
        return tensor

    def clear(self) -> None:
        self._steps.clear()

    def get_tensors(self) -> dict[str, Tensor]:
        """Returns the recorded tensors under the keys `<step>.<name>`. Any thread may call it."""
        return {
            f"{number}.{name}": torch.cat(parts)
            for number, tensors in self._steps.copy()
            for name, parts in tensors.copy().items()
            if parts
        }
