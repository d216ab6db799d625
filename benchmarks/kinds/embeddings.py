"""Measures embedding throughput on texts of mixed lengths, against sentence-transformers.

That library sorts the texts into batches of 32. The two embeddings of each text must agree.
"""

import base64
import random

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.contenders import positive
from benchmarks.errors import BenchmarkError
from benchmarks.kinds.turns import build_parser, post_json, print_comparison, serve_baton, timed

_MIN_COSINE = 0.9999


def random_texts(words: list[str], num_texts: int, seed: int) -> list[str]:
    """Returns texts of 4 to 250 words, whose lengths are log-uniform."""
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(words, k=round(4 * (250 / 4) ** rng.random())))
        for _ in range(num_texts)
    ]


def embed(url: str, texts: list[str]) -> np.ndarray:
    reply = post_json(f"{url}/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    return np.stack(
        [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in reply["data"]]
    )


def main() -> None:
    parser = build_parser("embeddings", __doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--texts", type=positive, default=256, metavar="N", help="in one call; default: %(default)s"
    )
    arguments = parser.parse_args()
    seconds = []
    with serve_baton(arguments) as baton:
        peer = SentenceTransformer(arguments.model, device="cpu")
        words = sorted(
            word for word in peer.tokenizer.get_vocab() if word.isascii() and word.isalpha()
        )
        for seed in range(1 + arguments.repeats):
            texts = random_texts(words, arguments.texts, seed)
            with baton.turn() as url:
                baton_s, ours = timed(embed, url, texts)
            peer_s, theirs = timed(peer.encode, texts)
            cosine = peer.similarity_pairwise(ours, theirs).min()
            if cosine < _MIN_COSINE:
                raise BenchmarkError(
                    f"the two embeddings of one text have a cosine of only {cosine:.5f}"
                )
            seconds.append((baton_s, peer_s))
    print_comparison("texts/s", "sentence-transformers", arguments.texts, seconds)


if __name__ == "__main__":
    main()
