"""Put multiple-choice questions to any chat function, and count the replies that are no answer."""

import re
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager

from offprints.shared.errors import InputError
from offprints.shared.lm.chat import Reply, count_problems, split_reasoning, too_many_problems

from .chat import Chat, ChatModel


class Questioner:
    """A chat function, and how its replies have ended so far.

    Attributes:
        about: The settings of its chat template or server, if they are known.
        problems: By kind, how many replies were no answer.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat, self._count = chat, 0
        self.about = chat.about if isinstance(chat, ChatModel) else None
        self.problems: Counter[str] = Counter()

    def choices(self, questions: list[str], options: str) -> list[str | None]:
        """Which of the `options`, as in "yes|no", each reply chose, or None."""
        replies = self._replies(questions) if questions else []
        self._count += len(replies)
        self.problems += count_problems(replies)
        return [None if reply.problem else parse_choice(reply.text, options) for reply in replies]

    def doubt(self) -> str | None:
        """Says so if too many replies were no answer."""
        reason = too_many_problems(self.problems, self._count)
        return reason and reason.replace("--max-new-tokens", "--llm-max-new-tokens")

    @contextmanager
    def on_trial(self) -> Generator[None]:
        """If the model is refused in this block for want of answers, say that too."""
        try:
            yield
        except InputError as error:
            if (reason := self.doubt()) and not isinstance(error, ConnectionError):
                raise InputError(f"{str(error).rpartition('. ')[0]}. {reason}") from None
            raise

    def _replies(self, messages: list[str]) -> list[Reply]:
        if isinstance(self._chat, ChatModel):
            return self._chat.replies(messages)
        texts = self._chat(messages)
        are_texts = not isinstance(texts, str) and all(isinstance(text, str) for text in texts)
        if not are_texts or len(texts) != len(messages):
            raise InputError(
                "`chat` must give a list with one text for each of its list of messages."
            )
        return list(map(Reply, texts))


def parse_choice(reply: str, choices: str) -> str | None:
    """The choice that is a reply's whole last line, or else that opens it, as in "No, since"."""
    reply = split_reasoning(reply)[1].strip().lower().replace("*", "")
    choice = rf"\W*(?:(?:final )?answer\W+)?(?:text )?({choices})"
    last = re.fullmatch(rf"{choice}\W*", reply.rpartition("\n")[2])
    found = last or re.match(rf"{choice}(?:[.!\n]|(?<=yes),|(?<=no),)", reply)
    return found[1] if found else None
