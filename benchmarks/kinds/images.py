"""Measures the time to the first token for a question about a new image, and for a second one.

The second question is about the same image, and so can reuse what the first one computed.
"""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

from benchmarks.errors import BenchmarkError
from benchmarks.kinds.turns import build_parser, post_json, serve_baton, timed
from benchmarks.tables import median_and_range, print_header, print_row

QUESTIONS = ("What is in this picture?", "Which colours does it have, and where?")


def random_image_url(seed: int) -> str:
    patches = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = BytesIO()
    Image.fromarray(patches).resize((1024, 768)).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(url: str, image_url: str, question: str) -> int:
    """Asks a question about the image, and returns the number of cached prompt tokens."""
    content = [
        {"type": "image_url", "image_url": {"url": image_url}},
        {"type": "text", "text": question},
    ]
    reply = post_json(
        f"{url}/v1/chat/completions",
        {"messages": [{"role": "user", "content": content}], "max_tokens": 1},
    )
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    arguments = build_parser("images", __doc__, "HuggingFaceTB/SmolVLM-256M-Instruct").parse_args()
    rounds = []
    with serve_baton(arguments) as baton:
        for image_url in map(random_image_url, range(1 + arguments.repeats)):
            first_s, num_cached = timed(ask, baton.url, image_url, QUESTIONS[0])
            second_s, _ = timed(ask, baton.url, image_url, QUESTIONS[1])
            if num_cached:
                raise BenchmarkError(f"{num_cached} tokens of a new image's prompt were cached")
            rounds.append((first_s, second_s, first_s / second_s))
    print_header("First question, s", "Second question, s", "Ratio")
    # The first round is a warm-up.
    print_row(*(median_and_range(column, 2) for column in zip(*rounds[1:], strict=True)))


if __name__ == "__main__":
    main()
