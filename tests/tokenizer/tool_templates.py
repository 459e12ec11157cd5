"""A minimal chat template for each format of tool calls, with the quirks of its maker's."""


def _template(call, before="", between="", after="", check="", opening="<|turn|>assistant:"):
    """`call` writes the function `f`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + check + "<|turn|>{{ m.role }}:"
        "{{ m.content }}{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if not loop.first %}{{ '" + between + "' }}{% endif %}" + call + "{% endfor %}" + after + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def _refuses(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_EACH = "{% for key, value in f.arguments | items %}"
_KEYWORDS = "{{ f.name }}(" + _EACH + "{{ key }}={{ value | VALUE }}{{ '' if loop.last else ', ' }}{% endfor %})"
_SHORT_IDS = _refuses(
    "m.role == 'tool' and m.tool_call_id | length != 9 or m.tool_calls and m.tool_calls[0].id | length != 9"
)
_QWEN_VALUE = "{{ value | tojson if value is iterable and value is not string else value }}"
_GLM_VALUE = "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n"

TEMPLATES = {
    "hermes": _template("<tool_call>\n" + _OBJECT + "}\n</tool_call>", between="\\n"),
    "llama3_json": _template(
        _OBJECT.replace('"arguments"', '"parameters"') + "}",
        check=_refuses("m.role == 'ipython' or m.tool_calls and m.tool_calls | length > 1"),
    ),
    "granite": _template(_OBJECT + "}", "<|tool_call|>[", ", ", "]"),
    "mistral": _template(_OBJECT + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]", _SHORT_IDS),
    "mistral_args": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral_args, with ids": _template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", check=_SHORT_IDS
    ),
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ f.name }}>\n" + _EACH + "<parameter={{ key }}>\n" + _QWEN_VALUE
        + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between="\\n",
    ),
    "glm45": _template(
        "<tool_call>{{ f.name }}\n" + _EACH + "<arg_key>{{ key }}</arg_key>\n" + _GLM_VALUE
        + "{% endfor %}</tool_call>",
        between="\\n",
    ),
    "pythonic": _template(
        _KEYWORDS.replace("value | VALUE", "([value] | string)[1:-1]"), "<|python_start|>[", ", ", "]<|python_end|>"
    ),
    "olmo3": _template(_KEYWORDS.replace("VALUE", "tojson"), "<function_calls>", "\\n", "</function_calls>"),
    "openai": _template(
        "{% if loop.first %}{{ ' ' }}to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}<|call|>{% endif %}"
    ),
}  # fmt: skip
