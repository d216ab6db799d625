"""Runs a command on the stand-in GPU."""

import argparse
import os

from benchmarks.standin_gpu.environment import standin_environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standin_gpu", description=__doc__)
    parser.add_argument(
        "--no-data", action="store_true", help="compile and launch kernels, but compute nothing"
    )
    parser.add_argument("--gpus", type=int, default=1, help="how many GPUs Ray is told of")
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    variables = standin_environment(has_data=not options.no_data, num_gpus=options.gpus)
    os.execvpe(options.command, [options.command, *options.arguments], os.environ | variables)


if __name__ == "__main__":
    main()
