"""A plan as a picture: the simulated layouts, and how goodput depends on the ratio."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orchestrator.cli.plan.layout import Layout
from orchestrator.cli.plan.planner import Plan
from orchestrator.cli.plan.report import basis_of, number, unit_of, verdict

COLOURS = {True: "#0072b2", False: "#e69f00"}  # by whether it is split


def save_plot(plan: Plan, path: Path) -> None:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    figure.suptitle(f"{verdict(plan)}\n{basis_of(plan.search.profile)}", parse_math=False)
    split = plan.best(is_split=True)
    _ranking(figure.add_subplot(1, 2 if split else 1, 1), plan)
    if split:
        _ratios(figure.add_subplot(1, 2, 2), plan, split.layout)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _ranking(axes: Axes, plan: Plan) -> None:
    results = plan.results[::-1]
    names = [
        each.layout.describe(plan.search.profile.device).replace(" + ", "\n+ ") for each in results
    ]
    colours = [COLOURS[each.layout.is_split] for each in results]
    bars = axes.barh(names, [each.goodput for each in results], color=colours)
    axes.bar_label(bars, [number(each.goodput) for each in results], padding=3)
    axes.set(xlabel="goodput, requests/s")
    axes.margins(x=0.1)


def _ratios(axes: Axes, plan: Plan, best: Layout) -> None:
    """Of the splits whose workers have the sizes of the best one's."""

    sizes = [side.costs for side in best.sides]

    def points(pairs: list[tuple[Layout, float]]) -> list[tuple[float, ...]]:
        alike = [
            (each.sides[0], rate)
            for each, rate in pairs
            if [side.costs for side in each.sides] == sizes
        ]
        return list(zip(*sorted((side.devices, rate) for side, rate in alike), strict=True))

    estimates = points([(each.layout, each.estimate.goodput) for each in plan.considered])
    axes.plot(*estimates, color=COLOURS[True], marker=".", alpha=0.4, label="split, first estimate")
    axes.plot(
        *points([(each.layout, each.goodput) for each in plan.results]),
        "o",
        color=COLOURS[True],
        label="split",
    )
    if mixed := plan.best(is_split=False):
        axes.axhline(mixed.goodput, color=COLOURS[False], label="best mixed")
    if plan.orchestrator_rate < plan.results[0].goodput:
        axes.axhline(plan.orchestrator_rate, color="grey", linestyle="--", label="one orchestrator")
    axes.set(
        xlabel=f"{unit_of(plan.search.profile)}s that read prompts", ylabel="goodput, requests/s"
    )
    axes.set(xlim=(0, plan.devices), ylim=(0, 1.15 * axes.get_ylim()[1]))
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
