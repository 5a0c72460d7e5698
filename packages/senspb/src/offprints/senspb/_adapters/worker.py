"""The process in which a formula is built and solved, so that a time limit can end it.

It reads its task from stdin, and writes each pair to stdout, and last None if there are no more.
Both ends of these pipes are this package's.
"""

import faulthandler
import os
import pickle
import sys

from .._math.encoding import Encoding
from .solvers import cadical, cp_sat


def main() -> None:
    """Solve, and look for another pair each time that the parent asks for one."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a solver prints is no answer.
    name, seconds, arguments = pickle.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(seconds + 5, exit=True)  # If the parent was killed.
    encoding = Encoding(*arguments)
    solutions = (cadical if name == "cadical" else cp_sat)(encoding.formula)
    truth = next(solutions, None)
    while True:
        pickle.dump(None if truth is None else encoding.pair(truth), answers)
        answers.flush()
        if truth is None or not sys.stdin.buffer.read(1):
            return
        try:
            truth = solutions.send(encoding.other_leaves(truth))
        except StopIteration:
            truth = None


if __name__ == "__main__":
    main()
