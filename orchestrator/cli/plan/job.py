"""`baton plan`: checks the call, finds a profile, and writes the results."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config import SloConfig
from baton.config_file import load_config
from baton.errors import ConfigError
from orchestrator.cli.bench.timeline import LatencyLimits
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.bench.workload import RequestShape
from orchestrator.cli.output_paths import require_plot_path, require_writable, writing
from orchestrator.cli.plan.goodput import GoodputSearch
from orchestrator.cli.plan.planner import make_plan
from orchestrator.cli.plan.profile import Profile, read_profile, save_profile
from orchestrator.cli.plan.report import plan_text, winner_yaml
from orchestrator.cli.plan.traffic import Traffic
from orchestrator.hub.model_source import ModelSource

if TYPE_CHECKING:
    from model_engine.config.model_spec import ModelSpec

log = logging.getLogger("baton")

MAX_DEVICES = 8192
_MAX_REQUESTS = 1_000_000  # of a trace


def run_plan(arguments: Namespace) -> None:
    if arguments.devices > MAX_DEVICES:
        raise ConfigError(f"--devices must be at most {MAX_DEVICES}, not {arguments.devices}")
    slo = SloConfig(ttft_ms=arguments.ttft_ms, gap_ms=arguments.gap_ms)
    plot = _checked_outputs(arguments)
    shapes, rate = _requests(arguments)
    saved = arguments.profile and read_profile(arguments.profile)
    source = ModelSource(load_config({"model": arguments.model}))

    # only now, since torch and transformers take seconds
    from orchestrator.model.files import read_spec

    if (spec := read_spec(source)).encoder:
        raise ConfigError(
            f"{source.name} has an encoder, and the planner knows the costs of decoder-only models"
        )
    traffic = Traffic(_servable(shapes, spec))
    profile = _profile(arguments, spec, saved)
    log.info("Simulating the most promising layouts")
    plan = make_plan(
        GoodputSearch(profile, traffic, LatencyLimits(slo.ttft_ms, slo.gap_ms), rate),
        arguments.devices,
    )
    print(plan_text(plan), flush=True)
    if arguments.output:
        with writing(arguments.output):
            arguments.output.write_text(winner_yaml(plan, arguments.model), encoding="utf-8")
    if plot:
        from orchestrator.cli.plan.plot import save_plot

        with writing(plot):
            save_plot(plan, plot)


def _checked_outputs(arguments: Namespace) -> Path | None:
    """Gives the plot's path."""
    for flag, path in {
        "--output": arguments.output,
        "--save-profile": arguments.save_profile,
    }.items():
        if path:
            require_writable(flag, path)
    if plot := arguments.plot or (arguments.output and arguments.output.with_suffix(".png")):
        require_plot_path(plot)
    paths = [
        each
        for each in (
            arguments.trace,
            arguments.profile,
            arguments.save_profile,
            arguments.output,
            plot,
        )
        if each
    ]
    if len({each.resolve() for each in paths}) < len(paths):
        raise ConfigError("the trace, the profile, the output and the plot must be different files")
    return plot


def _requests(arguments: Namespace) -> tuple[list[RequestShape], float | None]:
    """And their rate, if it is known."""
    lengths = arguments.input_tokens, arguments.output_tokens
    if any(lengths) if arguments.trace else not all(lengths):
        raise ConfigError("give either --trace, or both --input-tokens and --output-tokens")
    if arguments.shrink and (arguments.shrink < 1 or not arguments.trace):
        raise ConfigError(
            "--shrink divides a trace's lengths, so it needs --trace, and must be at least 1"
        )
    if not arguments.trace:
        return [RequestShape(*lengths)], arguments.rate
    shapes = read_trace(arguments.trace, timed=not arguments.rate, limit=_MAX_REQUESTS)
    if len(shapes) == _MAX_REQUESTS:
        log.warning("Only the trace's first %d requests are read", _MAX_REQUESTS)
    own_rate = (len(shapes) - 1) / shapes[-1].arrival_s if shapes[-1].arrival_s else None
    return [shape.shrunk(arguments.shrink or 1) for shape in shapes], arguments.rate or own_rate


def _servable(shapes: list[RequestShape], spec: "ModelSpec") -> list[RequestShape]:
    kept = [each for each in shapes if each.input_tokens + each.output_tokens <= spec.max_positions]
    if not kept:
        raise ConfigError(f"every request is longer than the model's {spec.max_positions:,} tokens")
    if left_out := len(shapes) - len(kept):
        log.warning(
            "Left out: %d of %d requests, longer than the model's %d tokens",
            left_out,
            len(shapes),
            spec.max_positions,
        )
    if any(spec.windows):
        log.warning(
            "The model's attention windows are not planned for, so long requests will do better than this says"
        )
    return kept


def _profile(arguments: Namespace, spec: "ModelSpec", saved: Profile | None) -> Profile:
    from orchestrator.cli.plan.data_sheets import estimated_profile
    from orchestrator.cli.plan.model_shape import shape_of

    if arguments.gpu is not None:
        return estimated_profile(arguments.gpu, arguments.model, spec)
    if saved:
        if saved.shape != shape_of(spec):
            raise ConfigError(
                f"the profile is of {saved.model!r}, which has another shape than {arguments.model}"
            )
        return saved

    from orchestrator.cli.plan.profiler import measure_profile

    profile = measure_profile(arguments.model, spec, arguments.devices)
    if arguments.save_profile:
        with writing(arguments.save_profile):
            save_profile(profile, arguments.save_profile)
    return profile
