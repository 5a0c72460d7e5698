from ._adapters.config import ChiPOConfig as ChiPOConfig
from ._adapters.trainer import ChiPOTrainer as ChiPOTrainer
from ._math.loss import chipo_loss as chipo_loss
from ._math.optimum import optimal_policy as optimal_policy
from ._method.game import GameSolution as GameSolution
from ._method.game import iterative_chipo as iterative_chipo
from ._method.rerank import Reranking as Reranking
from ._method.rerank import rerank as rerank
