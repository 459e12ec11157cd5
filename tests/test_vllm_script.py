"""`aquaserve.LLM`, called as a script that was written for vLLM calls it. The expected values are transformers'."""

import numpy as np
import pytest
import torch

from aquaserve import LLM, RequestOutput, SamplingParams, StructuredOutputsParams, TokensPrompt

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}{{ tools | length if tools }}>"
)
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    vllms = {"tensor_parallel_size": 1, "trust_remote_code": True, "swap_space": 4, "seed": 3, "max_logprobs": 40}
    with LLM(model=tiny[0], kv_cache="exact", chat_template=TEMPLATE, scheduling_policy="priority", **vllms) as llm:
        yield llm


def greedy(tiny, ids, count=6):
    return (
        tiny[1]
        .generate(torch.tensor([ids]), max_new_tokens=count, min_new_tokens=count, do_sample=False)[0, len(ids) :]
        .tolist()
    )


def test_each_prompt_gets_a_request_output_and_a_bar_is_drawn(llm, tiny, capsys):
    tokenizer, prompts = llm.get_tokenizer(), ["Hello, my name is", "The sea"]
    outputs = llm.generate(prompts, GREEDY)
    assert "2/2" in capsys.readouterr().err
    for prompt, output in zip(prompts, outputs, strict=True):
        ids, (choice,) = tokenizer(prompt).input_ids, output.outputs
        assert isinstance(output, RequestOutput) and (output.prompt, output.prompt_token_ids) == (prompt, ids)
        assert (choice.token_ids, choice.finish_reason, choice.logprobs) == (greedy(tiny, ids), "length", None)
        assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert len({output.request_id for output in outputs}) == 2
    assert llm.generate(prompts[0], temperature=0, max_tokens=6, ignore_eos=True)[0].text == outputs[0].outputs[0].text
    assert not capsys.readouterr().err


def test_each_prompt_may_have_its_own_params_and_be_token_ids(llm, tiny):
    prompts = [TokensPrompt(prompt_token_ids=np.array([5, 6, 7])), {"prompt": "a"}, [9] * 1020]
    params = [GREEDY, SamplingParams(n=200, max_tokens=2, seed=1), SamplingParams(max_tokens=99, ignore_eos=True)]
    first, second, third = llm.generate(prompts=prompts, sampling_params=params, use_tqdm=False, priority=[2, 1, 0])
    assert (first.prompt, first.outputs[0].token_ids) == (None, greedy(tiny, [5, 6, 7]))
    assert [one.index for one in second.outputs] == list(range(200)) and len({one.text for one in second.outputs}) > 20
    assert len(third.outputs[0].token_ids) == 4  # the context ends it


def test_log_probabilities_are_by_token_id_with_ranks(llm, tiny):
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=30, prompt_logprobs=0)
    (output,) = llm.generate([5, 6, 7], params, use_tqdm=False)
    (choice,) = output.outputs
    want = tiny[1](torch.tensor([[5, 6, 7, *choice.token_ids]])).logits[0].log_softmax(1)
    assert output.prompt_logprobs[0] is None and output.prompt_logprobs[2][7].logprob == pytest.approx(
        float(want[1, 7]), abs=1e-3
    )
    assert sorted(choice.logprobs[0], key=lambda id: choice.logprobs[0][id].rank) == want[2].topk(30).indices.tolist()
    assert choice.cumulative_logprob == pytest.approx(float(want[2].max() + want[3].max()), abs=1e-3)


def test_a_chat_is_rendered_by_the_template_and_may_be_constrained(llm):
    messages = [{"role": "user", "content": "Yes?"}]
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Yes", "No"]))
    (output,) = llm.chat(messages, params, use_tqdm=False)
    assert output.prompt == llm.get_tokenizer().apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert output.outputs[0].text in ("Yes", "No") and output.outputs[0].finish_reason == "stop"
    assert llm.get_default_sampling_params() == SamplingParams()


def test_a_reset_forgets_the_cached_prefixes(llm):
    def cached():
        return llm.generate([8] * 300, GREEDY, use_tqdm=False)[0].num_cached_tokens

    assert (cached(), cached(), llm.reset_prefix_cache(), cached()) == (0, 256, True, 0)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        ((["a", "b"], [GREEDY]), {}, ValueError, "2 prompts, but sampling_params has 1"),
        (("a", {"temperature": 0}), {}, TypeError, "SamplingParams"),
        (("a", GREEDY), {"temperature": 0}, TypeError, "not an option"),
        (("a", GREEDY), {"lora_request": object()}, ValueError, "lora_request"),
        (("a", GREEDY), {"priority": "high"}, ValueError, "priority"),
        (({"prompt": "a", "multi_modal_data": {"image": 1}}, GREEDY), {}, ValueError, "multi_modal_data"),
        (("a", SamplingParams(logprobs=41)), {}, ValueError, "at most 40"),
        (("a", SamplingParams(n=0)), {}, ValueError, "n must"),
    ],
)
def test_a_bad_call_names_its_cause(llm, arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        llm.generate(*arguments, **options)


def test_every_bad_keyword_is_named_at_once(tiny):
    with pytest.raises(ValueError, match=r"pipeline_parallel_size: .*\nenable_lora: .*\ndtype: "):
        LLM(tiny[0], pipeline_parallel_size=2, enable_lora=True, dtype="int3")
