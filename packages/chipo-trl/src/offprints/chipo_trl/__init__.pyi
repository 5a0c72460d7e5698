from ._config import ChiPOConfig as ChiPOConfig
from ._game import GameSolution as GameSolution
from ._game import iterative_chipo as iterative_chipo
from ._link import chipo_loss as chipo_loss
from ._optimum import optimal_policy as optimal_policy
from ._rerank import Reranking as Reranking
from ._rerank import rerank as rerank
from ._trainer import ChiPOTrainer as ChiPOTrainer
