"""Logits post-processors, as an operator would register them."""

import torch

END_ID, BAR = 0, 92  # of the tiny model's tokenizer; the second is "|"


def parrot(prompt, output, logits):
    """Says what follows the prompt's last bar, so a test can put any words into the model's mouth."""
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
