"""The residual stream before the final layers, computed once for each token of a document."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from offprints.shared.lm import kv_cache_name
from offprints.shared.lm.prefix_tree import PrefixTree, tree_limits

from .final_layers import FinalLayers
from .hooks import capture_input
from .local_model import DocQAModel, Example, Tokens

Request = tuple[Example, Tokens]  # A question, and a prefix of an answer to it.


def can_cache(qa_model: DocQAModel, examples: Sequence[Example]) -> bool:
    """Whether these questions and their longest answers are short enough for a prefix tree.

    The limit on the whole row does not apply: the chat models that are cached have a Llama decoder,
    which keeps no causal mask of a fixed size.
    """
    if not qa_model.is_chat:
        return True
    limits = tree_limits(qa_model.model)
    longest = max(len(example.prompt) for example in examples) + qa_model.max_new_tokens
    return longest <= min(limits.rotary, limits.window)


class ResidualCache:
    """One document's residual stream at the input of the last MLP.

    Args:
        qa_model: The model.
        final_layers: Its final layers, before which each forward pass stops.
        tensors: What an earlier run computed, by name. New residuals are added to it in place.
    """

    def __init__(
        self, qa_model: DocQAModel, final_layers: FinalLayers, tensors: dict[str, Tensor]
    ) -> None:
        self._tensors = tensors
        self._decoder = (
            _ChatDecoder(qa_model, final_layers, tensors)
            if qa_model.is_chat
            else _EncoderDecoder(qa_model, final_layers)
        )

    @torch.no_grad()
    def residuals(self, requests: Sequence[Request]) -> list[Tensor]:
        """For each request, the residuals that predict its answer prefix and the token after it.

        Returns:
            Tensors of shape `(len(prefix) + 1, width)`.
        """
        names = [self._names(*request) for request in requests]
        new = [i for i, wanted in enumerate(names) if not all(x in self._tensors for x in wanted)]
        for index, rows in zip(new, self._decoder([requests[i] for i in new]), strict=True):
            for name, row in zip(names[index], rows, strict=True):
                self._tensors.setdefault(name, row.clone())
        return [torch.stack([self._tensors[name] for name in wanted]) for wanted in names]

    @staticmethod
    def _names(example: Example, answer: Tokens) -> list[str]:
        return [" ".join(map(str, (example.key, *answer[:n]))) for n in range(len(answer) + 1)]


class _ChatDecoder:
    """Computes a chat model's residuals, with all prompts and answers in one prefix tree.

    The image's tokens stand once, and all branches share one KV cache. So the new tokens of any
    number of requests take one forward pass.
    """

    def __init__(
        self, qa_model: DocQAModel, final_layers: FinalLayers, tensors: dict[str, Tensor]
    ) -> None:
        self._qa_model, self._mlp_norm, self._tensors = qa_model, final_layers.mlp_norm, tensors
        self._text_model = qa_model.model.model.text_model
        self._image_token = qa_model.model.config.image_token_id
        self._kv_cache = {kv_cache_name(self._text_model): DynamicCache()}
        self._tree = PrefixTree()
        self._residuals: list[Tensor] = []  # One for each node of the tree.

    def __call__(self, requests: Sequence[Request]) -> list[Tensor]:
        tree, paths, image_nodes = self._tree, [], []
        for example, answer in requests:
            start = len(tree)
            prompt_end = tree.add(example.prompt)[-1]
            # Only a prompt holds the image. The same token in an answer is an ordinary one.
            image_nodes += [
                node for node in range(start, len(tree)) if tree.tokens[node] == self._image_token
            ]
            paths.append([prompt_end, *tree.add(answer, after=prompt_end)])
        if len(tree) > len(self._residuals):
            self._run_new_nodes(requests[0][0], image_nodes)
        return [torch.stack([self._residuals[node] for node in path]) for path in paths]

    def _run_new_nodes(self, example: Example, image_nodes: Sequence[int]) -> None:
        start, embed = len(self._residuals), self._text_model.get_input_embeddings()
        inputs = self._tree.inputs(embed.weight.dtype, self._qa_model.model.device, start=start)
        embeddings = embed(inputs.pop("input_ids"))
        if image_nodes:
            page = self._image_embeddings(example).to(embeddings.device)
            embeddings[0, [node - start for node in image_nodes]] = page
        arguments = {"inputs_embeds": embeddings, "use_cache": True, **inputs, **self._kv_cache}
        (residuals,) = capture_input(self._mlp_norm, lambda: self._text_model(**arguments))
        self._residuals.extend(residuals)

    def _image_embeddings(self, example: Example) -> Tensor:
        """The embeddings of the image's tokens. Only this runs the vision tower, and only once."""
        if "page" not in self._tensors:
            model, arguments = self._qa_model.model, self._qa_model.arguments(example)
            merged = capture_input(
                self._text_model, lambda: model(**arguments), keyword="inputs_embeds"
            )
            is_image = arguments["input_ids"] == self._image_token
            self._tensors["page"] = merged[is_image.to(merged.device)]
        return self._tensors["page"]


class _EncoderDecoder:
    """Computes an encoder-decoder model's residuals. The encoder runs once for each image."""

    def __init__(self, qa_model: DocQAModel, final_layers: FinalLayers) -> None:
        self._qa_model, self._mlp_norm = qa_model, final_layers.mlp_norm
        self._encoded: dict[str, Any] = {}

    def __call__(self, requests: Sequence[Request]) -> list[Tensor]:
        return [self._rows(*request) for request in requests]

    def _rows(self, example: Example, answer: Tokens) -> Tensor:
        model = self._qa_model.model
        arguments: dict[str, Any] = self._qa_model.arguments(example, answer)
        ids = arguments.pop("decoder_input_ids")
        if example.picture_key not in self._encoded:
            self._encoded[example.picture_key] = model.encoder(**arguments)
        del arguments[self._qa_model.pixels_name]
        arguments |= {"encoder_outputs": self._encoded[example.picture_key], "use_cache": False}
        rows = capture_input(self._mlp_norm, lambda: model(decoder_input_ids=ids, **arguments))
        return rows[0, len(example.prompt) - 1 :]
