"""A calibration that is killed, and started again."""

import threading

import pytest
import torch
from safetensors import safe_open

from aquaserve.calibration import calibrate, capture
from aquaserve.calibration.progress import ProgressMeter, meter, stage
from aquaserve.calibration.workspace import open_workspace
from aquaserve.config.settings import CalibrationConfig, ModelConfig

STEPS = {
    "text": (calibrate, "sample_tokens"),
    "sensitivity": (capture, "_measure"),
    "fit": (calibrate, "fit_fisher"),
    "loss": (calibrate.HeldOut, "worst_losses"),
    "save": (calibrate, "save_bundle"),
}


@pytest.fixture
def attempt(tiny, tmp_path, monkeypatch):
    """Calibrates on a little text, and returns the steps that it took. It is interrupted as it comes to `until`."""
    rows = torch.randint(3, 301, (3, 300), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    monkeypatch.setattr(calibrate, "sample_tokens", lambda *_: rows.clone())

    def attempt(name="bundle", until=None, model=None, limit=0.01, **options):
        taken = []

        def watched(step, function):
            def call(*args):
                if step == until:
                    raise KeyboardInterrupt
                taken.append(step)
                return function(*args)

            return call

        with monkeypatch.context() as patch:
            for step, (module, function) in STEPS.items():
                patch.setattr(module, function, watched(step, getattr(module, function)))
            model = model or ModelConfig(tiny[0])
            try:
                calibrate.write_bundle(
                    model, CalibrationConfig(kv_bits=3, kv_max_loss=limit), tmp_path / name, **options
                )
            except KeyboardInterrupt:
                assert not (tmp_path / name).exists()
        return taken

    return attempt


def contents(path):
    """Its checksum covers every tensor and the losses."""
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_each_stage_is_done_once_and_the_bundle_is_the_same(attempt, tmp_path):
    assert attempt("whole") == list(STEPS)
    assert [attempt(until=step) for step in (*STEPS, None)] == [[], *([step] for step in STEPS)]
    assert contents(tmp_path / "bundle") == contents(tmp_path / "whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "whole"]


def test_a_damaged_stage_or_one_of_other_inputs_is_done_again(attempt, tiny, tmp_path):
    attempt(until="save")
    for saved in (tmp_path / ".bundle.partial").glob("*.safetensors"):
        saved.write_bytes(saved.read_bytes()[:-9])
    assert attempt(until="save") == list(STEPS)[:-1]
    assert attempt(until="fit", model=ModelConfig(tiny[0], "bfloat16")) == ["text", "sensitivity"]


def test_another_limit_measures_again_and_keeps_the_fit(attempt):
    attempt(until="save")
    assert attempt(limit=0.5) == ["loss", "save"]


def test_a_second_process_waits_for_the_first_and_takes_its_bundle(attempt, tiny, tmp_path):
    taken = []
    second = threading.Thread(target=lambda: taken.append(attempt(if_absent=True)))
    with open_workspace(tmp_path / "bundle", ModelConfig(tiny[0])):
        second.start()
        second.join(0.5)
        assert second.is_alive()
        (tmp_path / "bundle").write_text("the first one's")
    second.join()
    assert taken == [[]] and [path.name for path in tmp_path.iterdir()] == ["bundle"]


def test_the_time_left_follows_the_pace_of_this_process_alone(monkeypatch):
    """It resumes at the fit, which is 13% of the work. Then 29% is left for the loss."""
    now, seen = [100.0], []
    monkeypatch.setattr("aquaserve.calibration.progress.time.monotonic", lambda: now[0])
    token = meter.set(ProgressMeter(seen.append))
    with stage("fit", 13) as advance:
        for _ in range(13):
            now[0] += 2
            advance()
    meter.reset(token)
    assert (seen[0].stage, seen[0].progress, seen[0].seconds_left) == ("fit", pytest.approx(0.58), None)
    assert (seen[-1].progress, seen[-1].seconds_left) == pytest.approx((0.71, 58))
