from ._config import BMCConfig as BMCConfig
from ._datasets import bridge as bridge
from ._datasets import from_corrections as from_corrections
from ._diff import diff_masks as diff_masks
from ._editors import EndpointEditor as EndpointEditor
from ._editors import LocalEditor as LocalEditor
from ._trainer import BMCTrainer as BMCTrainer
from ._weights import token_weights as token_weights
