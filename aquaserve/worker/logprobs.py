"""Log-probabilities, which are computed on the device and read with the rest of a step's results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aquaserve.kernels.transfer import Download
from aquaserve.worker.request import Logprob

LOWEST_LOGPROB = -9999.0  # as OpenAI reports an impossible token


class PendingLogprobs:
    """The log-probability of one token in each row of logits, with that row's number of alternatives."""

    def __init__(self, logits: Tensor, tokens: Tensor, tops: Sequence[int]) -> None:
        every = logits.log_softmax(1, dtype=torch.float32)
        best, ids = every.topk(min(max(tops), every.shape[1]))
        values = torch.cat([every.gather(1, tokens.long()[:, None]), best], 1)
        self._values = Download(values.nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB))
        self._ids, self._tops = Download(ids), tops

    def wait(self) -> list[Logprob]:
        rows = zip(self._values.wait(), self._ids.wait(), self._tops, strict=True)
        return [Logprob(row[0], tuple(zip(names[:top], row[1:], strict=False))) for row, names, top in rows]
