"""TransformersModel: transformers' own module for a model, as a runner can step it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from model_engine.config.cache_spec import KvSpec
from model_engine.kernels.attention_backend import LayerCache
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.fallback.loading import load_module, move_to_kernels
from model_engine.models.fallback.self_check import check_against_transformers
from model_engine.models.fallback.torch_calls import PAGED_ATTENTION
from model_engine.models.interface import LanguageModel


class _BackboneFinished(Exception):
    """Ends a forward pass before the LM head. Its argument is the backbone's output."""


class TransformersModel(LanguageModel):
    """A causal model with no file of its own. vLLM's counterpart is TransformersForCausalLM.

    A runner needs the logits of only some rows. So the module's forward pass runs twice: once up to
    the end of its *backbone*, the part with the layers, and once with the backbone skipped.
    """

    can_be_captured = False  # transformers' Python may branch on a tensor's values

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        fallback = loader.spec.fallback
        assert fallback
        self._module = load_module(loader, fallback)
        self._mode = move_to_kernels(self._module, loader, fallback)
        self._backbone = self._module.get_submodule(fallback.backbone)
        self._embed_tokens = self._module.get_input_embeddings()
        self.supports_sdpa = self._module._supports_sdpa
        parameters = inspect.signature(self._module.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.is_batch_invariant = check_against_transformers(self)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        self.debug_tensors.begin_step(token_ids=token_ids, positions=positions)
        embed = self._embed_tokens.forward

        def embed_and_merge(*args: Any, **kwargs: Any) -> Tensor:
            embeddings = embed(*args, **kwargs)
            rows = embeddings.view(len(token_ids), -1)
            merged = self.kernels.merge_inputs_embeds(rows, 1.0, token_ids, inputs_embeds)
            return merged.view(embeddings.shape)

        with _replace_forward(self._embed_tokens, embed_and_merge):
            # A row from `inputs_embeds` has a negative ID, and a padding row a negative position.
            specs = cast(Sequence[KvSpec], self.spec.cache.layers)
            return self.run_backbone(token_ids.clamp(min=0), positions.clamp(min=0), specs, caches)

    def logits(self, hidden_states: Tensor) -> Tensor:
        output = self._output_class(last_hidden_state=hidden_states[:, None])
        zeros = hidden_states.new_zeros(len(hidden_states), 1, dtype=torch.int64)
        with _replace_forward(self._backbone, lambda *args, **kwargs: output):
            logits = self._forward(input_ids=zeros, position_ids=zeros).logits
        # This is a copy, because a tensor from inference mode cannot be changed in place.
        logits = logits[:, 0, : self.spec.vocab_size].to(torch.float32, copy=True)
        return self.debug_tensors("logits", logits)

    def run_backbone(
        self,
        token_ids: Tensor,
        positions: Tensor,
        specs: Sequence[KvSpec],
        caches: Sequence[LayerCache],
        num_past_tokens: int = 0,
        noise: float = 0.0,
    ) -> Tensor:
        """Returns the backbone's output for each row.

        Only the self-check sets the last two: the length that transformers' own cache then claims,
        and a relative error for attention's inputs.
        """
        run = self._backbone.forward

        def run_and_stop(*args: Any, **kwargs: Any) -> None:
            raise _BackboneFinished(run(*args, **kwargs))

        inputs: dict[str, Any] = {
            "input_ids": token_ids[:, None],
            "position_ids": positions[:, None],
        }
        if num_past_tokens:
            cache: Any = DynamicCache(config=self._module.config)
            cache.get_seq_length = cache.get_query_offset = lambda *args, **kwargs: num_past_tokens
            inputs[self._cache_name] = cache
        self._mode.begin_step(specs, caches, noise)
        try:
            with _replace_forward(self._backbone, run_and_stop):
                self._forward(**inputs)
        except _BackboneFinished as finished:
            [output] = finished.args
        self._output_class = type(output)
        self.final_hidden_size = output.last_hidden_state.shape[-1]
        return output.last_hidden_state[:, 0]

    def compute_reference_logits(self, token_ids: Tensor, attn_implementation: str) -> Tensor:
        """Returns one sequence's logits with transformers' own attention, masks and cache.

        The second half follows the first through that cache, as it would in `generate`.
        """
        configs = [module.config for module in self._module.modules() if hasattr(module, "config")]
        cache = None
        logits = []
        try:
            for config in configs:
                config._attn_implementation = attn_implementation
            for half in token_ids[None].chunk(2, dim=1):
                output = self._forward(input_ids=half, use_cache=True, **{self._cache_name: cache})
                cache = output[self._cache_name]
                logits.append(output.logits[0, :, : self.spec.vocab_size].float())
        finally:
            for config in configs:
                config._attn_implementation = PAGED_ATTENTION
        return torch.cat(logits)

    def _forward(self, use_cache: bool = False, **inputs: Any) -> Any:
        with torch.inference_mode(), self._mode:
            return self._module(**inputs, use_cache=use_cache)


@contextmanager
def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
