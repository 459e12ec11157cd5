"""Where the work of quantizing is kept, and the model folder that is made from it. No tensor is computed here.

A store is a folder with the measured loss and, for int4, the weights. fp8 and int8 are quick to round, so they are
rounded at each load and take no room.
"""

import json
from pathlib import Path

from aquaserve.models.loading.checkpoint import INDEX, ROUNDING, Checkpoint
from aquaserve.models.loading.configs import read_json
from aquaserve.models.loading.derived import derived_folder
from aquaserve.models.quantization.scheme import OWN_METHOD
from aquaserve.system.cache_folder import cache_folder

VERSION = 1  # of the rounding and the store. Bundles are made for what it gives.
LOSS = "loss.json"


def store_path(folder: Path, method: str) -> Path:
    return cache_folder() / "quantized" / f"{Checkpoint(folder).fingerprint()[:24]}-{method}-v{VERSION}"


def quantized_folder(folder: Path, method: str, store: Path | None = None) -> Path:
    """The model with a store's weights and loss, as far as it has them. Any other weight is rounded at load."""
    linked, scheme = {path.name: path for path in folder.iterdir()}, {"quant_method": OWN_METHOD, "method": method}
    if store and (store / INDEX).exists():
        linked = {name: path for name, path in linked.items() if path.suffix != ".safetensors"}
        linked |= {path.name: path.absolute() for path in store.iterdir() if path.name != LOSS}
    loss = {"loss": read_json(store / LOSS)} if store and (store / LOSS).exists() else {}
    config = read_json(folder / "config.json") | {"quantization_config": scheme | loss}
    own = {"config.json": json.dumps(config), ROUNDING: f"{method} {VERSION}"}
    return derived_folder("--quantization", cache_folder() / "models", linked, own)
