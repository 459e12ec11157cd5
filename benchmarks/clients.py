"""Checks that others' clients work unchanged against a server of SmolLM2-135M, and exits with 1 if one doesn't.

    pip install langchain-openai litellm 'lm-eval[api,hf]'
    python benchmarks/clients.py [langchain] [litellm] [lm-eval]

lm-eval scores a small task through the server and through transformers, both in float32, and the two must agree.
"""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel
from served import NAME, Verdicts, served

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
TOLERANCE = 0.01  # nats, in the log-likelihood of a whole answer

# Nothing is reported or fetched, but the model.
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
os.environ |= {f"{name}_TRACING{version}": "false" for name in ("LANGSMITH", "LANGCHAIN") for version in ("", "_V2")}
os.environ |= {"no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}", "OPENAI_API_KEY": "unused"}

_LOG = "".join(f"On day {day} the ferry carried {day * 7 % 31} bicycles across the sound. " for day in range(1, 21))
ITEMS = [  # the right answer is first
    ("Water freezes into", ["ice", "steam", "a kind of sand"]),
    ("The opposite of tall is", ["short", "green", "Tuesday"]),
    ("Seven and five make", ["12", "75", "two hundred and one"]),
    ("In a Paris café you might order", ["a crème brûlée", "日本の電車", "🙂🙂"]),
    ("def add(a, b):\n    return", ["a + b", "a - b", "None  # later"]),
    (_LOG + "The ferry carried", ["bicycles", "elephants", "nothing at all, on any day"]),  # it spans several pages
]


class City(BaseModel):
    """Looks up a city."""

    name: Literal["Paris", "Rome"]
    capital: bool


def langchain(url: str, verdicts: Verdicts) -> None:
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=NAME, base_url=f"{url}/v1", temperature=0, max_tokens=80, stream_usage=True)
    whole = model.invoke(QUESTION)
    verdicts.check("Paris" in whole.content, f"LangChain invoke: {whole.content!r}")
    first, *rest = model.stream(QUESTION)
    joined = sum(rest, first)
    same = (joined.content, joined.usage_metadata) == (whole.content, whole.usage_metadata)
    verdicts.check(same, "LangChain stream: the same text and usage")
    verdicts.check(asyncio.run(model.ainvoke(QUESTION)).content == whole.content, "LangChain ainvoke: the same text")
    for method in ("json_schema", "function_calling"):
        city = model.with_structured_output(City, method=method).invoke(QUESTION)
        verdicts.check(isinstance(city, City), f"LangChain structured output by {method}: {city!r}")

    tool = StructuredTool.from_function(lambda name, capital: "It is sunny.", name="City", args_schema=City)
    calling = model.bind_tools([tool], tool_choice="any", parallel_tool_calls=False)
    asked = calling.invoke(QUESTION)
    first, *rest = calling.stream(QUESTION)
    (call,), (streamed,) = asked.tool_calls, sum(rest, first).tool_calls
    verdicts.check(call["args"] == streamed["args"], f"LangChain tools, streamed or not: {call['args']}")
    answer = model.bind_tools([tool]).invoke([HumanMessage(QUESTION), asked, tool.invoke(call)], max_tokens=8)
    longer = answer.usage_metadata["input_tokens"] > asked.usage_metadata["total_tokens"]
    verdicts.check(longer, "LangChain tools: the call and its result go back")


def litellm(url: str, verdicts: Verdicts) -> None:
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    for provider in ("openai", "hosted_vllm"):
        model = {"model": f"{provider}/{NAME}", "api_base": f"{url}/v1", "temperature": 0, "max_tokens": 80}
        chat = model | {"messages": [{"role": "user", "content": QUESTION}]}
        whole = litellm.completion(**chat).choices[0].message.content
        verdicts.check("Paris" in whole, f"LiteLLM {provider} completion: {whole!r}")
        chunks = litellm.completion(**chat, stream=True)
        joined = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        verdicts.check(joined == whole, f"LiteLLM {provider} stream: the same text")
        city = City.model_validate_json(litellm.completion(**chat, response_format=City).choices[0].message.content)
        verdicts.check(city.name == "Paris", f"LiteLLM {provider} structured output: {city!r}")
        tool = {"type": "function", "function": {"name": "City", "parameters": City.model_json_schema()}}
        chunks = litellm.completion(
            **chat, tools=[tool], tool_choice="required", parallel_tool_calls=False, stream=True
        )
        (call,) = litellm.stream_chunk_builder(list(chunks)).choices[0].message.tool_calls
        city = City.model_validate_json(call.function.arguments)
        verdicts.check(call.function.name == "City", f"LiteLLM {provider} streamed tool call: {city!r}")
        text = litellm.text_completion(**model | {"max_tokens": 3}, prompt="One, two, three,").choices[0].text
        verdicts.check("four" in text, f"LiteLLM {provider} text_completion: {text!r}")
        try:
            raised = litellm.completion(**chat | {"max_tokens": 10**6})
        except litellm.BadRequestError as error:
            raised = error
        overflow = isinstance(raised, litellm.ContextWindowExceededError)
        verdicts.check(overflow, f"LiteLLM {provider} overflow: {type(raised).__name__}")


def lm_eval(url: str, verdicts: Verdicts) -> None:
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    def answers(folder: Path, backend: str, **arguments: Any) -> tuple[list[Any], list[str]]:
        """Each choice's log-likelihood and whether it is the greedy one, and each generated text."""
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        results = simple_evaluate(
            backend, arguments, tasks=["choose", "write"], task_manager=manager, device="cpu", bootstrap_iters=0
        )
        samples = {task: sorted(found, key=lambda one: one["doc_id"]) for task, found in results["samples"].items()}
        return tuple([one for doc in samples[task] for one in doc["filtered_resps"]] for task in ("choose", "write"))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (data := folder / "items.json").write_text(json.dumps([{"text": t, "choices": c} for t, c in ITEMS]))
        common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": name}}
        common |= {"test_split": "test", "doc_to_text": "text"}
        choose = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
        write = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
        write |= {"generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False}}
        for task, fields, metric in (("choose", choose, "acc"), ("write", write, "exact_match")):
            metrics = [{"metric": metric, "aggregation": "mean", "higher_is_better": True}]
            (folder / f"{task}.yaml").write_text(json.dumps({"task": task, "metric_list": metrics} | common | fields))

        expected, texts = answers(folder, "hf", pretrained=MODEL, dtype="float32")
        server = {"model": NAME, "base_url": f"{url}/v1/completions"}
        for how, arguments in {
            "a local tokenizer, in batches": {"tokenizer_backend": "huggingface", "tokenizer": MODEL, "batch_size": 4},
            "the server's tokenizer, concurrently": {"tokenizer_backend": "remote", "num_concurrent": 4},
        }.items():
            found, written = answers(folder, "local-completions", **server, **arguments)
            pairs = list(zip(found, expected, strict=True))
            worst = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs)
            agree = worst < TOLERANCE and all(ours[1] == theirs[1] for ours, theirs in pairs)
            verdicts.check(agree, f"lm-eval with {how}: {len(pairs)} log-likelihoods are within {worst:.1e}")
            verdicts.check(written == texts, f"lm-eval with {how}: the same {len(texts)} greedy texts")


def main() -> None:
    clients, verdicts = {"langchain": langchain, "litellm": litellm, "lm-eval": lm_eval}, Verdicts()
    if not set(names := sys.argv[1:] or clients) <= clients.keys():
        raise SystemExit(__doc__)
    with served(MODEL, "--dtype", "float32", "--kv-cache", "exact", "--kv-cache-memory-bytes", "256M") as server:
        for name in names:
            clients[name](server.url, verdicts)
    raise SystemExit(verdicts.missed)


if __name__ == "__main__":
    main()
