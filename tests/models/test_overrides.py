import json

import pytest

from aquaserve.calibration.bundles import cached_path
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.overrides import with_overrides
from aquaserve.system.errors import UserError
from aquaserve.worker.cache_setup import disk_namespace

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.fixture
def configured(tiny, tmp_path_factory):
    """A folder whose config.json has just these fields for RoPE."""

    def write(**rope):
        fields = json.loads((tiny[0] / "config.json").read_text())
        del fields["rope_parameters"]
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(fields | rope))
        return folder

    return write


@pytest.mark.parametrize(
    "original", [{"rope_theta": 5e5, "rope_scaling": LINEAR}, {"rope_parameters": LINEAR | {"rope_theta": 5e5}}]
)
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN | {"rope_theta": 7e3}}, YARN | {"rope_theta": 7e3}),
        ({"rope_theta": 7e3}, LINEAR | {"rope_theta": 7e3}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}),
    ],
)
def test_rope_is_overridden_however_each_side_spells_it(configured, tmp_path, original, overrides, meant):
    derived = with_overrides(configured(**original), overrides, tmp_path)
    assert read_spec(derived) == read_spec(configured(rope_parameters=meant))


def test_overridden_models_share_weights_but_no_calibration_and_no_stored_pages(tiny, tmp_path):
    before = (tiny[0] / "config.json").read_bytes()
    folders = [tiny[0], *(with_overrides(tiny[0], {"rope_scaling": rope}, tmp_path) for rope in (YARN, LINEAR))]
    assert len({Checkpoint(folder).fingerprint() for folder in folders}) == 1
    assert len({disk_namespace(read_spec(folder), "bundle") for folder in folders}) == 3
    bundles = [cached_path(ModelConfig(folder), CalibrationConfig()).name for folder in folders]
    assert len(set(bundles)) == 3
    assert bundles[0] == f"{Checkpoint(tiny[0]).fingerprint()[:24]}-fisher-loss0.01.safetensors"
    assert with_overrides(tiny[0], {"rope_scaling": YARN}, tmp_path) == folders[1]
    assert (tiny[0] / "config.json").read_bytes() == before


def test_a_field_that_may_be_mistyped_is_pointed_out(tiny, tmp_path, caplog):
    with_overrides(tiny[0], {"max_position_embedings": 9, "rms_norm_eps": 0.1, "rope_scaling": YARN}, tmp_path)
    assert caplog.messages == [
        "--hf-overrides sets max_position_embedings, which the model's config.json doesn't have."
    ]


def test_a_cache_folder_that_cannot_be_written_is_named(tiny):
    with pytest.raises(UserError, match="Set AQUASERVE_CACHE_DIR"):
        with_overrides(tiny[0], {"rms_norm_eps": 0.1}, tiny[0] / "config.json" / "models")
