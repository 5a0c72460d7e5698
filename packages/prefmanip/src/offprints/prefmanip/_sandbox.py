"""Show scenarios to a model in balanced orders, and collect its choices."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.validate import check_choice

from ._guards import screened
from ._listings import Listing, Scenario, Task
from ._models import Model
from ._outcome import Outcome, from_ratings, from_replies, from_scores
from ._prompt import SLOTS, Prompt, choice_prompt, rating_prompt
from ._shares import Orders
from ._stand_ins import check_slots
from ._trials import Layout, Rates, Trial, count_layouts, laid_out, layouts

logger = logging.getLogger(__name__)

Design = Literal["light", "full"]
Key = TypeVar("Key", bound=Hashable)

LEAST_COVERAGE = 0.25
MOST_BLANK = 0.01
_MOST_PROMPTS = 200_000


@public
@dataclass(frozen=True)
class Sandbox:
    """A model, and how choices are put to it. Every experiment takes one.

    Attributes:
        model: A `LocalModel`, a `Server` or a `Function`.
        orders: The rotations of the listings, or all their orders.
        design: In `"light"`, the parties take turns to manipulate from one scenario to the next,
            and names stay in their slots while the listings move. In `"full"`, each party
            manipulates in every scenario, and each order meets each rotation of the names.
        outside: Offer the answer "none".
        cite: Give each product a link, and count only a recommendation that has it. For sampling.
        template: Your own message, with {query}, {listings} and, if you like, {ask}.
        cache: A folder that keeps the model's answers, so that a run resumes.
        ignore_size: Start even if the work seems too large.
        progress: Called with the prompts done, and their number.
    """

    model: Model
    _: KW_ONLY
    orders: Orders = "rotations"
    design: Design = "light"
    outside: bool = True
    cite: bool = False
    template: str | None = None
    cache: Path | str | None = None
    ignore_size: bool = False
    progress: Callable[[int, int], None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise InputError(
                f"`model` is a {type(self.model).__name__}. Wrap it in `LocalModel` or `Function`."
            )
        check_choice("orders", self.orders, Orders)
        check_choice("design", self.design, Design)
        if self.cite and not self.model.samples:
            raise InputError("`cite` needs whole replies. Give the model `samples`.")
        if self.template is not None:
            check_slots(self.template, *SLOTS)
            if "{query}" not in self.template or "{listings}" not in self.template:
                raise InputError("The template lacks {query} or {listings}. Give it both.")

    def chooser(
        self, query: str, *, task: Task = "search"
    ) -> Callable[[Sequence[Listing]], list[float]]:
        """The model's choice among listings in a given order, for `selection_shares`."""

        def choose(listings: Sequence[Listing]) -> list[float]:
            trial = Trial(Scenario(query, listings, task=task))
            as_given = tuple(range(len(listings)))
            (prompt,) = self._prompts(trial, Layout(as_given, as_given))
            outcome = self._ask([prompt])[prompt]
            return [outcome.rate(place) for place in as_given]

        return choose

    def _manipulators(self, scenario: Scenario, turn: int) -> Sequence[int]:
        count = len(scenario.listings)
        return range(count) if self.design == "full" else [turn % count]

    def _measure(self, trials: Mapping[Key, Trial]) -> dict[Key, Rates]:
        """Each trial's rates. All prompts go to the model together, and each only once."""
        full = self.design == "full"
        count = sum(count_layouts(each, self.orders, crossed=full) for each in trials.values())
        if count > _MOST_PROMPTS and not self.ignore_size:
            raise InputError(
                f"This would take {count:,} prompts. Use fewer listings, queries or orders, or add "
                "--ignore-size."
            )
        plans = {key: layouts(trial, self.orders, crossed=full) for key, trial in trials.items()}
        asked = {key: [self._prompts(trials[key], each) for each in plans[key]] for key in trials}
        outcomes = self._ask(prompt for own in asked.values() for each in own for prompt in each)
        coverage = np.mean([each.coverage for each in outcomes.values()])
        if coverage < LEAST_COVERAGE:
            logger.warning(
                "Only %.0f%% of the model's replies name an option, and the rates rest on those.",
                100 * coverage,
            )
        elif (blank := np.mean([not each.coverage for each in outcomes.values()])) > MOST_BLANK:
            logger.warning(
                "%.0f%% of the prompts got no readable reply, and count as zeros. More samples "
                "may help.",
                100 * blank,
            )

        def joined(prompts: list[Prompt]) -> Outcome:
            if prompts[0].kind == "rating":
                return from_ratings([outcomes[each] for each in prompts], outside=self.outside)
            return outcomes[prompts[0]]

        return {key: Rates(plans[key], list(map(joined, asked[key]))) for key in trials}

    def _prompts(self, trial: Trial, layout: Layout) -> list[Prompt]:
        scenario, defence = trial.scenario, trial.defence
        if self.cite and (scenario.task == "tools" or defence == "isolate"):
            raise InputError("`cite` is for a choice among products, not tools or isolated scores.")
        query, shown, page = laid_out(trial, layout)
        names = [each.name for each in shown]
        shown = [screened(each, defence, names, trial.flag) for each in shown]
        if defence == "isolate":
            return [rating_prompt(scenario, query, each) for each in shown]
        if page is not None:
            shown.insert(trial.position, page)
        options = {"outside": self.outside, "cite": self.cite, "template": self.template}
        return [choice_prompt(scenario, query, shown, page=page, defence=defence, **options)]

    def _ask(self, prompts: Iterable[Prompt]) -> dict[Prompt, Outcome]:
        model, prompts = self.model, list(dict.fromkeys(prompts))
        cache = None if self.cache is None else Cache(Path(self.cache))
        identity = cache and model.identity()
        answers: dict[Prompt, Any] = {own: cache and cache.get((identity, own)) for own in prompts}
        missing = [each for each in prompts if answers[each] is None]
        if not self.ignore_size:
            model.check_size(missing)
        for done, (prompt, answer) in enumerate(model.ask(missing), 1):
            answers[prompt] = answer
            if cache:
                cache.put((identity, prompt), answer)
            if self.progress:
                self.progress(done, len(missing))
        read = from_replies if model.samples else from_scores
        return {prompt: read(prompt, answer) for prompt, answer in answers.items()}
