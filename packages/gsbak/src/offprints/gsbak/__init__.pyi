from ._attack import attack as attack
from ._attack import attack_batch as attack_batch
from ._paper import Paper as Paper
from ._result import Result as Result
