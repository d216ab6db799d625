"""Times the first token of a question about a new picture, and of a second question about the same one."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

from benchmarks.errors import BenchmarkError
from benchmarks.kinds.turns import parser_for, post, serving, timed
from benchmarks.tables import median_and_range, print_header, print_row

QUESTIONS = ("What is in this picture?", "Which colours does it have, and where?")


def picture_url(seed: int) -> str:
    patches = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(patches).resize((1024, 768)).save(file := BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(url: str, picture: str, question: str) -> int:
    """Gives the number of cached tokens."""
    content = [
        {"type": "image_url", "image_url": {"url": picture}},
        {"type": "text", "text": question},
    ]
    reply = post(
        f"{url}/v1/chat/completions",
        {"messages": [{"role": "user", "content": content}], "max_tokens": 1},
    )
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    arguments = parser_for("images", __doc__, "HuggingFaceTB/SmolVLM-256M-Instruct").parse_args()
    rounds = []
    with serving(arguments) as baton:
        for picture in map(picture_url, range(1 + arguments.repeats)):
            (first_s, cached), (second_s, _) = (
                timed(ask, baton.url, picture, each) for each in QUESTIONS
            )
            if cached:
                raise BenchmarkError(f"{cached} tokens of a new picture's prompt were cached")
            rounds.append((first_s, second_s, first_s / second_s))
    print_header("First question, s", "Second question, s", "Ratio")
    # the first round warms up
    print_row(*(median_and_range(column, 2) for column in zip(*rounds[1:], strict=True)))


if __name__ == "__main__":
    main()
