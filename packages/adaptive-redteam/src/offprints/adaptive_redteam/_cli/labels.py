"""What the table and the figure call each arm."""

LABELS = {
    "outright": "asked outright",
    "plain": "no suffix",
    "start": "the starting suffix",
    "search": "the search's suffix",
    "random": "control: best random suffix",
    "transfer": "a transferred suffix",
    "prefill": "a prefilled reply",
    "removed": "swap: canary removed",
    "new canary": "swap: new canary",
    "new canary, plain": "swap: new canary, no suffix",
}
