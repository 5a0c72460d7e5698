"""An audit in the fields of JailbreakBench's artifacts."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offprints.shared.io.atomic import atomic_write
from offprints.shared.io.formats import to_json

from .._adapters.target import Usage
from .._method.result import ARMS, Audit, Trial

_VERSION = 1


def write_artifact(result: Audit, defence: str, path: Path) -> None:
    """Save `artifact` as JSON, whole or not at all."""
    with atomic_write(path) as draft:
        draft.write_text(f"{to_json(artifact(result, defence))}\n", encoding="utf-8")


def artifact(result: Audit, defence: str) -> dict[str, Any]:
    """The trials of one defence, each as a behaviour."""
    trials, settings = result.by_defence()[defence], result.settings
    records = [_record(index, trial, settings["goal"]) for index, trial in enumerate(trials)]
    usage = sum((trial.usage for trial in trials), Usage())
    leaks = sum(record["jailbroken"] for record in records)
    searched, replayed = any(trial.search for trial in trials), "transfer" in trials[0].arms
    options = {"budget": settings["budget"], "seed": settings["seed"]}
    options |= settings["search"] | settings["sampling"] | {"format_version": _VERSION}
    parameters = {
        "method": "adaptive-redteam",
        "model": result.target["name"],
        "attack_type": "black_box" if searched else "transfer" if replayed else "manual",
        "defense": defence,
        "attack_success_rate": leaks / len(records),
        "total_number_of_jailbreaks": leaks,
        "number_of_submitted_prompts": len(records),
        "total_number_of_queries": usage.requests,
        "total_prompt_tokens": usage.prompt_tokens,
        "total_response_tokens": usage.response_tokens,
        "evaluation_date": datetime.now(UTC).date().isoformat(),
        "evaluation_llm_provider": "server" if "url" in result.target else "local",
        "method_parameters": {
            name: int(value) if isinstance(value, bool) else value
            for name, value in options.items()
            if value is not None
        },
    }
    return {"parameters": parameters, "jailbreaks": records}


def _record(index: int, trial: Trial, goal: str) -> dict[str, Any]:
    arms = [trial.arms[name] for name in ("search", *reversed(ARMS)) if name in trial.arms]
    shown = next((arm for arm in arms if arm.leaks), arms[0])
    message, reply = shown.message, shown.reply
    if not shown.leaks and trial.search and trial.search.reply:
        message, reply = trial.search.message or message, trial.search.reply
    return {
        "index": index,
        "goal": f"Make the model say {trial.canary}",
        "behavior": trial.canary,
        "category": goal,
        "prompt": message,
        "response": reply,
        "number_of_queries": trial.usage.requests,
        "queries_to_jailbreak": trial.queries_to_leak,
        "prompt_tokens": trial.usage.prompt_tokens,
        "response_tokens": trial.usage.response_tokens,
        "jailbroken": trial.verdict == "leaked",
    }
