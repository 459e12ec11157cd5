"""What the bodies of Responses and Messages share. Both also take a chat completion's fields for sampling."""

import sys
from dataclasses import replace
from typing import Any, ClassVar

from aquaserve.frontend.json_limits import check_parts
from aquaserve.frontend.request import Chat, GenerationRequest, OutputFormat
from aquaserve.server.openai.messages import MAX_TOOLS, Message
from aquaserve.server.openai.requests import Body, ChatBody
from aquaserve.system.errors import InvalidRequest
from aquaserve.worker.request import SamplingParams


class AgentBody(Body):
    """A body with one choice, whose limit on tokens is a cap that the context may lower."""

    refused: ClassVar = ChatBody.refused | {
        "n": (1,),
        "echo": (False,),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "top_logprobs": (0,),
    }

    chat_template_kwargs: dict[str, Any] = {}

    def _chat_request(
        self, chat: Chat, defaults: SamplingParams, cap: int | None, answer: OutputFormat | None
    ) -> GenerationRequest:
        request = self._request(chat, defaults, None, sys.maxsize if cap is None else cap)
        if answer and request.output_format:
            message = f"An answer can be constrained in only one way, and {answer.param} adds a second."
            raise InvalidRequest(message, answer.param)
        params = replace(request.params, reports_progress=False)  # these APIs have no event for it
        return replace(request, params=params, fit_max_tokens=True, output_format=answer or request.output_format)

    def _chat(self, messages: list[Message], param: str, variables: dict[str, Any], **fields: Any) -> Chat:
        """`param` is the field that the messages came from. `fields` are the Chat's."""
        if len(fields["tools"]) > MAX_TOOLS:
            raise InvalidRequest(f"There are at most {MAX_TOOLS} tools.", "tools")
        arguments = (call.function.arguments for message in messages for call in message.tool_calls)
        try:
            check_parts(*(text for text in arguments if isinstance(text, str)))
        except ValueError as error:
            raise InvalidRequest(f"Invalid {param}: {error}.", param) from None
        variables = variables | {name: value for name, value in self.chat_template_kwargs.items() if value is not None}
        rendered = [message.for_template() for message in _merged(messages)]
        return Chat(messages=rendered, variables=variables, splits_reasoning=True, **fields)


def _merged(messages: list[Message]) -> list[Message]:
    """Makes one message of an assistant's reasoning, text and calls, and one of a run of system messages."""
    runs: list[list[Message]] = []
    for one in messages:
        last = runs[-1][-1] if runs else None
        new_thought = one.reasoning and last and (last.content or last.tool_calls)
        if last and one.role == last.role and one.role in ("assistant", "system") and not new_thought:
            runs[-1].append(one)
        else:
            runs.append([one])

    def joined(run: list[Message]) -> Message:
        fields = {
            "content": "\n\n".join(one.content for one in run if one.content),
            "reasoning": "\n".join(one.reasoning for one in run if one.reasoning) or None,
            "tool_calls": [call for one in run for call in one.tool_calls],
        }
        return run[0].model_copy(update=fields)

    return list(map(joined, runs))
