"""The GPU's sampler: samples a whole batch on the device, so that a step never waits for the host.

A sampling parameter (a field of `SamplingParams`) is implemented in two places, which must agree:
here, and for the host in `sampler.py`. This file packs each parameter into a column of a table,
which a Triton kernel reads by name: `kernels/cuda/penalties.py` for penalties and bans, and
`kernels/cuda/sampling.py` for temperature, top_k, top_p and min_p.
"""

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.penalties import FINAL_START, NUM_FINAL, penalise
from model_engine.kernels.cuda.sampling import draw_tokens
from model_engine.kernels.device_lists import DeviceLists, ListPrefix
from model_engine.kernels.upload import upload
from model_engine.sampling.sampler import keyed_uniform
from model_engine.step_plan import NO_HISTORY, SamplingMetadata

_FIRST_MAX_SEQUENCES = 256
_FIRST_MAX_TOKENS = 1 << 20


class CudaSampler:
    """Samples a batch's next tokens on the GPU.

    Keeps on the device the tokens that it drew last, and the histories of the sequences that have penalties.
    """

    def __init__(self, device: torch.device) -> None:
        self.last_drawn = torch.zeros(1, dtype=torch.int64, device=device)
        self._device = device
        self._histories = DeviceLists(device, _FIRST_MAX_SEQUENCES, _FIRST_MAX_TOKENS)

    def sample(
        self, logits: Tensor, draws: list[SamplingMetadata], carried_from: list[int | None]
    ) -> Tensor:
        """A token for each row, or -1 where there is none to be had. The logits are overwritten.

        A draw that is carried from one of the step before has that one's token as its newest output.
        """
        if any(draw.banned_ids or draw.sampling.has_penalties for draw in draws):
            self._penalise(logits, draws, carried_from)
        settings: list[float] = []
        for draw in draws:
            sampling = draw.sampling
            uniform = keyed_uniform(sampling.seed, draw.sequence_index, draw.position)
            settings += (  # in the order of the columns in kernels/cuda/sampling.py
                sampling.temperature,
                sampling.top_k,
                sampling.top_p,
                sampling.min_p,
                uniform,
            )
        self.last_drawn = draw_tokens(
            logits, upload(np.fromiter(settings, np.float64, len(settings)), self._device)
        )
        return self.last_drawn

    def _penalise(
        self, logits: Tensor, draws: list[SamplingMetadata], carried_from: list[int | None]
    ) -> None:
        rows: list[float] = []
        step_ids: list[int] = []
        histories: list[ListPrefix] = []
        for draw, carried in zip(draws, carried_from, strict=True):
            sampling = draw.sampling
            history = draw.history
            if not sampling.has_penalties:
                history = NO_HISTORY
                carried = None
            token_ids, prompt_length, num_final, draft_ids = history
            # The kernel appends a carried token itself, so most decodes upload no token.
            histories.append(((), token_ids, num_final if carried is None else num_final + 1))
            rows += (  # in the order of the columns in penalties.py
                sampling.repetition_penalty,
                sampling.presence_penalty,
                sampling.frequency_penalty,
                0,  # FINAL_START, which is filled in below
                num_final,
                prompt_length,
                len(step_ids),
                len(draft_ids),
                len(draw.banned_ids),
                -1 if carried is None else carried,
            )
            if draft_ids or draw.banned_ids:
                step_ids += *draft_ids, *draw.banned_ids
        table = np.fromiter(rows, np.float64, len(rows)).reshape(len(draws), -1)
        num_tokens = int(table[:, NUM_FINAL.value].sum()) + len(draws)
        table[:, FINAL_START.value] = self._update_histories(histories, num_tokens)
        final_ids = self._histories.buffer
        penalise(
            logits,
            rows=upload(table, self._device),
            final_ids=final_ids,
            # If there are none, the kernel reads none.
            step_ids=upload(np.array(step_ids, np.int32), self._device) if step_ids else final_ids,
            last_drawn=self.last_drawn,
        )

    def _update_histories(self, histories: list[ListPrefix], num_tokens: int) -> list[int]:
        """Gives where each one's final tokens start. Sequences that share a prefix can outgrow any first size."""
        if len(histories) > self._histories.max_lists or num_tokens > self._histories.max_items:
            max_lists = max(self._histories.max_lists, 2 * len(histories))
            max_items = max(self._histories.max_items, 2 * num_tokens)
            self._histories = DeviceLists(self._device, max_lists, max_items)
        return self._histories.update(histories)
