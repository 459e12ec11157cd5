"""What the tests send to a model with random weights, so that its replies are known."""

EOS = 2
QUESTION = [{"role": "user", "content": "Hi"}]

# It shows each field of a message, and opens a thought if `think` is set.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:{{ m.reasoning }}{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}bot:{{ '<think>' if think and enable_thinking is not false }}{% endif %}"
)

# Only ANSWER fits it.
SCHEMA = {
    "type": "object",
    "properties": {"fish": {"enum": ["cod"]}},
    "required": ["fish"],
    "additionalProperties": False,
}
ANSWER = {"fish": "cod"}
TOOLS = [{"type": "function", "function": {"name": "catch", "description": "Fishes.", "parameters": SCHEMA}}]


def one_call(token_id):
    """The fields of a chat whose reply calls the tool once, without thought."""
    bias = {EOS: 100, token_id("]"): 50, token_id("<think>"): -100}
    return {"tools": TOOLS, "tool_choice": "required", "logit_bias": bias, "temperature": 0}


def repeating(token, times=3):
    """The fields of a request whose reply is one token, over and over."""
    return {"logit_bias": {token: 100}, "max_tokens": times}
