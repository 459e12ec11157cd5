"""What tests ask of followers, which import it by its name."""

from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from tests.kv_cache.test_held import Lagging


def lagging_decoder(folder, peers):
    ops = Lagging()
    ops.peers = peers
    return Decoder(read_spec(folder), Checkpoint(folder), ops)


def weight_bytes(decoder):
    matrices = [decoder.embedding, *(product.matrix for product in decoder.products())]
    return sum(matrix.data.nbytes for matrix in {id(matrix): matrix for matrix in matrices}.values())
