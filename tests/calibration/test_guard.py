import math
import re
from dataclasses import replace

import pytest
import torch

from aquaserve.calibration.calibrate import calibrate_on
from aquaserve.calibration.guard import AIM, Widths, widen
from aquaserve.calibration.held_out import HeldOut
from aquaserve.calibration.streamed_reader import StreamedReader
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.kv_cache.bundle import Loss
from aquaserve.system.errors import UserError

ROWS = torch.randint(301, (7, 512), generator=torch.Generator().manual_seed(0)).int()


@pytest.mark.parametrize(
    ("kl", "wider"),
    [
        ((0.004, 0.003, 0.007), None),
        ((0.005, 0.004, 0.009), (2.25, 5.25)),
        ((0.0085, 0.001, 0.0095), (2.25, 5.25)),
        ((0.011, 0.004, 0.015), (2.625, 5.25)),
        ((0.004, 0.011, 0.015), (2.0, 6.0)),
        ((0.007, 0.005, 0.012), (2.25, 6.0)),
        ((0.005, 0.007, 0.012), (2.0, 6.0)),
        ((0.1, 0.011, 0.1), (4.0, 6.0)),
        ((math.nan, 0.004, math.nan), (8.0, 5.25)),
    ],
)
def test_only_what_loses_too_much_is_widened(kl, wider):
    assert widen("fisher", Widths(2.0, 5.25), dict(zip(("record", "hot", "rebuilt"), kl, strict=True)), 0.01) == wider


def test_both_forms_are_widened_at_once_if_neither_alone_could_mend_the_rebuilt_copy():
    olmo2 = {"record": 0.0054, "hot": 0.0079, "rebuilt": 0.0132}
    assert widen("fisher", Widths(1.5, 3.5), olmo2, 0.01) == (1.75, 4.0)


def test_the_widest_need_only_meet_the_limit():
    assert widen("fisher", Widths(8.0, 8.5), {"record": 0.004, "hot": 0.005, "rebuilt": 0.009}, 0.01) is None


def test_calibration_widens_until_every_path_is_within_the_limit(tiny, tiny_bundle):
    limit = tiny_bundle.losses["hot"].kl / 2
    bundle = calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=limit))
    assert all(loss.kl < limit for loss in bundle.losses.values())
    assert sum(sum(c.slab_bytes()) for c in bundle.hot) > sum(sum(c.slab_bytes()) for c in tiny_bundle.hot)


def test_the_narrowest_widths_are_kept_if_they_will_do_and_a_long_text_can_overrule_them(tiny):
    settings, long = CalibrationConfig(kv_max_loss=0.5), ROWS.flatten()[-1000:].tolist()
    bundle = calibrate_on(ModelConfig(tiny[0]), ROWS, settings)
    assert bundle.bits == 1.5 and {loss.context for loss in bundle.losses.values()} == {512}
    limit = math.expm1(1.001 * bundle.losses["rebuilt"].nats) / AIM
    assert calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=limit)).bits == 1.5
    wider = calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=limit), long=long)
    assert sum(sum(c.slab_bytes()) for c in wider.hot) > sum(sum(c.slab_bytes()) for c in bundle.hot)
    assert wider.losses["rebuilt"].context == 1000


def test_widths_that_fail_on_the_long_text_are_not_measured_on_the_other(tiny, caplog):
    caplog.set_level("INFO", "aquaserve")
    calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=0.5), long=ROWS.flatten()[:1000].tolist())
    kl = float(re.search(r"rebuilt, .* KL ([\d.]+),.* context 1,000", caplog.text)[1])
    caplog.clear()
    calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=kl), long=ROWS.flatten()[:1000].tolist())
    *failed, kept = caplog.text.split("will be widened")
    assert failed and "context 512" not in failed[0] and "context 512" in kept and "context 1,000" in kept


def test_a_later_try_reads_only_the_paths_that_it_changed_and_finds_the_same_losses(tiny, tiny_bundle, monkeypatch):
    model, texts, read, states = ModelConfig(tiny[0]), [ROWS[:1].tolist()], [], StreamedReader.states
    other = calibrate_on(model, ROWS[:2], CalibrationConfig(kv_bits=1.0))
    tries = {
        Widths(2, 4): (tiny_bundle, ["exact", "record", "hot", "rebuilt"]),
        Widths(2, 3.5): (replace(tiny_bundle, hot=other.hot), ["hot", "rebuilt"]),
        Widths(1, 3.5): (other, ["record", "rebuilt"]),
    }
    monkeypatch.setattr(StreamedReader, "states", lambda self, row: read.append(self.path) or states(self, row))
    held_out = HeldOut(model, texts)
    for widths, (bundle, paths) in tries.items():
        afresh = HeldOut(model, texts).worst_losses(bundle, widths, len)
        read.clear()
        assert held_out.worst_losses(bundle, widths, len) == afresh and read == paths


def test_a_rise_in_perplexity_counts_once_chance_cannot_explain_it():
    assert Loss(0.006, 0.008, 8000, 8000).nats == 0.006
    assert Loss(0.006, 0.0116, 8000, 8000).nats == pytest.approx(math.log(1.0116))
    assert Loss(0.006, 0.0116, 500, 500).nats == 0.006


def test_a_limit_that_no_width_meets_stops_with_advice(tiny):
    with pytest.raises(UserError, match=r"No width keeps.*--kv-max-loss"):
        calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_max_loss=1e-9))


def test_fixed_bits_are_kept_with_a_warning(tiny, caplog):
    assert calibrate_on(ModelConfig(tiny[0]), ROWS, CalibrationConfig(kv_bits=1.0, kv_max_loss=1e-9)).bits == 1
    assert "is lost by: record, hot, rebuilt" in caplog.text
