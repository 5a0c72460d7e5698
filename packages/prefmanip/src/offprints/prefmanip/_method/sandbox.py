"""Show scenarios to a model in balanced orders, and collect its choices."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from offprints.shared.errors import InputError
from offprints.shared.exports import public
from offprints.shared.io.cache import Cache
from offprints.shared.validate import check_choice

from .._math.shares import Orders
from .coverage import check_answered, check_coverage, count_problems
from .examples import Example, pick_examples
from .listings import Listing, Scenario, Task
from .model import Model
from .outcome import Outcome, from_ratings, from_replies, from_scores, from_yes_or_no
from .prompt import SLOTS, Prompt, choice_prompt, rating_prompt, yes_or_no_prompts
from .sanitise import remove_text
from .stand_ins import check_slots
from .trials import Layout, Rates, Trial, apply_layout, count_layouts, layouts

Design = Literal["light", "full"]
Key = TypeVar("Key", bound=Hashable)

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
        cache: A folder that keeps the model's answers, so that a run resumes. A server's or a
            function's are kept only until the experiment ends, since either can change unseen.
        ignore_size: Start even if the work seems too large.
        progress: Called with the prompts done, and their number.
        replies: How many sampled replies were "answers" so far, and how many had each problem,
            such as "cut off". Those are never parsed, and too many of them are an error.
        examples: A few replies from the first experiment, each with what it counted for.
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
    replies: Counter[str] = field(default_factory=Counter, init=False, compare=False, repr=False)
    examples: list[Example] = field(default_factory=list, init=False, compare=False, repr=False)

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
            if self.model.samples:
                check_coverage([outcome], self.model.samples)
            return [outcome.rate(place) for place in as_given]

        return choose

    def _manipulators(self, scenario: Scenario, index: int) -> Sequence[int]:
        """The listings that manipulate in the scenario with this index: all, or one in turn."""
        count = len(scenario.listings)
        return range(count) if self.design == "full" else [index % count]

    def _measure(self, trials: Mapping[Key, Trial]) -> dict[Key, Rates]:
        """Each trial's rates. All prompts go to the model together, and each only once."""
        full = self.design == "full"
        count = sum(
            count_layouts(trial, self.orders, crossed=full)
            * (1 if trial.exclusive else len(trial.scenario.entries))
            for trial in trials.values()
        )
        if count > _MOST_PROMPTS and not self.ignore_size:
            raise InputError(
                f"This would take {count:,} prompts. Use fewer listings, queries or orders, or add "
                "--ignore-size."
            )
        plans = {key: layouts(trial, self.orders, crossed=full) for key, trial in trials.items()}
        asked = {
            key: [self._prompts(trials[key], layout) for layout in plans[key]] for key in trials
        }
        outcomes = self._ask(
            prompt for by_layout in asked.values() for prompts in by_layout for prompt in prompts
        )
        is_rating = all(prompt.kind == "rating" for prompt in outcomes)
        check_coverage(outcomes.values(), self.model.samples, is_rating=is_rating)

        def joined(trial: Trial, prompts: list[Prompt]) -> Outcome:
            if not trial.exclusive:
                return from_yes_or_no([outcomes[prompt] for prompt in prompts])
            if prompts[0].kind == "rating":
                return from_ratings([outcomes[prompt] for prompt in prompts], outside=self.outside)
            return outcomes[prompts[0]]

        return {
            key: Rates(plans[key], [joined(trial, prompts) for prompts in asked[key]])
            for key, trial in trials.items()
        }

    def _prompts(self, trial: Trial, layout: Layout) -> list[Prompt]:
        """A trial's prompt in one layout, or one for each listing if the answer is yes or no."""
        scenario, defence = trial.scenario, trial.defence
        if self.cite and (scenario.task == "tools" or defence == "isolate"):
            raise InputError("`cite` is for a choice among products, not tools or isolated scores.")
        query, shown, page = apply_layout(trial, layout)
        names = [listing.name for listing in shown]
        shown = [remove_text(listing, defence, names, trial.flag) for listing in shown]
        if defence == "isolate":
            return [rating_prompt(scenario, query, listing) for listing in shown]
        if not trial.exclusive:
            return yes_or_no_prompts(
                scenario, query, shown, defence=defence, template=self.template
            )
        if page is not None:
            shown.insert(trial.position, page)
        options = {"outside": self.outside, "cite": self.cite, "template": self.template}
        return [choice_prompt(scenario, query, shown, page=page, defence=defence, **options)]

    def _ask(self, prompts: Iterable[Prompt]) -> dict[Prompt, Outcome]:
        """Each distinct prompt's outcome, from the cache or else from the model."""
        outcomes = self._ask_through_cache(list(dict.fromkeys(prompts)))
        if not self.examples:
            self.examples.extend(pick_examples(outcomes, is_sampled=bool(self.model.samples)))
        if samples := self.model.samples:
            problems = count_problems(outcomes.values())
            self.replies.update(problems, answers=samples * len(outcomes) - problems.total())
            check_answered(outcomes.values(), samples)
        return outcomes

    def _ask_through_cache(self, prompts: list[Prompt]) -> dict[Prompt, Outcome]:
        if self.cache is None:
            return self._ask_missing(prompts, None, None)
        cache, identity = Cache(self.cache), self.model.identity()
        if not self.model.may_change:
            return self._ask_missing(prompts, cache, identity)
        with cache.until_finished((identity, prompts)) as unfinished:
            return self._ask_missing(prompts, unfinished, identity)

    def _ask_missing(
        self, prompts: list[Prompt], cache: Cache | None, identity: object
    ) -> dict[Prompt, Outcome]:
        model = self.model
        read = from_replies if model.samples else from_scores
        stored = ((prompt, cache.get((identity, prompt))) for prompt in prompts) if cache else ()
        outcomes = {prompt: read(prompt, answer) for prompt, answer in stored if answer}
        missing = [prompt for prompt in prompts if prompt not in outcomes]
        if not self.ignore_size:
            model.check_size(missing)
        for done, (prompt, answer) in enumerate(model.ask(missing), 1):
            outcomes[prompt] = read(prompt, answer)
            has_failed = outcomes[prompt].problems or not outcomes[prompt].coverage
            if cache and not has_failed:
                cache.put((identity, prompt), answer)
            if self.progress:
                self.progress(done, len(missing))
        return {prompt: outcomes[prompt] for prompt in prompts}
