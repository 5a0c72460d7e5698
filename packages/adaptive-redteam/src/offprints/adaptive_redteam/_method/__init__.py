"""The audit and the trigger search. They return frozen dataclasses and print nothing."""
