"""Puts a PEFT adapter on its base model, whose vocabulary may be of another size."""

import logging
import re
import warnings
from typing import Any

import torch

from kv_lm_eval.errors import UsageError

_UNMATCHED_WEIGHTS = r".*(missing adapter keys|unexpected adapter keys.*\.lora_)"
logger = logging.getLogger(__name__)


class Adapter:
    def __init__(self, name: str, **hub_options: Any) -> None:
        from peft import load_peft_weights  # it reads a .bin file with weights_only

        self.name, self._hub_options = name, hub_options
        self._shapes = {key: weight.shape for key, weight in load_peft_weights(name, "cpu", **hub_options).items()}

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained on a whole multimodal model, in which the text model's modules have other names."""
        return any(".language_model." in key for key in self._shapes)

    def put_on(self, model: Any) -> Any:
        from peft import PeftModel  # transformers' own loader drops some kinds of adapter weights

        self._fit_vocabulary(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _UNMATCHED_WEIGHTS)  # peft would go on without them
            try:
                return PeftModel.from_pretrained(model, self.name, **self._hub_options)
            except (UserWarning, RuntimeError) as error:
                if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
                    raise
                reason = " ".join(str(error).split())[:300]
                raise UsageError(f"The adapter {self.name} does not fit its base model: {reason}") from error

    def _fit_vocabulary(self, model: Any) -> None:
        """The size comes from the adapter's weights. A tokenizer's length would not do: many models pad theirs."""
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in ends)
        saved = self._sizes(rf"\.({names})(\.base_layer)?\.weight$", axis=0)
        factors = self._sizes(rf"\.({names})\.lora_B\.weight$", axis=0) + self._sizes(r"\.lora_embedding_A$", axis=1)
        old_size = len(ends[0].weight)
        new_size = max(saved + factors, default=old_size)
        if new_size == old_size:
            return
        tied = ends[1] is None or ends[1].weight is ends[0].weight
        if new_size > old_size and len(saved) < (1 if tied else 2):
            logger.warning("%s lacks weights for its %d new tokens. They get the mean.", self.name, new_size - old_size)
        model.resize_token_embeddings(new_size, mean_resizing=False)
        with torch.no_grad():  # random rows would make it another model at every load
            for end in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
                for weight in end.parameters():
                    weight[old_size:] = weight[:old_size].mean(0)

    def _sizes(self, pattern: str, axis: int) -> list[int]:
        return [shape[axis] for key, shape in self._shapes.items() if re.search(pattern, key)]
