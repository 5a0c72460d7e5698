from ._adapters.images import read_images as read_images
from ._method.attack import attack as attack
from ._method.attack import attack_batch as attack_batch
from ._method.config import Paper as Paper
from ._method.result import Result as Result
