"""The GPU's sampler: samples a whole batch on the device, so that a step never waits for the host.

A sampling parameter (a field of `SamplingParams`) is implemented in two places, which must agree:
here, and for the host in `sampler.py`. This file packs each parameter into a column of a table,
which a Triton kernel reads by name: `kernels/cuda/penalties.py` for penalties and bans, and
`kernels/cuda/sampling.py` for temperature, top_k, top_p and min_p.
"""

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.penalties import FINAL_START, NUM_FINAL, apply_penalties
from model_engine.kernels.cuda.sampling import sample_tokens
from model_engine.kernels.device_lists import DeviceLists, ListPrefix
from model_engine.kernels.upload import upload
from model_engine.sampling.sampler import keyed_uniform
from model_engine.step_plan import NO_HISTORY, SamplingMetadata

_INITIAL_MAX_SEQUENCES = 256
_INITIAL_MAX_TOKENS = 1 << 20


class CudaSampler:
    """Samples a batch's next tokens on the GPU.

    It keeps on the device the tokens that it sampled last, and the token histories of the
    sequences that have penalties.
    """

    def __init__(self, device: torch.device) -> None:
        self.last_sampled = torch.zeros(1, dtype=torch.int64, device=device)
        self._device = device
        self._histories = DeviceLists(device, _INITIAL_MAX_SEQUENCES, _INITIAL_MAX_TOKENS)

    def sample(
        self,
        logits: Tensor,
        metadatas: list[SamplingMetadata],
        prev_sample_indices: list[int | None],
    ) -> Tensor:
        """Returns a token for each row, or -1 if its best score is not finite. Overwrites `logits`.

        With overlap scheduling, a row's newest output may still be unknown to the host. The row's
        entry in `prev_sample_indices` is then that token's index in the previous call's result.
        """
        if any(metadata.banned_ids or metadata.sampling.has_penalties for metadata in metadatas):
            self._apply_penalties(logits, metadatas, prev_sample_indices)
        settings: list[float] = []
        for metadata in metadatas:
            sampling = metadata.sampling
            uniform = keyed_uniform(sampling.seed, metadata.sequence_index, metadata.position)
            settings += (  # in the order of the columns in kernels/cuda/sampling.py
                sampling.temperature,
                sampling.top_k,
                sampling.top_p,
                sampling.min_p,
                uniform,
            )
        table = np.fromiter(settings, np.float64, len(settings))
        self.last_sampled = sample_tokens(logits, upload(table, self._device))
        return self.last_sampled

    def _apply_penalties(
        self,
        logits: Tensor,
        metadatas: list[SamplingMetadata],
        prev_sample_indices: list[int | None],
    ) -> None:
        """Applies each row's penalties and bans to its logits, in place."""
        rows: list[float] = []
        step_ids: list[int] = []  # each row's draft tokens, and then its banned tokens
        histories: list[ListPrefix] = []
        for metadata, carried in zip(metadatas, prev_sample_indices, strict=True):
            sampling = metadata.sampling
            history = metadata.history
            if not sampling.has_penalties:
                history = NO_HISTORY
                carried = None
            token_ids, prompt_length, num_final, draft_ids = history
            # The kernel appends a carried token itself, so most decodes upload no token.
            histories.append(((), token_ids, num_final if carried is None else num_final + 1))
            rows += (  # in the order of the columns in kernels/cuda/penalties.py
                sampling.repetition_penalty,
                sampling.presence_penalty,
                sampling.frequency_penalty,
                0,  # FINAL_START, which is filled in below
                num_final,
                prompt_length,
                len(step_ids),
                len(draft_ids),
                len(metadata.banned_ids),
                -1 if carried is None else carried,
            )
            if draft_ids or metadata.banned_ids:
                step_ids += *draft_ids, *metadata.banned_ids
        table = np.fromiter(rows, np.float64, len(rows)).reshape(len(metadatas), -1)
        num_tokens = int(table[:, NUM_FINAL.value].sum()) + len(metadatas)
        table[:, FINAL_START.value] = self._update_histories(histories, num_tokens)
        final_ids = self._histories.buffer
        apply_penalties(
            logits,
            rows=upload(table, self._device),
            final_ids=final_ids,
            # With no step IDs the kernel reads none, so any tensor will do.
            step_ids=upload(np.array(step_ids, np.int32), self._device) if step_ids else final_ids,
            last_sampled=self.last_sampled,
        )

    def _update_histories(self, histories: list[ListPrefix], num_tokens: int) -> list[int]:
        """Uploads the histories' new tokens, and returns where each history starts on the device.

        The buffer grows as needed, because sequences that share a prefix can outgrow any size.
        """
        if len(histories) > self._histories.max_lists or num_tokens > self._histories.max_items:
            max_lists = max(self._histories.max_lists, 2 * len(histories))
            max_items = max(self._histories.max_items, 2 * num_tokens)
            self._histories = DeviceLists(self._device, max_lists, max_items)
        return self._histories.update(histories)
