import json
import re

import pytest
import torch
import transformers

from aquaserve.cli.main import main
from aquaserve.config.settings import ModelConfig
from aquaserve.evaluation import marks
from aquaserve.evaluation.answers import answer, compare
from aquaserve.evaluation.generated import ANSWER_TOKENS, PUZZLES, generate_task
from aquaserve.evaluation.reader import EngineReader
from aquaserve.evaluation.task import Question, Task
from aquaserve.evaluation.task_files import read_task
from aquaserve.kv_cache.bundle import save_bundle
from aquaserve.models.loading.model import load_model
from aquaserve.server.openai.requests import ChatBody
from aquaserve.system.errors import UserError
from aquaserve.tokenizer.tokenizer import Tokenizer

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
SUM = {"question": "What is 600 + 600?", "answer": "6 + 6 = 12\n#### 1,200"}
LONG = {"dataset": "hotpotqa_e", "input": "Who?", "context": "A" + "." * 3000 + "Z", "answers": ["Bo", "the red fox"]}
CHAT = {
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "content": "Yo"}]
}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.load(tiny[0], TEMPLATE)


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(*records, context=600):
        (path := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, records)))
        return read_task(
            path, tokenizer, context, 9, lambda r: ChatBody.parse(json.dumps(r).encode()).to_chat()
        ).questions

    return read


def solve(name, text):
    """Answers a generated question from its text alone."""
    if name == "retrieval":
        return [
            re.search(rf"'{n}' is (\d+)", text)[1] for n in re.findall(r"'(\w+)'", text.rpartition("[assistant]")[2])
        ]
    if name == "tracing":
        chain = [re.search(r"the value (\d+)", text)[1]]
        for variable, value in re.findall(r"Let (\w+) = (\w+)", text):
            chain += [variable] * (value in chain)
        return chain[1:]
    words = text.split("\n\n")[1].split(", ")
    return sorted(set(words), key=words.count)[-5:]


@pytest.mark.parametrize("context", [1000, 20_000])
@pytest.mark.parametrize("name", PUZZLES)
def test_a_generated_question_fills_its_context_and_has_its_answer_in_it(tokenizer, name, context):
    questions = generate_task(name, tokenizer, context, 3).questions
    assert len({question.prompt for question in questions}) == 3
    for prompt, _, mark in questions:
        assert 0.85 * context < len(prompt) + ANSWER_TOKENS <= context
        right = solve(name, tokenizer.pretrained.decode(prompt))
        assert (mark(", ".join(right)), mark(right[0]), mark("none")) == (1, 1 / len(right), 0)


def test_a_context_too_short_for_a_task_is_refused(tokenizer):
    with pytest.raises(UserError, match="tracing needs a --context that is at least"):
        generate_task("tracing", tokenizer, 200, 1)


def test_each_kind_of_file_is_asked_and_marked_in_its_own_way(read, tokenizer):
    trec = LONG | {"dataset": "trec", "answers": ["Other place"], "all_classes": ["place", "Other place", "Date"]}
    total, long, chat, kind = read(SUM, LONG, CHAT, trec)
    assert [total.mark(text) for text in ("It is $1200.00.", "1200, or 12", "")] == [1, 0, 0]
    assert re.fullmatch(r"\[user\]A\.+Z\n\n.*\n\nWho\?\[assistant\]", tokenizer.pretrained.decode(long.prompt))
    assert 560 < len(long.prompt) <= 600 - long.max_tokens and long.mark("A fox!") == pytest.approx(2 / 3)
    assert (tokenizer.pretrained.decode(chat.prompt), chat.mark) == ("[user]Hi[assistant]", None)
    assert [kind.mark(text) for text in ("\nOther place\nDate", "Other place, Date", "place")] == [1, 0.5, 0]


def test_marks():
    assert marks.rouge_l("police kill the gunman", "police killed the gunman") == 0.75  # from the paper on ROUGE
    assert marks.rouge_l("the gunman kill police", "police killed the gunman") == 0.5
    assert marks.word_f1("北京市", "北京") == 0.8
    assert marks.right_numbers("Paragraph 3, or 12", "Paragraph 12") == 0.5
    assert marks.line_similarity("```python\n# so\nx = 1\ny", "x = 2") == 0.8


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "line 2, is none of GSM8K"),
        (SUM | {"answer": "many"}, "ends in a number"),
        (SUM | {"question": "?" * 600}, "needs a --context of"),
        (LONG | {"dataset": "mine"}, "from the set 'mine'"),
        (LONG | {"answers": "Bo"}, "list of strings named answers"),
        (LONG | {"dataset": "trec"}, "all_classes"),
        ({"messages": CHAT["messages"][1:]}, "line 2: The chat has no message"),
        ({"messages": [3]}, "line 2: .*messages"),
    ],
)
def test_a_bad_line_is_named(read, record, message):
    with pytest.raises(UserError, match=message):
        read(SUM, record)


def test_the_fp8_cache_is_transformers_own_with_its_keys_and_values_rounded(tiny, tokenizer):
    class Rounding(transformers.DynamicCache):
        def update(self, keys, values, *rest, **named):
            return super().update(*(x.to(torch.float8_e4m3fn).float() for x in (keys, values)), *rest, **named)

    ids = list(range(3, 290))
    reader = EngineReader(load_model(ModelConfig(tiny[0])), None, "fp8", 300, tokenizer)
    want, exact = (tiny[1](torch.tensor([ids]), past_key_values=cache).logits[0] for cache in (Rounding(), None))
    assert (reader.head.logits(reader.states(ids)) - want).norm() < 0.2 * (exact - want).norm()


def test_answers_are_transformers_greedy_ones_and_are_compared_in_pairs(tiny, tokenizer):
    prompts = [tuple(range(3 + i, 40)) for i in range(18)]
    task = Task("t", [Question(prompt, 6, lambda text: float(text == "right")) for prompt in prompts])
    found = answer(EngineReader(load_model(ModelConfig(tiny[0])), None, "exact", 64, tokenizer, 16), [task], "exact")
    for prompt, text in list(zip(prompts, found["t"], strict=True))[::17]:
        ids = tiny[1].generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        assert text == tokenizer.pretrained.decode(ids, skip_special_tokens=True)
    row = compare([task], {"t": ["right"] * 3 + ["odd"] * 15}, {"t": ["right"] * 12 + ["odd"] * 6})["t"]
    assert (row["score"], row["difference"], row["changed"], row["verdict"]) == (
        1 / 6,
        pytest.approx(-0.5),
        0.5,
        "worse",
    )


def test_eval_puts_tasks_to_every_mode_and_draws_them(tiny, tiny_bundle, tmp_path, capsys):
    save_bundle(tiny_bundle, tmp_path / "bundle")
    (tmp_path / "long.jsonl").write_text(json.dumps(LONG) + "\r\n", encoding="utf-16")
    flags = (
        f"eval {tiny[0]} --kv-bundle {tmp_path}/bundle --context 700 --samples 2 --task tracing {tmp_path}/long.jsonl"
    )
    assert main([*flags.split(), "--json", "--plot", f"{tmp_path}/tasks.svg"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    modes = report["modes"]
    assert list(modes) == ["exact", "fp8", "adaptive", "resumed", "direct", "aqua"] and "paths" not in report
    assert {name: row["questions"] for name, row in modes["aqua"]["tasks"].items()} == {
        "tracing": 2,
        "long": 1,
        "all": 3,
    }
    assert modes["exact"]["tasks"]["all"]["changed"] == 0 < modes["fp8"]["tasks"]["all"]["changed"]
    assert modes["fp8"]["bits"] == 8 > modes["direct"]["bits"] >= modes["aqua"]["bits"]
    assert "tracing" in (tmp_path / "tasks.svg").read_text()

    assert main([*flags.split(), "--modes", "resumed"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"adaptive, resumed .* to .*%  no loss shown", printed) and "fp8" not in printed
