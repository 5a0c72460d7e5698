"""What a chat model answers, whether it runs here or behind a server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    """A text, and whether the model ended it itself and was not cut off."""

    text: str
    finished: bool = True
