"""Measures latent, recurrent and sparse models on a CPU, against transformers' batched `generate`.

Both sides run in this process, with two threads and the same random weights. For each workload,
transformers gets the dtype, attention and experts that are fastest on this machine.

For a prompt's earlier tokens, Baton skips most of the last layer. That saves more here than in a
deep model, so each ratio is also given times (layers - 1) / layers, and the target applies to that.

A second table has what identical answers cost each kind's prefill: see `determinism_costs.py`.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from baton.config import KvCacheConfig
from baton.messages import RequestKey, Token, TokenizedRequest
from benchmarks.architecture_configs import KINDS, build_config_fields
from benchmarks.contenders import add_repeats
from benchmarks.determinism_costs import Forms, build_attention_forms, build_scan_forms
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.gpu.workloads import BatchWorkload
from benchmarks.kinds.turns import timed
from benchmarks.tables import median_and_range, print_header, print_row
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.model_spec import ModelSpec
from model_engine.engine import LoadedModel
from model_engine.models.resolve import build_model_spec
from model_engine.request import EngineRequest

_THREADS = 2
_STREAMS = 16
_CHUNK_TOKENS = 256  # a CPU worker's default `max_num_tokens`
_POOL_TOKENS = 8192
_WORKLOADS = [
    BatchWorkload("16 streams", _STREAMS, prompt_tokens=128, output_tokens=64),
    BatchWorkload("Prefill of 512", 1, prompt_tokens=512, output_tokens=1),
    BatchWorkload("Prefill of 2,048", 1, prompt_tokens=2048, output_tokens=1),
]
_STREAMS_TARGET = 2.0
_PREFILL_TARGET = 1.2
_TINY_DIVISOR = 16
_CHECKED_TOKENS = 16
# This bounds how far Baton's tokens are below transformers' best on average, in standard deviations
# of the logits. A token at random would be about 3 below.
_MAX_SHORTFALL = 0.2
# Keys in bfloat16 change a few of the tokens that an indexer selects, and a random model feels it.
_MAX_SPARSE_SHORTFALL = 0.5


class BatonEngine:
    """The scheduler and the runner of a mixed CPU worker, in bfloat16."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        settings = EngineSettings(
            spec=spec,
            checkpoint=folder,
            device="cpu",
            dtype="bfloat16",
            deterministic=True,
            threads=_THREADS,
            max_batch_size=_STREAMS,
            max_num_tokens=_CHUNK_TOKENS,
            kv_cache_config=KvCacheConfig(max_tokens=_POOL_TOKENS),
        )
        model = LoadedModel(settings)
        self.kernels = model.kernels
        _, free_bytes = model.measure_free_memory()
        num_blocks = model.count_blocks(free_bytes)
        self._runner = model.build_runner(num_blocks)
        self._scheduler = model.build_scheduler(num_blocks)
        self._global_ids = itertools.count()

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[list[int]]:
        torch.set_num_threads(1)  # as in a worker, whose kernels have threads of their own
        outputs: dict[RequestKey, list[int]] = {}
        for prompt in prompts:
            key = RequestKey(next(self._global_ids), 0)
            outputs[key] = []
            self._scheduler.add(EngineRequest(key, TokenizedRequest(prompt, num_tokens), [[]]))
        while any(len(output) < num_tokens for output in outputs.values()):
            plan = self._scheduler.schedule()
            if plan is None:
                raise BenchmarkError("the engine stopped before its requests had finished")
            self._runner.launch(plan)
            for event in self._scheduler.apply(self._runner.collect()):
                if not isinstance(event, Token) or event.cached_tokens:
                    raise BenchmarkError(f"the engine failed, or reused a prompt: {event}")
                outputs[event.key].append(event.token_id)
        return list(outputs.values())


class PeerOptions(NamedTuple):
    """How transformers runs a model."""

    dtype: str = "float32"
    attention: str = "sdpa"
    experts: str = "eager"


class TransformersPeer:
    """transformers' model, loaded once in each dtype."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._spec = spec
        self._models: dict[str, Any] = {
            dtype: transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            for dtype in ("float32", "bfloat16")
        }

    def time(self, prompts: list[list[int]], num_tokens: int, options: PeerOptions) -> float:
        """Returns the seconds that greedy generation takes."""
        torch.set_num_threads(_THREADS)
        model = self._models[options.dtype]
        model.set_attn_implementation(options.attention)
        model.set_experts_implementation(options.experts)
        token_ids = torch.tensor(prompts)
        seconds, output = timed(
            model.generate,
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            do_sample=False,
            max_new_tokens=num_tokens,
            eos_token_id=None,
        )
        if output.shape[1] != token_ids.shape[1] + num_tokens:
            raise BenchmarkError(f"transformers did not generate {num_tokens} tokens")
        return seconds

    def choose_options(self, workload: BatchWorkload) -> PeerOptions:
        """Returns the fastest options, changing one at a time. This is transformers' warm-up too.

        The dtypes race on a short workload, since bfloat16 is many times slower on a CPU that has
        no instructions for it. `batched_mm` does not race: it copies a token's experts for each
        token, which for a prompt takes tens of gigabytes.
        """

        def time_options(options: PeerOptions, trial: BatchWorkload) -> float:
            return self.time(trial.prompts(self._spec, seed=0), trial.output_tokens, options)

        short = _shorten(workload, 16)
        best = min(
            (PeerOptions(dtype) for dtype in self._models),
            key=lambda options: min(time_options(options, short) for _ in range(2)),
        )
        trial = _shorten(workload, 4) if workload.decodes else workload
        best_seconds = time_options(best, trial)
        changes = [{"attention": "eager"}]
        if self._spec.experts:
            changes.append({"experts": "grouped_mm"})
        for change in changes:
            options = best._replace(**change)
            seconds = time_options(options, trial)
            if seconds < best_seconds:
                best = options
                best_seconds = seconds
        return best

    @torch.inference_mode()
    def measure_shortfall(self, prompt: list[int], output: list[int]) -> float:
        """Returns how far the output's logits are below the best, as `_MAX_SHORTFALL` counts it."""
        torch.set_num_threads(_THREADS)
        token_ids = torch.tensor([prompt + output[:-1]])
        logits = self._models["float32"](token_ids, logits_to_keep=len(output)).logits[0]
        chosen = logits[range(len(output)), output]
        return float(((logits.amax(1) - chosen) / logits.std(1)).mean())


class Comparison:
    """One kind's random model, as Baton and transformers have loaded it."""

    def __init__(self, kind: str, is_tiny: bool, folder: Path) -> None:
        self.cost_rows: list[list[str]] = []
        self._is_recurrent = kind in ("recurrent", "mamba")
        self._config = transformers.AutoConfig.for_model(**build_config_fields(kind, is_tiny))
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(self._config)
        self._name = f"{self._config.model_type}, {model.num_parameters() / 1e6:.0f}M"
        model.bfloat16().save_pretrained(folder)
        del model
        self._spec = build_model_spec(transformers.AutoConfig.from_pretrained(folder), "baton")
        self._baton = BatonEngine(folder, self._spec)
        self._peer = TransformersPeer(folder, self._spec)

    def check_agreement(self, workload: BatchWorkload) -> None:
        """Raises unless Baton's greedy tokens are transformers' best, or nearly tied with it."""
        (prompt,) = workload.prompts(self._spec, seed=-1)
        (output,) = self._baton.generate([prompt], _CHECKED_TOKENS)
        shortfall = self._peer.measure_shortfall(prompt, output)
        is_sparse = hasattr(self._config, "index_topk")
        if not shortfall < (_MAX_SPARSE_SHORTFALL if is_sparse else _MAX_SHORTFALL):
            raise BenchmarkError(
                f"{self._name}: Baton's tokens are {shortfall:.2f} standard deviations below "
                "transformers' best"
            )

    def measure(self, workload: BatchWorkload, repeats: int) -> None:
        """Prints the workload's row. For a prefill, it also adds one to `cost_rows`."""
        options = self._peer.choose_options(workload)
        warm_up = _shorten(workload, 4)
        self._baton.generate(warm_up.prompts(self._spec, seed=0), warm_up.output_tokens)
        forms = None if workload.decodes else self._build_forms(workload.prompt_tokens)
        if forms:
            _time_forms(forms)
        ours = []
        theirs = []
        form_seconds = []
        for seed in range(1, 1 + repeats):
            prompts = workload.prompts(self._spec, seed)
            ours.append(timed(self._baton.generate, prompts, workload.output_tokens)[0])
            if forms:
                form_seconds.append(_time_forms(forms))
            theirs.append(self._peer.time(prompts, workload.output_tokens, options))
        self._print_speed(workload, options, ours, theirs)
        if forms:
            self._add_cost_row(workload, ours, form_seconds)

    def _build_forms(self, length: int) -> Forms:
        if self._is_recurrent:
            return build_scan_forms(self._spec, self._baton.kernels, length, _CHUNK_TOKENS)
        return build_attention_forms(self._config, self._baton.kernels, length, _CHUNK_TOKENS)

    def _print_speed(
        self, workload: BatchWorkload, options: PeerOptions, ours: list[float], theirs: list[float]
    ) -> None:
        num_tokens = workload.prompt_tokens
        target = _PREFILL_TARGET
        if workload.decodes:
            num_tokens = workload.batch * workload.output_tokens
            target = _STREAMS_TARGET
        ratios = [their_s / our_s for our_s, their_s in zip(ours, theirs, strict=True)]
        discounted = median(ratios) * (1 - 1 / self._spec.num_layers)
        print_row(
            self._name,
            workload.name,
            median_and_range([num_tokens / seconds for seconds in ours], 0),
            median_and_range([num_tokens / seconds for seconds in theirs], 0),
            ", ".join(options if self._spec.experts else options[:2]),
            median_and_range(ratios, 2),
            f"{discounted:.2f}",
            f"at least {target:g}: {'met' if discounted >= target else 'MISSED'}",
        )

    def _add_cost_row(
        self, workload: BatchWorkload, prefills: list[float], forms: list[tuple[float, float]]
    ) -> None:
        """Relates each round's seconds in the two forms to those of its whole prefill."""
        shares = []
        costs = []
        for prefill_s, (deterministic_s, other_s) in zip(prefills, forms, strict=True):
            shares.append(100 * deterministic_s / prefill_s)
            costs.append(100 * (deterministic_s - other_s) / prefill_s)
        names = "absorbed, against expanded"
        cost = median_and_range(costs)
        if self._is_recurrent:
            names = "the scan, against transformers' chunked one"
            # A better chunked scan than transformers' could save no more than the whole scan.
            cost = f"at most {median(shares):.1f}"
        ratio = median_and_range(
            [deterministic_s / other_s for deterministic_s, other_s in forms], 2
        )
        self.cost_rows.append(
            [self._name, workload.name, names, ratio, median_and_range(shares), cost]
        )


def _time_forms(forms: Forms) -> tuple[float, float]:
    """Times one layer in each form, and returns the seconds that all the layers would take."""
    torch.set_num_threads(_THREADS)
    deterministic_s = sum(timed(call)[0] for call in forms.deterministic)
    other_s = sum(timed(call)[0] for call in forms.other)
    return forms.num_layers * deterministic_s, forms.num_layers * other_s


def _shorten(workload: BatchWorkload, divisor: int) -> BatchWorkload:
    return workload._replace(
        prompt_tokens=max(workload.prompt_tokens // divisor, 2),
        output_tokens=max(workload.output_tokens // divisor, 2 if workload.decodes else 1),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("--kind", choices=KINDS, help="default: each but mamba")
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse with tiny models, whose figures mean nothing"
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    kinds = [arguments.kind] if arguments.kind else [kind for kind in KINDS if kind != "mamba"]
    workloads = _WORKLOADS
    if arguments.tiny:
        workloads = [_shorten(workload, _TINY_DIVISOR) for workload in workloads]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sum(100 - percent for percent in psutil.cpu_percent(1, percpu=True)) < 90 * _THREADS:
        print("warning: the machine is busy, which slows transformers far more than Baton")

    print_header(
        "Model",
        "Workload",
        "Baton, tokens/s",
        "transformers, tokens/s",
        "Its options",
        "Ratio",
        "Less a layer",
        "Target",
    )
    cost_rows = []
    with clean_exit():
        for kind in kinds:
            with tempfile.TemporaryDirectory() as folder:
                comparison = Comparison(kind, arguments.tiny, Path(folder))
                comparison.check_agreement(workloads[1])
                for workload in workloads:
                    comparison.measure(workload, arguments.repeats)
                cost_rows += comparison.cost_rows
                del comparison
    print_header(
        "Model", "Workload", "Forms", "Ratio of times", "% of prefill", "Cost, % of prefill"
    )
    for row in cost_rows:
        print_row(*row)


if __name__ == "__main__":
    main()
