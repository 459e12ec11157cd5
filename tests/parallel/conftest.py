import pytest

EACH_KIND = {
    "llama, tied, with biases",
    "granite-moe",
    "gpt-oss",
    "qwen3-next",
    "dense",
    "moe",
    "windowed",
    "recurrent",
}


def pytest_itemcollected(item):
    """Four workers are slow on two cores, so without `-m long` they get one model of each kind."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("workers") == 4 and not {"quantized", "gptq", *EACH_KIND} & set(params.values()):
        item.add_marker(pytest.mark.long)
