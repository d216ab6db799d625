"""One run of `baton plan`: checks the flags, finds a profile, plans, and writes the results."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config import SloConfig
from baton.config_file import load_config
from baton.errors import ConfigError
from model_engine.config.cache_spec import CacheSpec, LatentSpec
from orchestrator.cli.bench.timing import LatencyLimits
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.bench.workload import RequestShape
from orchestrator.cli.output_paths import require_plot_path, require_writable, write_errors
from orchestrator.cli.plan.goodput import GoodputSearch
from orchestrator.cli.plan.planner import make_plan
from orchestrator.cli.plan.profile import Profile, read_profile, save_profile
from orchestrator.cli.plan.report import format_plan, format_winner_yaml
from orchestrator.cli.plan.traffic import TrafficModel
from orchestrator.hub.model_source import ModelSource

if TYPE_CHECKING:
    from model_engine.config.model_spec import ModelSpec

log = logging.getLogger("baton")

MAX_DEVICES = 8192
_MAX_TRACE_REQUESTS = 1_000_000


def run_plan(arguments: Namespace) -> None:
    if arguments.devices > MAX_DEVICES:
        raise ConfigError(f"--devices must be at most {MAX_DEVICES}, not {arguments.devices}")
    slo = SloConfig(ttft_ms=arguments.ttft_ms, gap_ms=arguments.gap_ms)
    plot_path = _check_output_paths(arguments)
    shapes, rate = _load_requests(arguments)
    saved_profile = read_profile(arguments.profile) if arguments.profile else None
    source = ModelSource(load_config({"model": arguments.model}))

    # This import comes after the quick checks, since torch and transformers take seconds.
    from orchestrator.model.files import read_spec
    from orchestrator.model.fit import choose_max_positions

    spec = choose_max_positions(source.config, read_spec(source))
    if spec.encoder:
        raise ConfigError(
            f"{source.name} has an encoder, and the planner knows the costs of decoder-only models"
        )
    traffic = TrafficModel(_drop_too_long(shapes, spec))
    _warn_of_unplanned(spec.cache)
    profile = _get_profile(arguments, spec, saved_profile)
    log.info("Simulating the most promising layouts")
    limits = LatencyLimits(slo.ttft_ms, slo.gap_ms)
    plan = make_plan(GoodputSearch(profile, traffic, limits, rate), arguments.devices)
    print(format_plan(plan), flush=True)
    if arguments.output:
        with write_errors(arguments.output):
            arguments.output.write_text(format_winner_yaml(plan, arguments.model), encoding="utf-8")
    if plot_path:
        from orchestrator.cli.plan.plot import save_plot  # matplotlib takes a second to load

        with write_errors(plot_path):
            save_plot(plan, plot_path)


def _warn_of_unplanned(cache: CacheSpec) -> None:
    """Names the parts of the model whose costs the planner does not know."""
    if any(cache.windows):
        log.warning(
            "The model's attention windows are not planned for, "
            "so long requests will do better than this says"
        )
    # An indexer's keys, or a compressed cache, come as a further latent in the same layer.
    if any(
        sum(isinstance(layer, LatentSpec) for layer in layers) > 1
        for layers in cache.by_model_layer
    ):
        log.warning(
            "The model's sparse attention is planned as if it were dense, "
            "so the times of long requests are not to be trusted"
        )


def _check_output_paths(arguments: Namespace) -> Path | None:
    """Checks that the outputs can be written and overwrite no input. Returns the plot's path."""
    if arguments.output:
        require_writable("--output", arguments.output)
    if arguments.save_profile:
        require_writable("--save-profile", arguments.save_profile)
    plot_path = arguments.plot
    if not plot_path and arguments.output:
        plot_path = arguments.output.with_suffix(".png")
    if plot_path:
        require_plot_path(plot_path)
    inputs = [arguments.trace, arguments.profile]
    outputs = [arguments.save_profile, arguments.output, plot_path]
    paths = [path.resolve() for path in inputs + outputs if path]
    if len(set(paths)) < len(paths):
        raise ConfigError("the trace, the profile, the output and the plot must be different files")
    return plot_path


def _load_requests(arguments: Namespace) -> tuple[list[RequestShape], float | None]:
    """Returns the requests to plan for, and the rate at which they come, if it is known."""
    lengths = [arguments.input_tokens, arguments.output_tokens]
    has_one_source = not any(lengths) if arguments.trace else all(lengths)
    if not has_one_source:
        raise ConfigError("give either --trace, or both --input-tokens and --output-tokens")
    if arguments.shrink and (arguments.shrink < 1 or not arguments.trace):
        raise ConfigError(
            "--shrink divides a trace's lengths, so it needs --trace, and must be at least 1"
        )
    if not arguments.trace:
        return [RequestShape(arguments.input_tokens, arguments.output_tokens)], arguments.rate
    shapes = read_trace(arguments.trace, timed=not arguments.rate, limit=_MAX_TRACE_REQUESTS)
    if len(shapes) == _MAX_TRACE_REQUESTS:
        log.warning("Only the trace's first %d requests are read", _MAX_TRACE_REQUESTS)
    duration_s = shapes[-1].arrival_s
    trace_rate = (len(shapes) - 1) / duration_s if duration_s else None
    return [shape.shrink(arguments.shrink or 1) for shape in shapes], arguments.rate or trace_rate


def _drop_too_long(shapes: list[RequestShape], spec: "ModelSpec") -> list[RequestShape]:
    """Returns the requests that fit the model's context, and warns of the others."""
    max_len = spec.max_positions
    kept = [shape for shape in shapes if shape.input_tokens + shape.output_tokens <= max_len]
    if not kept:
        raise ConfigError(f"every request is longer than the model's {max_len:,} tokens")
    if len(kept) < len(shapes):
        log.warning(
            "Left out: %d of %d requests, longer than the model's %d tokens",
            len(shapes) - len(kept),
            len(shapes),
            max_len,
        )
    return kept


def _get_profile(arguments: Namespace, spec: "ModelSpec", saved: Profile | None) -> Profile:
    """Estimates a profile for `--gpu`, or checks the saved one, or else measures this machine."""
    # These two import torch.
    from orchestrator.cli.plan.data_sheets import estimate_profile
    from orchestrator.cli.plan.model_shape import build_model_shape

    if arguments.gpu is not None:
        return estimate_profile(arguments.gpu, arguments.model, spec)
    if saved:
        if saved.shape != build_model_shape(spec):
            raise ConfigError(
                f"the profile is of {saved.model!r}, which has another shape than {arguments.model}"
            )
        return saved

    from orchestrator.cli.plan.profiler import measure_profile  # this imports the whole cluster

    profile = measure_profile(arguments.model, spec, arguments.devices)
    if arguments.save_profile:
        with write_errors(arguments.save_profile):
            save_profile(profile, arguments.save_profile)
    return profile
