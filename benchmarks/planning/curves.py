"""Simulates the goodput per GPU of disaggregated (split) and mixed layouts, on 8 to 512 GPUs.

Nothing here is measured: step times are estimated from the GPU's data sheet.
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.errors import clean_exit
from benchmarks.planning.models import MODELS
from benchmarks.tables import print_header, print_row
from orchestrator.cli.bench.timing import LatencyLimits
from orchestrator.cli.bench.traces import read_trace
from orchestrator.cli.plan.data_sheets import DATA_SHEETS, estimate_profile
from orchestrator.cli.plan.goodput import GoodputSearch
from orchestrator.cli.plan.planner import Plan, make_plan
from orchestrator.cli.plan.plot import COLOURS
from orchestrator.cli.plan.traffic import TrafficModel

GPU_COUNTS = [8 << power for power in range(7)]


def goodput_per_gpu(plan: Plan, is_split: bool) -> float:
    best = plan.best(is_split)
    return best.goodput / plan.devices if best else 0.0


def plot_panel(axes: Axes, plans: list[Plan]) -> None:
    """Plots both kinds of layout over GPU_COUNTS, and the most that one orchestrator can feed."""
    for is_split, label in ((True, "split"), (False, "mixed")):
        goodputs = [goodput_per_gpu(plan, is_split) for plan in plans]
        axes.plot(GPU_COUNTS, goodputs, "o-", color=COLOURS[is_split], label=label)
    axes.set(ylim=(0, 1.3 * axes.get_ylim()[1]), xlabel="GPUs", ylabel="goodput a GPU, requests/s")
    every_count = range(GPU_COUNTS[0], GPU_COUNTS[-1] + 1)
    ceilings = [plans[0].orchestrator_rate / num_gpus for num_gpus in every_count]
    axes.plot(every_count, ceilings, "--", color="grey", label="one orchestrator")
    axes.set_xscale("log", base=2)
    axes.set_xticks(GPU_COUNTS, list(map(str, GPU_COUNTS)))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planning.curves", description=__doc__
    )
    parser.add_argument("--trace", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--model", choices=MODELS, default="70B", help="a Llama 3 shape (default: %(default)s)"
    )
    parser.add_argument("--gpu", choices=DATA_SHEETS, default="H100")
    parser.add_argument("--ttft-ms", type=float, default=1000.0)
    parser.add_argument(
        "--gap-ms", type=float, nargs="+", default=[20.0, 50.0], help="a panel for each"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    figure = Figure(figsize=(5 * len(arguments.gap_ms), 3.6), layout="constrained")
    with clean_exit():
        profile = estimate_profile(arguments.gpu, arguments.model, MODELS[arguments.model])
        traffic = TrafficModel(read_trace(arguments.trace, timed=False))
        print_header(
            "Gap",
            "GPUs",
            "Split, a GPU",
            "Mixed, a GPU",
            "Winner",
            "GPUs that one orchestrator feeds",
        )
        for panel, gap_ms in enumerate(arguments.gap_ms, 1):
            plans = []
            for num_gpus in GPU_COUNTS:
                search = GoodputSearch(profile, traffic, LatencyLimits(arguments.ttft_ms, gap_ms))
                plan = make_plan(search, num_gpus)
                plans.append(plan)
                winner = plan.results[0]
                rates = (f"{goodput_per_gpu(plan, is_split):.2f}" for is_split in (True, False))
                gpus_per_orchestrator = num_gpus * plan.orchestrator_rate / winner.goodput
                print_row(
                    f"{gap_ms:g} ms",
                    str(num_gpus),
                    *rates,
                    winner.layout.describe("cuda"),
                    f"{gpus_per_orchestrator:.0f}",
                )
            title = f"Gaps within {gap_ms:g} ms"
            axes = figure.add_subplot(1, len(arguments.gap_ms), panel, title=title)
            plot_panel(axes, plans)
    figure.suptitle(
        f"Simulated, not measured: Llama 3 {arguments.model} on the {arguments.gpu}'s data sheet"
    )
    figure.axes[0].legend(frameon=False, loc="lower left")
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
