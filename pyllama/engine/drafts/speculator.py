"""Decides which drafts a step checks."""

from pyllama.engine.config import EngineConfig
from pyllama.engine.drafts.cost import DraftCost
from pyllama.engine.drafts.forced import ForcedText
from pyllama.engine.drafts.head_runner import HeadRunner
from pyllama.engine.drafts.heads import Heads
from pyllama.engine.drafts.ngrams import Ngrams
from pyllama.engine.drafts.proposer import Proposal, Proposer
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.scheduler import Work
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.task import Task
from pyllama.native.limits import FULL

MAX_DRAFT = 11  # with the known token, two full tiles of the widest kernel
MAX_REPLIES = 4  # in a larger batch, the step's memory traffic is shared well enough already
MAX_ROWS = 16  # a longer step has twice the barriers
USUAL_HEAD_DRAFTS = 3  # from a single head. Several make one each


class Speculator:
    def __init__(self, model: LoadedModel, cache: PrefixCache, config: EngineConfig) -> None:
        shape = cache.shape
        self._cache = cache
        self._most = min(config.draft_max or MAX_DRAFT, shape.state_log if shape.state_bytes else MAX_DRAFT)
        self._fixed = config.draft_max is not None and config.draft_min >= config.draft_max
        self._rows = shape.step_tokens if self._fixed else min(shape.step_tokens, MAX_ROWS)
        self._costs = [DraftCost(replies) for replies in range(1, MAX_REPLIES + 1)]
        # The free ones come first, so that the heads can see whether they are needed.
        self._proposers: list[Proposer] = [ForcedText(), Ngrams()]
        if count := len(model.draft_heads):
            most = min(self._most, config.draft_max or (count if count > 1 else USUAL_HEAD_DRAFTS))
            heads = Heads(HeadRunner(model, cache), most, fixed=self._fixed, least_probability=config.draft_p_min)
            self._proposers = [heads] if self._fixed else [*self._proposers, heads]

    def draft(self, work: list[Work[Task]]) -> list[list[int]]:
        """For each of some replies that need one token computed: the drafts to check, with pages provided for them."""
        drafts: list[list[int]] = [[]] * len(work)
        if len(work) > MAX_REPLIES:
            return drafts
        cost = self._costs[len(work) - 1]
        if cost.wants_plain_step and not self._fixed:
            return drafts
        proposals = self._proposals(work)
        open_ones = [proposal for proposal in proposals if proposal.most > 0]
        for proposer in self._proposers:
            proposer.propose(open_ones, cost)
        guesses = [proposal.guesses for proposal in proposals]
        if not any(guesses):
            return drafts
        if self._fixed:
            drafts = [[token for token, _ in own] for own in guesses]
        else:
            drafts = cost.choose(guesses, self._rows - len(work))
        for item, draft in zip(work, drafts, strict=True):
            self._cache.extend(item.lease, len(item.sequence.tokens) + len(draft))
        return drafts

    def record(self, replies: int, drafts: int, depth: int, seconds: float) -> None:
        """After the step that `draft` was asked about."""
        if replies <= MAX_REPLIES:
            self._costs[replies - 1].record(drafts, depth, seconds)

    def _proposals(self, work: list[Work[Task]]) -> list[Proposal]:
        """Each may take its share of the step's rows, and of the pages that the known tokens leave."""
        cache, size = self._cache, self._cache.shape.page_tokens
        most = min(self._most, cache.shape.step_tokens // len(work) - 1)
        spare_pages = (cache.shape.running_pages[FULL] - cache.held[FULL]) // len(work)
        proposals = []
        for item in work:
            room = (len(item.lease.nodes) + spare_pages) * size - len(item.sequence.tokens)
            proposals.append(Proposal(item.sequence, item.lease, min(most, room, item.sequence.room_for_drafts())))
        return proposals
