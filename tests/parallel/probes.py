"""What tests ask of followers, which import it by its name."""

import torch

from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from tests.kv_cache.test_held import Lagging


def lagging_decoder(folder, peers):
    ops = Lagging()
    ops.peers = peers
    return Decoder(read_spec(folder), Checkpoint(folder), ops)


def addend(rank, columns, dtype):
    return torch.randn(3, 2 * columns, generator=torch.Generator().manual_seed(rank)).to(dtype)


def sum_left_half(peers, columns, dtype):
    x = addend(peers.rank, columns, dtype)
    want = x.clone()
    want[:, :columns] = sum(addend(rank, columns, dtype).float() for rank in range(peers.workers))[:, :columns]
    peers.all_reduce(x[:, :columns])
    assert torch.equal(x, want)


def weight_bytes(decoder):
    matrices = [decoder.embedding, *(product.matrix for product in decoder.products())]
    return sum(matrix.data.nbytes for matrix in {id(matrix): matrix for matrix in matrices}.values())
