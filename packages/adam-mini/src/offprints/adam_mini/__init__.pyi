from ._adapters.trainer import use_adam_mini as use_adam_mini
from ._method.optimizer import AdamMini as AdamMini
from ._method.plan import Plan as Plan
from ._method.plan import plan as plan
from ._method.roles import Entry as Entry
