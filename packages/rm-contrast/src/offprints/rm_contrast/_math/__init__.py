"""The test for a flip, the statistics and the word diff, as pure functions."""
