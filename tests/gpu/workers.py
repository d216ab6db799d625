"""The small model and the workers of the tests that run a `Pipeline` on one GPU."""

from benchmarks.model_specs import change_spec
from tests.gpu.sizes import by_size
from tests.support.pipeline import TINY_SPEC, varied_requests, worker

SPEC = by_size(
    change_spec(
        TINY_SPEC,
        vocab_size=32000,
        hidden_size=1024,
        intermediate_size=2816,
        num_layers=4,
        num_heads=8,
        head_dim=128,
        max_positions=4096,
    ),
    tiny=change_spec(TINY_SPEC, num_layers=3, intermediate_size=128, max_positions=48),
)
ON_GPU = {
    "spec": SPEC,
    "device": "cuda",
    "environment": {},
    "staging_bytes": by_size(1 << 20, tiny=8192),
}
LENGTHS = by_size(
    [1, 15, 16, 17, 33, 64, 65, 100, 127, 128, 129, 255, 300, 512, 700, 1025, 2048],
    tiny=[1, 33, 40],
)
SMALL_CHUNK = by_size(200, tiny=8)


def gpu_worker(**settings):
    defaults = by_size({"pool_tokens": 32768}, tiny={"max_batch_size": 2, "max_num_tokens": 16})
    return worker(**defaults | settings)


def make_requests(seed, lengths):
    return varied_requests(seed, lengths, SPEC.vocab_size, max_tokens=by_size(12, tiny=5))
