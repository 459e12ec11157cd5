"""Calibrates a real chat model on the device, and has it answer in every cache mode."""

import gc
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from aquaserve.calibration.calibrate import write_bundle
from aquaserve.calibration.text import long_row
from aquaserve.config.settings import CACHE_MODES, CalibrationConfig, EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.model import load_model, open_bundle
from aquaserve.tokenizer.loading import load_tokenizer
from aquaserve.worker.request import Request, SamplingParams
from gpu.scale import Scale
from gpu.table import Row

QUESTION, ANSWER = "What is the capital of France?", "Paris"
PROMPTS, WRITTEN = (5, 300, 700, 5000), 200  # tokens
MOST_ERROR = 0.05  # nats in a token's log-probability, on average, from 16-bit arithmetic. Compression may make it 0.2.


def measure(scale: Scale, folder: Path, path: Path) -> Iterator[Row]:
    files, began = ModelConfig(path), time.perf_counter()
    write_bundle(files, CalibrationConfig(), bundle_path := folder / "answers.safetensors")
    bundle = open_bundle(bundle_path, files)
    yield Row(f"{path.name}: seconds to calibrate", time.perf_counter() - began, note=f"records of {bundle.bits} bits")
    for name, loss in bundle.losses.items():
        yield Row(f"{path.name}: rise in perplexity, {name}", loss.perplexity_rise, 0.01, note=str(loss))

    tokenizer, model, text = load_tokenizer(path), load_model(files), long_row(path)
    peer = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(scale.device).requires_grad_(False)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
    )
    requests = [Request(0, tuple(tokenizer(chat, add_special_tokens=False).input_ids), SamplingParams(24, 0))]
    for id, length in enumerate(PROMPTS, 1):
        params = SamplingParams(WRITTEN, 0.8, 40, 0.9, seed=id, repetition_penalty=1.1, ignore_eos=True, logprobs=0)
        requests.append(Request(id, tuple(text[id : id + length]), params))

    for mode in CACHE_MODES:
        gc.collect()
        config = EngineConfig(kv_cache=mode, kv_cache_memory_bytes=scale.cache_bytes, max_num_seqs=8)
        engine, outputs = Engine(model, config, bundle, warm=True), [[] for _ in requests]
        for batch in (requests[:3], requests[3:]):  # the first is short enough for a graph
            for output in engine.run(batch):
                outputs[output.id].append(output)
        reply = tokenizer.decode([output.token for output in outputs[0]], skip_special_tokens=True)
        yield Row(f"{path.name}, {mode}: answers", note=repr(reply), crashed=ANSWER not in reply)
        errors = []
        for request, own in zip(requests[1:], outputs[1:], strict=True):
            ids = torch.tensor([*request.prompt, *(output.token for output in own)], device=scale.device)
            want = peer(ids[None, :-1], logits_to_keep=WRITTEN).logits[0].log_softmax(1).gather(1, ids[-WRITTEN:, None])
            errors.append(float((torch.tensor([o.logprob.value for o in own]) - want.flatten().cpu()).abs().mean()))
        limit, note = MOST_ERROR * (1 if mode == "exact" else 4), ", ".join(f"{error:.3f}" for error in errors)
        yield Row(f"{path.name}, {mode}: log-probabilities' error from transformers'", max(errors), limit, note=note)
        del engine
