"""Tasks from JSON Lines: GSM8K's, LongBench's, or chats. Each line's fields say which it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from aquaserve.evaluation import marks
from aquaserve.evaluation.task import Question, Task, asked, longest_within, plain_prompt
from aquaserve.frontend.input_processor import encode_chat
from aquaserve.frontend.request import Chat
from aquaserve.system.errors import InvalidRequest, UserError
from aquaserve.system.user_files import read_json_lines
from aquaserve.tokenizer.tokenizer import Tokenizer

REPLY_TOKENS = 256  # for a sum or a chat

ChatParser = Callable[[dict[str, Any]], Chat]  # an API's dialect


class _Kind(NamedTuple):
    """How some of LongBench's sets are asked and marked."""

    request: str | None  # follows the context. None if the model is to continue the text instead.
    mark: Callable[..., float]


_SHORT = _Kind("Answer from the text above, in as few words as will do.", marks.word_f1)
_SUMMARY = _Kind("Summarize the text above, as far as it bears on any question below.", marks.rouge_l)
_WHICH = _Kind("Give the number of the paragraph above that the following describes.", marks.right_numbers)
_HOW_MANY = _Kind("Some paragraphs above are repeats. Give only the number of different ones.", marks.right_numbers)
_CLASS, _CODE = _Kind(None, marks.right_class), _Kind(None, marks.line_similarity)
_LONGBENCH = {  # with the tokens that LongBench allows an answer
    **dict.fromkeys(("narrativeqa", "qasper"), (_SHORT, 128)),
    **dict.fromkeys(("multifieldqa_en", "multifieldqa_zh"), (_SHORT, 64)),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), (_SHORT, 32)),
    **dict.fromkeys(("gov_report", "qmsum", "multi_news", "vcsum"), (_SUMMARY, 512)),
    **dict.fromkeys(("passage_retrieval_en", "passage_retrieval_zh"), (_WHICH, 32)),
    **dict.fromkeys(("trec", "lsht"), (_CLASS, 64)),
    **dict.fromkeys(("lcc", "repobench-p"), (_CODE, 64)),
    "dureader": (_Kind("Answer from the text above.", marks.rouge_l), 128),
    "passage_count": (_HOW_MANY, 32),
    "triviaqa": (_Kind(None, marks.word_f1), 32),
    "samsum": (_Kind(None, marks.rouge_l), 128),
}


def _strings(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, str) for one in value)


def _longbench(record: dict[str, Any], tokenizer: Tokenizer, context: int, where: str) -> Question:
    if (name := record["dataset"].removesuffix("_e")) not in _LONGBENCH:
        raise UserError(f"{where} is from the set {name[:80]!r}. LongBench's are: {', '.join(sorted(_LONGBENCH))}.")
    (kind, max_tokens), text = _LONGBENCH[name], record["context"]
    if not all(_strings(record.get(field)) for field in ("answers", *["all_classes"] * (kind is _CLASS))):
        raise UserError(f"{where} needs a list of strings named answers{', and all_classes' * (kind is _CLASS)}.")
    compare = partial(kind.mark, classes=record["all_classes"]) if kind is _CLASS else kind.mark
    answers: Sequence[str] = record["answers"]

    def prompt(size: int) -> tuple[int, ...]:
        kept = text[: size // 2] + text[len(text) - (size + 1) // 2 :]  # cut from the middle, as LongBench does
        if kind.request:
            return asked(tokenizer, f"{kept}\n\n{kind.request}\n\n{record['input']}".rstrip())
        return plain_prompt(tokenizer, kept + ("" if kind is _CODE else "\n") + record["input"])

    def mark(answer: str) -> float:
        if not kind.request and kind is not _CODE:  # it goes on to make up the next example
            answer = answer.lstrip("\n").partition("\n")[0]
        return max(compare(answer, reference) for reference in answers)

    most = min(len(text), context * tokenizer.vocabulary.longest)
    return Question(longest_within(context - max_tokens, prompt, most, where), max_tokens, mark)


def _before_last_reply(chat: Chat) -> Chat:
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InvalidRequest("The chat has no message to reply to.")
    return replace(chat, messages=messages, add_generation_prompt=True, continue_final_message=False)


def _question(record: Any, tokenizer: Tokenizer, context: int, where: str, parse_chat: ChatParser) -> Question:
    match record:
        case {"question": str(question), "answer": str(answer)} if marks.last_number(answer) is not None:
            prompt = asked(tokenizer, f"{question}\n\nWork it out briefly, and end with the result as a number.")
            found = Question(prompt, REPLY_TOKENS, partial(marks.same_result, reference=answer))
        case {"dataset": str(), "context": str(), "input": str()}:
            found = _longbench(record, tokenizer, context, where)
        case {"messages": list()}:
            chat = _before_last_reply(parse_chat(record))
            found = Question(encode_chat(tokenizer, chat).tokens, REPLY_TOKENS, None)
        case _:
            raise UserError(
                f"{where} is none of GSM8K (a question, and an answer that ends in a number), "
                "LongBench (dataset, context, input and answers) or a chat (messages)."
            )
    if (needed := len(found.prompt) + found.max_tokens) > context:
        raise UserError(f"{where} needs a --context of {needed:,} tokens.")
    return found


def read_task(path: Path, tokenizer: Tokenizer, context: int, samples: int, parse_chat: ChatParser) -> Task:
    """The file's first `samples` lines."""
    questions = []
    for number, record in read_json_lines(path)[:samples]:
        try:
            questions.append(_question(record, tokenizer, context, f"{path}, line {number},", parse_chat))
        except InvalidRequest as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    return Task(path.stem, questions)
