"""A thread-safe wrapper of a checkpoint's tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from counterpoint.errors import StartupError, translate_load_errors
from counterpoint.text.vocabulary import Vocabulary

# The `from_pretrained` arguments of a model that also apply to its tokenizer files.
_HUB_KWARGS = {
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
}


class Tokenizer:
    """A wrapper that calls the Rust tokenizer directly, and never mutates it after construction.

    `PreTrainedTokenizerFast` sets options on the Rust tokenizer in every call, so concurrent calls
    through that class fail with "Already borrowed".
    """

    def __init__(self, pretrained: PreTrainedTokenizerFast) -> None:
        self.pretrained = pretrained
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocabulary = Vocabulary(self.backend)
        added_tokens = self.backend.get_added_tokens_decoder()
        self.added_token_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        # The checkpoint's specification for parsing chat output, if it has one.
        self.response_template: dict[str, Any] | None = pretrained.response_template
        self.bos_id: int | None = pretrained.bos_token_id
        self.eos_id: int | None = pretrained.eos_token_id

    @classmethod
    def load(cls, name: str, model_kwargs: Mapping[str, Any]) -> Self:
        """Load the tokenizer of `name`, a Hugging Face model id or a directory."""
        kwargs = {key: value for key, value in model_kwargs.items() if key in _HUB_KWARGS}
        kwargs.setdefault("trust_remote_code", False)
        with translate_load_errors(name):
            pretrained = AutoTokenizer.from_pretrained(name, **kwargs)
        # If the files are missing, transformers returns a tokenizer with only special tokens.
        if not isinstance(pretrained, PreTrainedTokenizerFast) or not pretrained.tokenize("a"):
            raise StartupError(f"{name} has no usable tokenizer; save a tokenizer.json with it.")
        return cls(pretrained)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encode raw text. A special token string in `text` becomes that token."""
        return encode_text(self.backend, text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decode a complete sequence, including its special tokens."""
        return str(self.backend.decode(list(token_ids), skip_special_tokens=False))

    def find_response_tag_token_ids(self, response_template: Mapping[str, Any]) -> frozenset[int]:
        """Return the ids of the added tokens that occur in `response_template`."""
        template_text = repr(response_template).replace("\\", "")  # regexes escape "|"
        return frozenset(
            token_id for token, token_id in self.added_token_ids.items() if token in template_text
        )

    def check_compatibility(self, other: "Tokenizer") -> None:
        """Raise `StartupError` unless `other` has each token of this tokenizer at the same id."""
        for token_id in range(len(self.vocabulary)):
            token = self.backend.id_to_token(token_id)
            other_token = other.backend.id_to_token(token_id)
            if token is not None and token != other_token:
                raise StartupError(
                    f"The models must share the expert's tokenizer, but id {token_id} is "
                    f"{token!r} in {self.pretrained.name_or_path} and "
                    f"{'missing' if other_token is None else repr(other_token)} in "
                    f"{other.pretrained.name_or_path}."
                )


def encode_text(backend: tokenizers.Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    """Encode as a batch of one: `encode_batch_fast` releases the GIL and computes no offsets."""
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
