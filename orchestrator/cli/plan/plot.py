"""Plots a plan: the simulated layouts, and how a split's goodput depends on its ratio."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.cli.plan.layout import ClusterLayout
from orchestrator.cli.plan.planner import Plan
from orchestrator.cli.plan.report import (
    describe_basis,
    describe_verdict,
    device_noun,
    format_number,
)

_SPLIT_COLOUR = "#0072b2"
_MIXED_COLOUR = "#e69f00"
COLOURS = {True: _SPLIT_COLOUR, False: _MIXED_COLOUR}  # by a layout's `is_split`


def save_plot(plan: Plan, path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    title = f"{describe_verdict(plan)}\n{describe_basis(plan.search.profile)}"
    figure.suptitle(title, parse_math=False)
    split = plan.best(is_split=True)
    _plot_ranking(figure.add_subplot(1, 2 if split else 1, 1), plan)
    if split:
        _plot_ratios(figure.add_subplot(1, 2, 2), plan, split.layout)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _plot_ranking(axes: Axes, plan: Plan) -> None:
    """Plots each simulated layout's goodput as a bar, with the best at the top."""
    results = plan.results[::-1]
    device = plan.search.profile.device
    names = [result.layout.describe(device).replace(" + ", "\n+ ") for result in results]
    goodputs = [result.goodput for result in results]
    bars = axes.barh(names, goodputs, color=[COLOURS[result.layout.is_split] for result in results])
    axes.bar_label(bars, [format_number(goodput) for goodput in goodputs], padding=3)
    axes.set(xlabel="goodput, requests/s")
    axes.margins(x=0.1)


def _plot_ratios(axes: Axes, plan: Plan, best: ClusterLayout) -> None:
    """Plots goodput against the context pool's devices, for splits with `best`'s worker sizes."""
    worker_sizes = [pool.costs for pool in best.pools]

    def select_points(goodputs: list[tuple[ClusterLayout, float]]) -> tuple[list[int], list[float]]:
        points = sorted(
            (layout.pools[0].devices, goodput)
            for layout, goodput in goodputs
            if [pool.costs for pool in layout.pools] == worker_sizes
        )
        return [x for x, _ in points], [y for _, y in points]

    x, y = select_points([(layout, estimate.goodput) for layout, estimate in plan.candidates])
    axes.plot(x, y, color=_SPLIT_COLOUR, marker=".", alpha=0.4, label="split, first estimate")
    x, y = select_points([(result.layout, result.goodput) for result in plan.results])
    axes.plot(x, y, "o", color=_SPLIT_COLOUR, label="split")
    if mixed := plan.best(is_split=False):
        axes.axhline(mixed.goodput, color=_MIXED_COLOUR, label="best mixed")
    if plan.orchestrator_rate < plan.results[0].goodput:
        axes.axhline(plan.orchestrator_rate, color="grey", linestyle="--", label="one orchestrator")
    noun = device_noun(plan.search.profile)
    axes.set(xlabel=f"{noun}s that read prompts", ylabel="goodput, requests/s")
    axes.set(xlim=(0, plan.devices), ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
