"""Coherence: the cosine similarity of the sentence embeddings of a prompt and its continuation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from counterpoint.errors import translate_load_errors


class SentenceEncoder:
    """Embeds a text by mean pooling of the last hidden states."""

    def __init__(self, name: str) -> None:
        with translate_load_errors(name):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(name, trust_remote_code=False).float()
            max_positions = self._model.config.max_position_embeddings
        self._max_length = min(self._tokenizer.model_max_length, max_positions)

    def compute_similarities(self, prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
        """Return the cosine similarity of each prompt and text, or 0 if the text is blank."""
        return [
            float(torch.cosine_similarity(self._embed_text(prompt), self._embed_text(text), dim=0))
            if text.strip()
            else 0.0
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    @torch.inference_mode()
    def _embed_text(self, text: str) -> Tensor:
        inputs = self._tokenizer(
            text, truncation=True, max_length=self._max_length, return_tensors="pt"
        )
        hidden_states: Tensor = self._model(**inputs).last_hidden_state
        return hidden_states[0].mean(0)  # [num_tokens, hidden_size] -> [hidden_size]
