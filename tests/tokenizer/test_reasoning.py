import pytest

from aquaserve.system.errors import UserError
from tests.server.live_server import LiveServer
from tests.server.replies import HELLO, Chat, calls_of, tool
from tests.server.scripted_engine import ScriptedEngine
from tests.tokenizer import tiny_tokenizers

SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opened %}<think>\n{% endif %}"
CALL = '<tool_call>{"name": "go", "arguments": {}}</tool_call>'


def chat_of(parser, special=False):
    template = tiny_tokenizers.TEMPLATE + SWITCH
    return Chat(tiny_tokenizers.tagged(special), reasoning_parser=parser, chat_template=template)


@pytest.fixture(scope="module", params=[False, True])
def chat(request):
    return chat_of("qwen3", special=request.param)


def parts(choice):
    return getattr(choice.message, "reasoning", None), choice.message.content


def test_thought_has_its_own_field_under_both_names(chat):
    choice = chat.says("<think>\nSo 語.</think>\n\n\nYes.")
    assert parts(choice) == ("So 語.", "\nYes.")
    assert choice.message.reasoning_content == "So 語."
    assert parts(chat.says("<think>So.</think>Yes.", include_reasoning=False)) == (None, "Yes.")
    assert parts(chat.says("<think>So", "length")) == ("So", None)


def test_the_end_of_the_prompt_decides_whether_a_reply_starts_in_thought():
    qwen, deepseek, text = chat_of("qwen3"), chat_of("deepseek_r1"), "So.</think>Yes <think>."
    thought = ("So.", "Yes <think>.")
    assert (
        parts(qwen.says(text)) == parts(qwen.says(text, messages=[HELLO[0] | {"content": "<think>"}])) == (None, text)
    )
    assert parts(qwen.says(text, chat_template_kwargs={"opened": True})) == thought
    assert parts(deepseek.says(text)) == parts(deepseek.says("<think>" + text)) == thought
    assert parts(deepseek.says(text, reasoning_effort="none")) == (None, text)
    begun = [*HELLO, {"role": "assistant", "content": "<think>Well"}]
    assert parts(qwen.says(text, messages=begun, continue_final_message=True)) == thought
    assert parts(chat_of(None).says("<think>" + text)) == (None, "<think>" + text)


def test_text_held_for_a_stop_string_stays_on_its_side_of_the_tag(chat):
    assert parts(chat.says("<think>ab</think>cd!e", stop=["bc", "!"])) == ("ab", "cd")
    assert parts(chat.says("<think>ab</think>cd", stop="</think>")) == ("ab", None)


def test_calls_are_read_only_after_the_thought(chat):
    choice = chat.says(f"<think>{CALL}</think>\n\n{CALL}", tools=[tool("go")])
    assert (parts(choice), calls_of(choice)) == ((CALL, None), [("go", "{}")])


def test_a_grammar_starts_after_the_thought(chat):
    body = {"structured_outputs": {"choice": ["yes", "no"]}}
    texts = ["<think>Any {thing.</think>\n\nyes", "no", "So.</think>\n\nno", "<think>yes", "<think></think>\n\nmaybe"]
    assert [chat.allows(text, **body) for text in texts] == [True, True, False, False, False]
    opened = body | {"chat_template_kwargs": {"opened": True}}
    assert [chat.allows(text, **opened) for text in texts] == [True, False, True, False, False]
    assert [chat.allows(text, reasoning_effort="none", **body) for text in texts] == [False, True, False, False, False]
    assert {choice.message.content for choice in chat.babbles(8, ["</think>"], **opened)} == {"yes", "no"}


def test_a_server_takes_the_operators_template_and_parsers(tmp_path):
    tiny_tokenizers.tagged().save_pretrained(tmp_path)
    template = "{% if tools %}{{ messages[0].content }}{% endif %}"  # which the scripted engine says back
    settings = {"chat_template": template, "tool_call_parser": "llama3_json", "reasoning_parser": "qwen3"}
    with LiveServer(ScriptedEngine, tmp_path, **settings) as server:
        (choice,) = server.chat('<think>So.</think>{"name": "go", "parameters": {}}', tools=[tool("go")]).choices
        assert server.metric("vllm:request_success_total", finished_reason="stop") == 1
    assert (parts(choice), calls_of(choice), choice.finish_reason) == (("So.", None), [("go", "{}")], "tool_calls")


def test_a_model_without_the_tags_is_refused_at_start_up():
    with pytest.raises(UserError, match="--reasoning-parser needs the tokens"):
        Chat(tiny_tokenizers.byte_level(), reasoning_parser="qwen3")


def test_mistrals_tags_and_tags_that_are_plain_text_are_split_too():
    pretrained = tiny_tokenizers.byte_level()
    pretrained.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    mistral = Chat(pretrained, family="mistral3", chat_template=tiny_tokenizers.TEMPLATE + "{# [THINK] #}")
    assert parts(mistral.says("[THINK]So.[/THINK]Yes.")) == ("So.", "Yes.")
    olmo = Chat(tiny_tokenizers.byte_level(), family="olmo3", chat_template=tiny_tokenizers.TEMPLATE + "<think>")
    assert parts(olmo.says("1 </t 2</think>\n\nYes </think>.")) == ("1 </t 2", "Yes </think>.")
    assert parts(olmo.says("So </th", "length")) == ("So </th", None)
    texts = "So.</think>\n\nyes", "So.</think>\n\nno</think>\n\nyes"
    assert [olmo.allows(text, guided_choice=["yes"]) for text in texts] == [True, False]
