"""How tensor parallelism and pipeline parallelism shard a model among a worker's ranks."""

from dataclasses import replace
from typing import NamedTuple

from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec


class Shard(NamedTuple):
    """One rank's place in a worker of `tp_size` times `pp_size` ranks, and its part of the model.

    Rank 0, the leader, is the first tensor rank of the *last* stage, because tokens are sampled
    there. Higher ranks have earlier stages.
    """

    tp_size: int = 1
    pp_size: int = 1
    rank: int = 0

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.pp_size - 1 - self.rank // self.tp_size

    @property
    def is_last_stage(self) -> bool:
        return self.rank < self.tp_size

    def all_shards(self) -> list["Shard"]:
        """Returns the shards of all the worker's ranks, in rank order."""
        return [self._replace(rank=rank) for rank in range(self.tp_size * self.pp_size)]

    def local_range(self, size: int) -> range:
        """Returns this rank's range of a dimension that the tensor ranks shard."""
        return split_evenly(size, self.tp_size)[self.tp_rank]

    def kv_heads(self, num_kv_heads: int) -> range:
        """Returns this rank's KV heads. With more ranks than KV heads, a head is replicated."""
        heads = self.local_range(num_kv_heads)
        return heads or range(heads.start, heads.start + 1)

    def layers(self, spec: ModelSpec) -> range:
        """Returns this stage's layers.

        If they do not divide evenly, the last stage has fewer, because it also has the LM head.
        """
        from_end = split_evenly(spec.num_layers, self.pp_size)[self.rank // self.tp_size]
        return range(spec.num_layers - from_end.stop, spec.num_layers - from_end.start)

    def cache_layers(self, spec: ModelSpec) -> range:
        """Returns this stage's layers of the cache. The last stage has those of any draft heads."""
        layers = self.layers(spec)
        return range(layers.start, len(spec.cache.layers)) if self.is_last_stage else layers

    def local_spec(self, spec: ModelSpec) -> ModelSpec:
        """Returns the spec of this rank's own layers and heads.

        It keeps all the cache groups, even those of which the rank has no layer.
        """
        all_caches = [spec.cache.layers[index] for index in self.cache_layers(spec)]
        caches = [
            replace(cache, num_kv_heads=len(self.kv_heads(cache.num_kv_heads)))
            for cache in all_caches
        ]
        experts = spec.experts
        if experts:
            pattern = tuple(map(experts.has_layer, self.layers(spec)))
            experts = replace(
                experts,
                layer_pattern=pattern,
                intermediate_size=len(self.local_range(experts.intermediate_size)),
            )
        return replace(
            spec,
            cache=replace(spec.cache, layers=tuple(caches)),
            num_layers=len(self.layers(spec)),
            num_heads=len(self.local_range(spec.num_heads)),
            num_kv_heads=len(self.kv_heads(spec.num_kv_heads)),
            intermediate_size=len(self.local_range(spec.intermediate_size)),
            other_parameters_per_layer=spec.other_parameters_per_layer // self.tp_size,
            experts=experts,
        )

    def weight_bytes(self, spec: ModelSpec, dtype_bytes: int) -> int:
        """Returns the size of this rank's weights, with any embeddings and LM head that it has."""
        num_tables = (self.pp_rank == 0) + self.is_last_stage
        num_tables = min(num_tables, 1) if spec.tie_word_embeddings else num_tables
        vocab_size = num_tables * len(self.local_range(spec.vocab_size))
        local_spec = replace(self.local_spec(spec), vocab_size=vocab_size, tie_word_embeddings=True)
        return local_spec.weight_bytes(dtype_bytes)


def split_evenly(size: int, count: int) -> list[range]:
    """Splits `range(size)` into `count` consecutive ranges, as evenly as possible."""
    return [range(size * index // count, size * (index + 1) // count) for index in range(count)]


def require_divisible(spec: ModelSpec, tp_size: int, pp_size: int) -> None:
    """Raises ConfigError unless the model can be sharded with these parallel sizes."""
    if spec.encoder and tp_size * pp_size > 1:
        raise ConfigError(
            "an encoder runs on one rank: leave out tensor_parallel_size and pipeline_parallel_size"
        )
    if spec.cache.hidden_state_layer is not None and tp_size * pp_size > 1:
        raise ConfigError(
            "with Medusa or Eagle, every worker has one rank: "
            "the only parallel size that works is 1"
        )
    if spec.fallback and pp_size > 1:
        raise ConfigError(
            "a model that runs as transformers' module has one stage: "
            "leave out pipeline_parallel_size"
        )
    if tp_size > 1 and len({layer.num_kv_heads for layer in spec.cache.layers}) > 1:
        raise ConfigError(
            "the model's layers differ in their number of KV heads, "
            "so the only tensor_parallel_size that works is 1"
        )
    num_heads = spec.num_heads
    num_kv_heads = spec.num_kv_heads
    valid_sizes = [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and max(size, num_kv_heads) % min(size, num_kv_heads) == 0
    ]
    if tp_size not in valid_sizes:
        raise ConfigError(
            f"tensor_parallel_size {tp_size} does not divide the model's {num_heads} heads "
            f"and {num_kv_heads} KV heads; "
            f"the sizes that work are {', '.join(map(str, valid_sizes))}"
        )
    if pp_size > spec.num_layers:
        raise ConfigError(
            f"pipeline_parallel_size {pp_size} is more than "
            f"the model's {spec.num_layers} layers; "
            f"the sizes that work are 1 to {spec.num_layers}"
        )
