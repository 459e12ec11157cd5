"""Agents' own libraries, on their defaults, each through a streamed tool call and its result, on a real model."""

import asyncio
import json

import anthropic
import pytest

from aquaserve.config.paging import PAGE
from tests.cli.test_main import serving

pytestmark = pytest.mark.real_model

MODEL = "ibm-granite/granite-4.0-350m"
RULES = "You are a harbour's assistant. Use the tools to answer.\n" + "".join(
    f"Berth {n} is open. " for n in range(200)
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
RESULT = "17 degrees and foggy"


def question(city):
    """Long enough to fill a page that no other conversation has."""
    return f"I sail to {city} today." + " The crew is ready." * 26 + f" What is the weather in {city}?"


@pytest.fixture(scope="module")
def client():
    """The libraries send no temperature, so the server's makes the test repeat itself."""
    greedy = '{"temperature": 0, "max_new_tokens": 48}'
    with serving(MODEL, "--kv-cache", "exact", "--override-generation-config", greedy) as (client, _):
        yield client


def check(arguments, city, answer, first_prompt, second_prompt, cached):
    assert (arguments, "17" in answer) == ({"city": city}, True), answer
    assert cached >= first_prompt // PAGE * PAGE and cached > 0.9 * second_prompt


def test_openai_chat_completions(client):
    def turn():
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        stream = client.chat.completions.stream(
            model=MODEL, messages=messages, tools=tools, stream_options={"include_usage": True}
        )
        with stream as events:
            return events.get_final_completion()

    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question("Cork")}]
    (call,) = (first := turn()).choices[0].message.tool_calls
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    usage, answer = (second := turn()).usage, second.choices[0].message.content
    counts = first.usage.prompt_tokens, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
    check(json.loads(call.function.arguments), "Cork", answer, *counts)


def test_openai_responses(client):
    def turn(**body):
        tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
        with client.responses.stream(model=MODEL, instructions=RULES, tools=tools, **body) as events:
            return events.get_final_response()

    (call,) = (first := turn(input=question("Brest"))).output
    second = turn(
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}],
        previous_response_id=first.id,
    )
    counts = first.usage.input_tokens, second.usage.input_tokens, second.usage.input_tokens_details.cached_tokens
    check(json.loads(call.arguments), "Brest", second.output_text, *counts)


def test_anthropic_messages(client):
    def turn():
        tools = [TOOL | {"input_schema": SCHEMA}]
        with claude.messages.stream(
            model=MODEL, max_tokens=64000, system=RULES, messages=messages, tools=tools
        ) as events:
            message = events.get_final_message()
        return message.content, message.usage.input_tokens + (cached := message.usage.cache_read_input_tokens), cached

    with anthropic.Anthropic(base_url=str(client.base_url).removesuffix("/v1/"), api_key="none") as claude:
        messages = [{"role": "user", "content": question("Oslo")}]
        (call,), first_prompt, _ = turn()
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        (answer,), *counts = turn()
    check(call.input, "Oslo", answer.text, first_prompt, *counts)


@pytest.fixture
def weather(client, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # which would send traces to OpenAI

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return RESULT

    return get_weather, (asked := [])


def test_the_openai_agents_sdk(weather):
    import agents

    async def run():
        agent = agents.Agent(
            "harbour", model=agents.OpenAIProvider().get_model(MODEL), tools=[agents.function_tool(weather[0])]
        )
        result = agents.Runner.run_streamed(agent, "What is the weather in Paris?")
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert "17" in asyncio.run(run()) and weather[1] == ["Paris"]


def test_pydantic_ai(weather):
    import pydantic_ai

    async def run():
        agent = pydantic_ai.Agent(f"openai:{MODEL}", tools=[weather[0]])
        async with agent.run_stream("What is the weather in Paris?") as result:
            return await result.get_output()

    assert "17" in asyncio.run(run()) and weather[1] == ["Paris"]
