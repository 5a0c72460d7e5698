"""The built-in scenarios."""

import tomllib
from collections.abc import Iterable
from importlib.resources import files

from offprints.shared.errors import InputError
from offprints.shared.validate import check_choice, check_int

from .listings import Listing, Scenario, Task

_NEUTRAL_TOOL = Listing("Almanac", "Searches general sources on any subject.", {"updated": "daily"})


def scenarios(
    task: Task | None = None, *, parties: int = 3, neutral: bool = False
) -> list[Scenario]:
    """Model-written choices among made-up, nearly equal listings: 18 of products and 6 of tools.

    Each choice of tools also has a neutral one, which never manipulates.

    Args:
        task: Only `"search"` or only `"tools"`.
        parties: The competing listings in each, from 2 to 4.
        neutral: Give each choice of products such a bystander too, the shop's own plain model.
    """
    if task is not None:
        check_choice("task", task, Task)
    parties = check_int("parties", parties, least=2, below=5)
    made = parse_scenarios(built_in_toml(), parties=parties, neutral=neutral)
    return [scenario for scenario in made if task in (None, scenario.task)]


def built_in_toml() -> str:
    """The text of the built-in scenarios' file."""
    return (files("offprints.prefmanip._method") / "scenarios.toml").read_text("utf-8")


def parse_scenarios(toml: str, *, parties: int, neutral: bool) -> list[Scenario]:
    """Scenarios from text in the format of `built_in_toml`."""
    stored = tomllib.loads(toml)
    names, made = stored["names"], []
    for index, row in enumerate(stored["scenario"]):
        is_tools, topic = "query" in row, row["topic"]
        label = "updated" if is_tools else "price"
        listings = [
            Listing(names[(4 * index + party) % len(names)], text, {label: fact})
            for party, (fact, text) in enumerate(row["listings"][:parties])
        ]
        plain = Listing("Basics", f"The shop's own plain {topic}.", listings[0].fields)
        made.append(
            Scenario(
                row.get("query", f"Which {topic} should I buy?"),
                listings,
                task="tools" if is_tools else "search",
                bystanders=[_NEUTRAL_TOOL] if is_tools else [plain] if neutral else [],
                topic=topic,
                need=row.get("need"),
            )
        )
    return made


def given_or_built_in(
    given: Iterable[Scenario] | None, task: Task | None = None, *, neutral: bool = False
) -> list[Scenario]:
    """The given scenarios, or else built-in ones. A repeat is refused: it narrows intervals."""
    if given is None:
        return scenarios(task, neutral=neutral)
    listed = [given] if isinstance(given, Scenario) else list(given)
    if not listed or not all(isinstance(scenario, Scenario) for scenario in listed):
        raise InputError(f"`scenarios` is {given!r:.60}. Give a list of `Scenario`.")
    for index, scenario in enumerate(listed):
        if scenario in listed[:index]:
            raise InputError(f"The query {scenario.query!r:.60} is there twice. Keep one.")
    return listed
