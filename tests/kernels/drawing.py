"""What every back end's draws are held to."""

import torch
import transformers as hf

from aquaserve.kernels.check.sampling import make_draws

FILTERS = [{}, {"top_k": 300}, {"top_p": 0.8}, {"top_k": 20, "top_p": 0.8, "temperature": 1.5}, {"min_p": 0.05}]


def draw(backend, logits, **fields):
    counts = torch.empty(1, logits.shape[1], dtype=torch.int16, device=backend.device)
    return backend.sample(logits, make_draws(backend.device, len(logits), **fields), counts)


def surprise(backend, vocab, draws, filters):
    """How far the tokens' counts are from what transformers' filters imply. It is under 1 if they are by chance."""
    logits = 2 * torch.randn(1, vocab, generator=torch.Generator().manual_seed(0))
    logits[0, -1] = logits[0, vocab // 3] = logits.max() + 0.5
    want = logits
    for warper in (
        hf.TemperatureLogitsWarper(filters.get("temperature", 1.0)),
        hf.TopKLogitsWarper(filters.get("top_k", vocab)),
        hf.TopPLogitsWarper(filters.get("top_p", 1.0)),
        hf.MinPLogitsWarper(filters.get("min_p", 0.0)),
    ):
        want = warper(None, want)
    expected = draws * want[0].softmax(0)
    counts = torch.bincount(
        draw(backend, logits.to(backend.device).expand(draws, -1), **filters).cpu(), minlength=vocab
    )
    assert counts[expected == 0].sum() == 0
    rare = expected <= 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    scores = (counts - expected) / expected.clamp(min=5).sqrt()
    return float(max(scores.abs().max() / 5, scores.square().mean() / (1 + 4 * (2 / len(scores)) ** 0.5)))


def alone_and_together(backend, dtype):
    logits = torch.randn(8, 500, generator=torch.Generator().manual_seed(0)).to(backend.device, dtype)
    fields = {"temperature": [0, 1, 0.7, 2] * 2, "top_p": [1, 1, 0.5, 1] * 2, "min_p": [0, 0, 0, 0.2] * 2}
    fields |= {"top_k": [0, 0, 0, 40] * 2, "seed": [2**64 - 1 - i for i in range(8)], "index": range(8)}
    before, together = logits.clone(), draw(backend, logits, **fields)
    assert together.dtype == torch.int32 and torch.equal(logits, before)
    alone = [int(draw(backend, logits[i : i + 1], **{name: own[i] for name, own in fields.items()})) for i in range(8)]
    return alone, together.tolist()


def tokens_of_broken_rows(backend):
    rows = [[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [-torch.inf, -torch.inf, 1]]
    logits = torch.tensor(rows, device=backend.device)
    return [draw(backend, logits, **fields).tolist() for fields in ({"temperature": 0}, {"top_p": 0.9, "top_k": 2})]
