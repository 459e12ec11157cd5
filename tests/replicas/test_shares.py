import pytest

from aquaserve.config.settings import EngineConfig
from aquaserve.replicas.shares import cores_each, with_memory


@pytest.mark.parametrize(
    ("nodes", "replicas", "cores"),
    [([16], 3, 5), ([0, 16, 16], 3, 8), ([4, 64], 2, 32), ([2], 3, 0.5), ([1, 1], 5, 0.3333), ([0], 2, 0.5)],
)
def test_replicas_get_the_most_cores_with_which_all_of_them_fit(nodes, replicas, cores):
    assert cores_each(nodes, replicas) == cores


def test_only_a_size_that_the_operator_left_open_follows_the_share():
    assert with_memory(EngineConfig(), False, 1 << 30) == EngineConfig(kv_cache_memory_bytes=1 << 29)
    assert with_memory(EngineConfig(), False, 1 << 40) == EngineConfig(kv_cache_memory_bytes=4 << 30)
    assert with_memory(EngineConfig(), True, 1 << 30) == EngineConfig(kv_host_memory_bytes=1 << 29)
    given = EngineConfig(kv_cache_memory_bytes=7, kv_host_memory_bytes=0)
    assert with_memory(given, False, 1 << 30) == with_memory(given, True, 1 << 30) == given
