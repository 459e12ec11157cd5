"""Decides how many tokens to draft for each running sequence, from what drafts have been gaining and costing.

A draft's j-th token gains a token with a chance of pʲ, where p is how often that sequence's drafts are accepted. It
takes some time to make and to check. That time, over the time that a token takes in a plain step of the same batch, is
its *cost*, and it is drafted only if pʲ is more. So drafts shrink and stop by themselves, on text that can't be guessed
and under a load that leaves no arithmetic to spare. Now and then a step tries the other way, to see if that holds.
"""

from collections.abc import Collection, Hashable
from copy import copy
from dataclasses import replace

from aquaserve.config.settings import EngineConfig
from aquaserve.config.speculation import SpeculativeConfig
from aquaserve.engine.info import DraftCounts
from aquaserve.kv_cache.budget import CacheRequirements, find_budget, plan_memory
from aquaserve.kv_cache.cache import KVCache
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.checkpoint import Checkpoint
from aquaserve.models.loading.configs import read_spec
from aquaserve.parallel.peers import Peers
from aquaserve.scheduler.scheduler import Scheduler
from aquaserve.scheduler.sequence import Sequence
from aquaserve.system.errors import UserError
from aquaserve.worker.drafters import Drafter, ModelDrafter, NgramDrafter
from aquaserve.worker.model_runner import most_logits
from aquaserve.worker.plan import SchedulerOutput, StepResults

DRAFT_CACHE_SHARE = 1 / 8  # of the cache's bytes, for a draft model's
FIRST_ACCEPTANCE, FIRST_COST, LEAST_COST = 0.75, 0.2, 0.02  # the first two until they are measured
PATIENCE = 64  # steps after which a plain one is timed again, or a draft is tried whatever it costs
LULL = 8  # steps with no draft, after which a GPU's steps overlap again, but for one in so many


def make_drafter(target: Decoder, config: EngineConfig, tokens: int, seqs: int) -> tuple[Drafter, int]:
    """The drafter that the settings ask for, and the bytes of the cache's budget that it takes."""
    settings, ops = config.speculative_config, target.ops
    assert settings
    if not settings.folder:
        return NgramDrafter(settings.ngrams), 0
    ops = copy(ops)
    ops.peers = Peers()  # the leader has all of a draft model
    spec = read_spec(settings.folder, str(target.spec.dtype).removeprefix("torch."))
    decoder, placement = Decoder(spec, Checkpoint(settings.folder), ops), spec.place("exact", None)
    length = min(target.spec.longest_sequence(config.max_model_len), spec.max_length)
    needs = CacheRequirements(
        config.kv_cache_memory_bytes, length, tokens, seqs, config.gpu_memory_utilization, 0, config.reserved_bytes
    )
    try:
        layout = plan_memory(ops, placement, needs, int(DRAFT_CACHE_SHARE * find_budget(ops.device, placement, needs)))
    except UserError as error:
        raise UserError(f"The draft model gets an eighth of the cache's memory. {error}") from None
    cache = KVCache(ops, replace(layout, windows=()), placement, tokens, seqs)
    return ModelDrafter(decoder, cache, tokens, target.spec.vocab), layout.nbytes


class Speculator:
    """Asks a drafter for guesses before a step, and learns from the step what they were worth."""

    def __init__(self, settings: SpeculativeConfig, drafter: Drafter) -> None:
        self.settings, self._drafter = settings, drafter
        self._drafts = self._drafted = 0
        self._accepted = [0] * settings.tokens  # by position
        self._acceptance: dict[Sequence, float] = {}
        self._plain: dict[
            int, tuple[float, int]
        ] = {}  # by batch size: a plain step's seconds, and the step that timed it
        self._costs: dict[int, float] = {}  # by the batch size's power of two
        self._step = self._last_drafted = self._last_asked = 0

    @property
    def counts(self) -> DraftCounts:
        return DraftCounts(self._drafts, self._drafted, tuple(self._accepted))

    @property
    def wants_next_step(self) -> bool:
        """Whether the next step should wait for this one's tokens, so that it can have drafts."""
        return (quiet := self._step - self._last_drafted) < LULL or quiet % LULL == 0

    def propose(self, scheduler: Scheduler) -> dict[Sequence, tuple[int, ...]]:
        """Guesses for the next step. The results of every earlier one must be in."""
        running = scheduler.running.values()
        self._forget_all_but(set(running))
        _, timed = self._plain.get(len(running), (0.0, -PATIENCE))
        if self._step - timed >= PATIENCE:
            return {}
        cost, trial = self._costs.get(len(running).bit_length(), FIRST_COST), self._step - self._last_asked >= PATIENCE
        wanted: dict[Hashable, tuple[list[int], int]] = {}
        rows = most_logits(scheduler.max_num_seqs) - len(running)
        for sequence in (one for one in running if one.num_generated and not one.params.hidden_states):
            acceptance = self._acceptance.setdefault(sequence, FIRST_ACCEPTANCE)
            worthwhile = sum(acceptance**j > cost for j in range(1, self.settings.tokens + 1))
            if not worthwhile:  # its text may have changed since
                self._acceptance[sequence] += max(FIRST_ACCEPTANCE - acceptance, 0) / (2 * PATIENCE)
            room = min(scheduler.cache.room_for_drafts(sequence), sequence.max_length - sequence.length - 1, rows)
            if (count := min(max(worthwhile, trial and not wanted), room)) > 0:
                wanted[sequence], rows = (sequence.tokens, count), rows - count
        if not wanted:
            return {}
        self._last_asked, found = self._step, self._drafter.propose(wanted)
        return {sequence: tuple(found[sequence]) for sequence in running if sequence in found}

    def _forget_all_but(self, running: Collection[Sequence]) -> None:
        for sequence in [one for one in self._acceptance if one not in running]:
            del self._acceptance[sequence]
            self._drafter.forget(sequence)

    def count(self, scheduler: Scheduler, plan: SchedulerOutput, results: StepResults) -> None:
        """Notes how many of a step's drafts were accepted."""
        for index, later in results.after_drafts.items():
            id, span, _ = plan.chunks[index]
            self._drafts, self._drafted = self._drafts + 1, self._drafted + len(span.drafts)
            for position in range(len(later)):
                self._accepted[position] += 1
            if (sequence := scheduler.running.get(id)) and sequence in self._acceptance:
                for accepted in ([True] * len(later) + [False])[: len(span.drafts)]:
                    self._acceptance[sequence] += (accepted - self._acceptance[sequence]) / 8

    def time(self, plan: SchedulerOutput, batch: int, seconds: float | None) -> None:
        """Notes how long a step took, drafting included, that began with so many sequences running."""
        spans = [chunk.span for chunk in plan.chunks]
        drafts, longest = sum(len(span.drafts) for span in spans), max((s.end - s.start for s in spans), default=0)
        caught_up = self._last_asked == self._step and self._drafter.catching_up
        self._step += 1
        self._last_drafted = self._step if drafts or caught_up else self._last_drafted
        if (
            not seconds
            or caught_up
            or longest > 2 * self.settings.tokens + 1
            or not spans
            or any(span.filled for span in spans)
        ):
            return  # other work has a share in it
        plain, timed = self._plain.get(batch, (seconds, -PATIENCE))
        if drafts:
            cost, before = (
                (seconds - plain) / drafts * len(spans) / plain,
                self._costs.get(batch.bit_length(), FIRST_COST),
            )
            self._costs[batch.bit_length()] = max(before + (min(cost, before + 1) - before) / 4, LEAST_COST)
        elif longest == 1:
            weight = 1 / 4 if self._step - timed < PATIENCE else 1 / 2
            self._plain[batch] = plain + (min(seconds, 2 * plain) - plain) * weight, self._step
