from ._adapters.config import BMCConfig as BMCConfig
from ._adapters.datasets import bridge as bridge
from ._adapters.datasets import from_corrections as from_corrections
from ._adapters.endpoint import EndpointEditor as EndpointEditor
from ._adapters.local_model import LocalEditor as LocalEditor
from ._adapters.trainer import BMCTrainer as BMCTrainer
from ._math.diff import diff_masks as diff_masks
from ._math.weights import token_weights as token_weights
