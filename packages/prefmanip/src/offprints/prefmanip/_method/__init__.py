"""The sandbox and its experiments. They return frozen dataclasses and print nothing."""
