"""What a layer does with activations of which each worker has a part. With one worker there is nothing to do."""

from torch import Tensor

from aquaserve.kernels.backend import Backend


def summed(ops: Backend, x: Tensor) -> Tensor:
    """The sum of all workers' x, which it overwrites."""
    if ops.peers.workers > 1:
        ops.call(ops.peers.all_reduce, x)
    return x


def once(ops: Backend, x: Tensor | None) -> Tensor | None:
    """A term that every worker has, for a sum in which it must count once."""
    return None if ops.peers.rank else x


def side_by_side(ops: Backend, x: Tensor) -> Tensor:
    """All workers' x, joined along the columns."""
    peers = ops.peers

    def keep_own(copies: Tensor) -> None:
        copies[:, : peers.rank * width].zero_()
        copies[:, (peers.rank + 1) * width :].zero_()

    width, copies = x.shape[1], ops.concatenate([x] * peers.workers)
    ops.call(keep_own, copies)
    return summed(ops, copies)


def whole_rms_norm(ops: Backend, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """This worker's columns of the RMS norm over all workers' columns."""
    peers = ops.peers
    if peers.workers == 1:
        return ops.rms_norm(x, gain, eps)

    def normalize(x: Tensor, out: Tensor) -> None:
        peers.all_reduce(squares := x.float().square().mean(1, keepdim=True))
        out.copy_(x * (squares / peers.workers + eps).rsqrt() * gain)

    ops.call(normalize, x, out := ops.empty_like(x))
    return out
