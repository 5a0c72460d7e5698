"""The order, the poset ball and its noise, as functions of arrays and integers."""
