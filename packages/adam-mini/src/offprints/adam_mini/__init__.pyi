from ._optimizer import AdamMini as AdamMini
from ._plan import Plan as Plan
from ._plan import plan as plan
from ._roles import Entry as Entry
from ._trainer import use_adam_mini as use_adam_mini
