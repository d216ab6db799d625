"""Measures T5's throughput on 16 streams, against transformers' `generate` on a batch like them."""

import torch
from transformers import AutoModelForSeq2SeqLM

from benchmarks.contenders import positive
from benchmarks.exact import send_together
from benchmarks.kinds.turns import build_parser, print_comparison, serve_baton, timed
from orchestrator.cli.bench.workload import RequestShape

STREAMS = 16


def main() -> None:
    parser = build_parser("t5", __doc__, "google/flan-t5-small")
    parser.add_argument(
        "--input-tokens", type=positive, default=128, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--output-tokens", type=positive, default=64, metavar="N", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    seconds = []
    shape = RequestShape(input_tokens=arguments.input_tokens, output_tokens=arguments.output_tokens)
    lengths = {"min_new_tokens": shape.output_tokens, "max_new_tokens": shape.output_tokens}
    with serve_baton(arguments) as baton:
        peer = AutoModelForSeq2SeqLM.from_pretrained(arguments.model)
        for seed in range(1 + arguments.repeats):
            with baton.turn() as url:
                # The server counts the decoder's start token as a prompt token.
                baton_s, _ = timed(send_together, url, [shape] * STREAMS, seed, added_tokens=1)
            token_ids = torch.randint(100, 1000, (STREAMS, shape.input_tokens))
            peer_s, _ = timed(peer.generate, token_ids, do_sample=False, **lengths)
            seconds.append((baton_s, peer_s))
    print_comparison("output tokens/s", "transformers", STREAMS * shape.output_tokens, seconds)


if __name__ == "__main__":
    main()
