"""Checks Baton's greedy decoding and beam search against transformers' `generate`."""

import torch

from baton import Request, SamplingConfig


def check_equals_generate(
    serving, model, prompt, max_tokens, bad_words=(), bias=None, end_id=None, **settings
):
    """Compares greedy decoding, or with `beam_width` a beam search. Returns each beam's tokens."""
    [result] = serving.results(
        Request(
            input_token_ids=prompt,
            max_tokens=max_tokens,
            sampling=SamplingConfig(temperature=0, **settings),
            bad_words=list(bad_words),
            logit_bias=bias or {},
            end_id=end_id,
        )
    )
    if num_beams := settings.pop("beam_width", None):
        settings = {"num_beams": num_beams, "num_return_sequences": num_beams} | settings
    end_id = serving.input_processor.end_ids[0] if end_id is None else end_id
    theirs = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=max_tokens,
        min_new_tokens=settings.pop("min_tokens", None),
        do_sample=False,
        bad_words_ids=list(bad_words) or None,
        sequence_bias=[[[token_id], value] for token_id, value in bias.items()] if bias else None,
        eos_token_id=end_id,
        pad_token_id=end_id,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    rows = theirs.sequences[:, len(prompt) :].tolist()
    assert result.output_token_ids == [
        row[: row.index(end_id) + 1] if end_id in row else row for row in rows
    ]
    if num_beams:
        scores = torch.tensor([beam.score for beam in result.beams])
        torch.testing.assert_close(scores, theirs.sequences_scores, atol=1e-3, rtol=1e-4)
    return result.output_token_ids
