"""Logits post-processors, as an operator would register them."""

import torch

# These are token IDs of the tiny model's tokenizer.
END_ID = 0
BAR = 92  # "|"


def parrot(prompt, output, logits):
    """Forces the output to be what follows the prompt's last bar, so a test can script it."""
    script = [*prompt[len(prompt) - prompt[::-1].index(BAR) :], END_ID]
    logits[:] = -torch.inf
    logits[script[len(output)]] = 0


def only_even(prompts, outputs, logits):
    return logits.index_fill(
        1, torch.arange(1, logits.shape[1], 2, device=logits.device), -torch.inf
    )


def broken(prompt, output, logits):
    if len(output) == 2:
        raise KeyError("a secret")


SETTINGS = {
    "logits_post_processors": {name: f"{__name__}:{name}" for name in ("parrot", "broken")},
    "batched_logits_post_processors": {"only_even": f"{__name__}:only_even"},
    "reasoning_format": "think",
}
