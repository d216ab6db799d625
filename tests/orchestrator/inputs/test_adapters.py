"""Which adapter files are refused, what the registry keeps, and who gets a LoRA slot."""

import json
import pickle

import pytest
import safetensors.torch
import torch

from baton import Adapter, InvalidRequestError, load_config
from baton.messages import LoraWeights, RequestKey, TokenizedRequest
from benchmarks.model_specs import change_spec
from benchmarks.random_lora import random_lora, save_lora_files
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest
from model_engine.scheduler.scheduler import Scheduler
from orchestrator.inputs.adapters.registry import AdapterRegistry
from tests.support.pipeline import TINY_SPEC

CONFIG, WEIGHTS = random_lora(TINY_SPEC, rank=4, seed=0)
FIRST_TENSOR = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def make_registry(**settings):
    cluster_config = load_config({"model": "base", "lora_config": {"max_loras": 1} | settings})
    return AdapterRegistry(cluster_config, TINY_SPEC)


def config(**changes):
    return json.dumps(json.loads(CONFIG) | changes).encode()


def weights(changes):
    tensors = safetensors.torch.load(WEIGHTS) | changes
    return safetensors.torch.save(
        {name: tensor for name, tensor in tensors.items() if tensor is not None}
    )


def weights_for_model(**shape):
    return random_lora(change_spec(TINY_SPEC, **shape), rank=4, seed=0)[1]


REFUSED = {
    r"another model \('big'\): its .*q_proj is 64 x 128, not 64 x 64": (
        config(base_model_name_or_path="big"),
        weights_for_model(hidden_size=128),
    ),
    "another model: this one has no place for .*layers.2": (
        CONFIG,
        weights_for_model(num_layers=3),
    ),
    "another model: it has 1 layers, not 2": (
        config(target_modules=["q_proj"]),
        weights_for_model(num_layers=1),
    ),
    "another model: its rows are 32 wide, not 64": (
        config(peft_type="PROMPT_TUNING"),
        safetensors.torch.save({"prompt_embeddings": torch.ones(3, 32)}),
    ),
    "the matrix prompt_embeddings": (config(peft_type="PROMPT_TUNING"), WEIGHTS),
    "rank is 65, and lora_config.max_lora_rank is 64": random_lora(TINY_SPEC, rank=65, seed=0),
    "has the rank 4, but its config says 8": (config(r=8), WEIGHTS),
    "'use_dora' in adapter_config.json is not supported": (config(use_dora=True), WEIGHTS),
    "'modules_to_save'": (config(modules_to_save=["lm_head"]), WEIGHTS),
    "'arrow_config'": (config(arrow_config={"top_k": 3}), WEIGHTS),
    r"\$.bias": (config(bias="all"), WEIGHTS),
    "'IA3'": (config(peft_type="IA3"), WEIGHTS),
    "init_lora_weights changes the base model": (config(init_lora_weights="pissa"), WEIGHTS),
    "take module names": (config(alpha_pattern={"(a+)+$": 1}), WEIGHTS),
    "finite lora_alpha": (config(lora_alpha=float("nan")), WEIGHTS),
    "stays within float32": (config(lora_alpha=1e45), WEIGHTS),
    "not valid JSON": (b"{", WEIGHTS),
    "at most 256 KiB": (CONFIG + b" " * (1 << 18), WEIGHTS),
    "not a whole safetensors file": (CONFIG, pickle.dumps({FIRST_TENSOR: [1.0]})),
    "adapter_model.safetensors is not a whole": (CONFIG, WEIGHTS[:-1]),
    "finite floats": (CONFIG, weights({FIRST_TENSOR: torch.full((4, 64), torch.inf)})),
    "needs the two matrices": (CONFIG, weights({FIRST_TENSOR: None})),
    "lm_head.lora_A.weight' is not supported": (
        CONFIG,
        weights({"lm_head.lora_A.weight": torch.ones(4, 64)}),
    ),
    "at least one pair": (CONFIG, safetensors.torch.save({})),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_adapter_that_does_not_fit_is_refused_by_name(cause):
    with pytest.raises(InvalidRequestError, match=f"^the adapter 'mine' is refused: .*{cause}"):
        make_registry().load("mine", *REFUSED[cause])


@pytest.mark.parametrize(
    ("name", "cause"), [("base", "own name"), ("", "ASCII"), ("a\nb", "ASCII")]
)
def test_a_bad_name_is_refused(name, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        make_registry().load(name, CONFIG, WEIGHTS)


def test_a_cluster_without_slots_says_how_to_get_some():
    with pytest.raises(InvalidRequestError, match=r"start it with lora_config\.max_loras"):
        make_registry(max_loras=0).load(1, CONFIG, WEIGHTS)


def test_the_digest_covers_the_scale_and_not_how_the_config_is_saved():
    def digest(config_file):
        return make_registry().load(1, config_file, WEIGHTS).digest

    assert (
        digest(CONFIG)
        == digest(CONFIG.decode().encode("utf-8-sig"))
        == digest(CONFIG.decode().encode("utf-16"))
    )
    assert digest(CONFIG) != digest(config(lora_alpha=2))


def test_task_ids_belong_to_a_salt_and_are_evicted_oldest_first_but_names_stay():
    registry = make_registry(host_cache_size=3 * len(WEIGHTS))

    def has(task_id, salt="ours"):
        try:
            return bool(registry.find(Adapter(task_id=task_id), salt))
        except InvalidRequestError:
            return False

    registry.load("named", CONFIG, WEIGHTS)
    for task_id in (1, 2):
        registry.load(task_id, CONFIG, WEIGHTS, "ours")
    assert (has(1), has(1, "theirs")) == (True, False)
    registry.load(3, CONFIG, WEIGHTS, "ours")
    assert [has(1), has(2), has(3)] == [True, False, True]
    for name in ("second", "third", "third"):
        registry.load(name, CONFIG, WEIGHTS)
    assert (list(registry.by_name), has(1), has(3)) == (["named", "second", "third"], False, False)
    with pytest.raises(InvalidRequestError, match="host_cache_size"):
        registry.load(4, CONFIG, WEIGHTS)


def test_a_folder_with_only_a_pickle_or_a_missing_file_is_refused(tmp_path):
    folder = save_lora_files(tmp_path, CONFIG, WEIGHTS)
    assert Adapter.read(folder, task_id=1) == Adapter(task_id=1, config=CONFIG, weights=WEIGHTS)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(InvalidRequestError, match="is a pickle"):
        Adapter.read(folder, task_id=1)
    with pytest.raises(InvalidRequestError, match=r"cannot read .*adapter_config\.json"):
        Adapter.read(folder / "nothing", task_id=1)


def test_short_requests_for_the_adapter_that_has_the_slot_do_not_starve_another():
    scheduler = Scheduler(KvCacheManager(200, 16), 8, 256, max_loras=1)
    first_token_steps = {}

    def add(global_id, digest, length):
        lora = LoraWeights(digest, {}, b".") if digest else None
        tokenized = TokenizedRequest(list(range(length)), max_tokens=4, lora=lora)
        scheduler.add(EngineRequest(RequestKey(global_id, 0), tokenized, [[]]))

    add(0, b"popular", 2)
    add(1, b"rare", 200)
    add(2, None, 2)
    for step in range(6):
        add(10 + step, b"popular", 2)
        plan = scheduler.schedule()
        for token in scheduler.apply(
            [0] * sum(len(chunk.all_sampling_metadata) for chunk in plan.chunks)
        ):
            first_token_steps.setdefault(token.key.global_id, step)
    assert first_token_steps == {0: 0, 2: 0, 1: 4}
