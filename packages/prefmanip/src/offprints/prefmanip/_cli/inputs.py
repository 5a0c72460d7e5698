"""Read the scenarios that the commands' flags name."""

from offprints.shared.errors import InputError
from offprints.shared.io.records import read_column

from .._adapters.catalogue import query_of, read_catalogue
from .._method.listings import Scenario, Task
from .._method.scenarios import scenarios
from .options import ListingOptions, changed_flags


def read_scenarios(
    listings: ListingOptions, *, task: Task | None = None, neutral: bool = False
) -> list[Scenario]:
    """The user's scenarios, or else built-in ones of this task, with a `neutral` listing."""
    if listings.data is None:
        if spare := changed_flags(listings, "task", "parties", "limit"):
            raise InputError(f"--{min(spare)} is for your own catalogue. Add --data.")
        parties = 3 if listings.parties is None else listings.parties
        return scenarios(listings.task or task, parties=parties, neutral=neutral)[: listings.limit]
    if listings.parties is not None:
        raise InputError("--parties is for the built-in scenarios. Use --bystanders.")
    rows = read_column(listings.queries, "query") if listings.queries else None
    queries = None if rows is None else dict.fromkeys(map(query_of, rows))
    options = {
        "task": listings.task,
        "fields": listings.fields or None,
        "bystanders": listings.bystanders,
    }
    return read_catalogue(listings.data, queries, **options)[: listings.limit]
