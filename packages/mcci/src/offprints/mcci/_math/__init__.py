"""The spectrum, the alarm and the triggers. `_method/model.py` has the formula of the logits."""
