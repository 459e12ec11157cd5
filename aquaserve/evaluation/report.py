"""What `eval` finds for each bundle, as the JSON that it prints. docs/evaluation.md describes the fields."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from aquaserve.calibration.loss import Rows, score, work_of
from aquaserve.calibration.progress import stage
from aquaserve.config.settings import EVAL_MODES, PATHS
from aquaserve.evaluation.answers import BATCH, Answers, answer, compare
from aquaserve.evaluation.reader import EngineReader
from aquaserve.evaluation.recall import Haystack, recall
from aquaserve.evaluation.statistics import rise_interval, score_interval
from aquaserve.evaluation.task import Task
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.loading.model import Model
from aquaserve.tokenizer.tokenizer import Tokenizer

_BASELINES = ("exact", "fp8")  # which no bundle changes

Figures = dict[str, dict[str, Any]]  # by path or by mode


def _name(label: str, path: str) -> str:
    return path if path in _BASELINES else f"{label} {path}"


@dataclass(frozen=True)
class Evaluation:
    """A model, and the bundles to score it with, by their labels."""

    model: Model
    tokenizer: Tokenizer
    bundles: dict[str, Bundle]

    def on_text(self, rows: Rows, stacks: Sequence[Haystack]) -> dict[str, Figures]:
        """Each bundle's figures for each path."""
        paths, length = ("exact", *PATHS["adaptive"], "fp8"), max(map(len, rows))
        wanted = {_name(label, path): (bundle, path) for label, bundle in self.bundles.items() for path in paths}
        readers = {name: EngineReader(self.model, *how, length, self.tokenizer) for name, how in wanted.items()}
        with stage("loss", work_of(readers, rows)) as advance:
            scores = score(readers, rows, advance)
        recalled = recall(readers, stacks)
        figures = {
            name: {
                "bits": found.bits,
                "perplexity": found.perplexity,
                **asdict(found.loss),
                "recalled": sum(recalled[name]),
                "facts": len(recalled[name]),
                "rise_interval": rise_interval(found.excess, found.loss.tokens),
                "recall_interval": score_interval(recalled[name], recalled["exact"]) if stacks else None,
            }
            for name, found in scores.items()
        }
        return {label: {path: figures[_name(label, path)] for path in paths} for label in self.bundles}

    def on_tasks(self, tasks: Sequence[Task], modes: Sequence[str]) -> dict[str, Figures]:
        """Each bundle's figures for `exact` and for each of these modes. Modes that read alike are run once."""
        context = max(len(question.prompt) + question.max_tokens for task in tasks for question in task.questions)
        runs: dict[str, tuple[float, Answers]] = {}
        report: dict[str, Figures] = {label: {} for label in self.bundles}
        for label, bundle in self.bundles.items():
            for mode in ("exact", *modes):
                if (name := _name(label, path := EVAL_MODES[mode])) not in runs:
                    reader = EngineReader(self.model, bundle, path, context, self.tokenizer, BATCH)
                    runs[name] = reader.bits, answer(reader, tasks, mode)
                    del reader  # before the next one takes its memory
                bits, answers = runs[name]
                report[label][mode] = {"bits": bits, "tasks": compare(tasks, answers, runs["exact"][1])}
        return report
