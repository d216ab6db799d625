"""Loads an encoder-only (pooling) model, such as BERT, and builds its runner."""

from model_engine.checkpoint.files import Weights
from model_engine.engine import LoadedModel
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.bert import BertModel
from model_engine.models.interface import Model
from model_engine.runner.pooling_runner import PoolingRunner
from model_engine.scheduler.chunked_prefill import WholePrompts


class LoadedPoolingModel(LoadedModel):
    """A `LoadedModel` for embedding or reranking. It keeps no KV from one step to the next.

    Its attention is bidirectional, so a prompt is never chunked.
    """

    _chunking = WholePrompts

    def build_runner(self, num_blocks: int | list[int]) -> PoolingRunner:
        runner = PoolingRunner(self._encoder, KvTensors(self.layout, num_blocks, self.device))
        # One set of CPU kernels serves every size.
        runner.warm_up(self._settings.max_num_tokens if self.device.type == "cuda" else 1)
        self.debug_tensors.clear()
        return runner

    def _keep_model(self, model: Model, weights: Weights) -> None:
        assert isinstance(model, BertModel)
        self._encoder = model

    def _profile_run(self) -> None:
        if self.device.type == "cuda":
            # The import is here because it needs Triton.
            from model_engine.runner.cuda_self_check import require_correct_encoders_and_trees

            require_correct_encoders_and_trees(self.layout, self.kernels)
            self.build_runner(1)
