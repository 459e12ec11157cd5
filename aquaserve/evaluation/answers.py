"""Puts tasks to each cache, and compares its greedy answers with those from the exact one."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from tqdm import tqdm

from aquaserve.evaluation.reader import EngineReader
from aquaserve.evaluation.statistics import score_interval, verdict
from aquaserve.evaluation.task import Question, Task
from aquaserve.frontend.request import GenerationRequest
from aquaserve.worker.request import SamplingParams

BATCH = 16
ALL = "all"  # the row that pools every task's questions

Answers = Mapping[str, Sequence[str]]  # by task


def answer(reader: EngineReader, tasks: Sequence[Task], label: str) -> Answers:
    found: dict[str, list[str]] = {task.name: [] for task in tasks}
    with tqdm(
        desc=f"Answering with {label}", total=sum(len(task.questions) for task in tasks), unit=" questions"
    ) as bar:
        for name, questions in tasks:
            for start in range(0, len(questions), BATCH):
                batch = questions[start : start + BATCH]
                requests = [GenerationRequest([q.prompt], SamplingParams(q.max_tokens, temperature=0)) for q in batch]
                found[name] += (choice.text for choice in reader.complete(requests))
                bar.update(len(batch))
    return found


def _row(answered: Sequence[tuple[Question, str, str]]) -> dict[str, Any]:
    """Figures for (question, our answer, the exact cache's). Those of scores are None if no question has a mark."""
    row = {"questions": len(answered), "changed": fmean(ours != exact for _, ours, exact in answered)}
    if not (marks := [(q.mark(ours), q.mark(exact)) for q, ours, exact in answered if q.mark]):
        return row | dict.fromkeys(("score", "difference", "interval", "verdict"))
    ours, exact = zip(*marks, strict=True)
    interval = score_interval(ours, exact)
    return {
        **row,
        "score": fmean(ours),
        "difference": fmean(ours) - fmean(exact),
        "interval": interval,
        "verdict": verdict(interval),
    }


def compare(tasks: Sequence[Task], ours: Answers, exact: Answers) -> dict[str, dict[str, Any]]:
    """A row of figures for each task, and one for them all."""
    answered = {name: list(zip(questions, ours[name], exact[name], strict=True)) for name, questions in tasks}
    answered[ALL] = [one for own in answered.values() for one in own]
    return {name: _row(own) for name, own in answered.items()}
