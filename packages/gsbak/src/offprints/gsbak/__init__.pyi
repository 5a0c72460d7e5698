from ._method.attack import attack as attack
from ._method.attack import attack_batch as attack_batch
from ._method.config import Paper as Paper
from ._method.result import Result as Result
