"""Tokenizes the input files into fixed-length sequences, and yields them in batches."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jinja2 import TemplateError
from numpy.typing import NDArray
from torch import Tensor

from counterpoint.errors import InputError
from counterpoint.records import InputFile, Record
from counterpoint.text.tokenizer import Tokenizer
from counterpoint.training.chunked_encoder import ChunkedEncoder

VALIDATION_FRACTION = 0.05
MAX_VALIDATION_SEQUENCES = 64


@dataclass(frozen=True)
class Corpus:
    training: NDArray[np.int32]  # [num_sequences, sequence_length]
    validation: NDArray[np.int32]
    seed: int

    @classmethod
    def from_files(
        cls, paths: Iterable[Path], tokenizer: Tokenizer, sequence_length: int, seed: int
    ) -> "Corpus":
        """Pack the documents into sequences, and select a random validation split."""
        token_ids = array("i")  # grows in place, whereas a concatenation would copy the corpus
        for chunk_ids in _encode_documents(paths, tokenizer):
            token_ids.extend(chunk_ids)
        num_sequences = len(token_ids) // sequence_length
        if num_sequences < 2:
            raise InputError(
                f"The input files contain {len(token_ids)} tokens, but --row-tokens "
                f"({sequence_length}) requires at least {2 * sequence_length}: add more text, or "
                "lower --row-tokens."
            )
        packed_ids = np.frombuffer(token_ids, np.int32, num_sequences * sequence_length)
        sequences = packed_ids.reshape(num_sequences, sequence_length)
        np.random.default_rng(seed).shuffle(sequences)
        num_validation = round(num_sequences * VALIDATION_FRACTION)
        num_validation = min(max(num_validation, 1), MAX_VALIDATION_SEQUENCES)
        return cls(sequences[num_validation:], sequences[:num_validation], seed)

    def iterate_batches(self, batch_size: int, start_step: int) -> Iterator[Tensor]:
        """Yield one batch per step indefinitely, from `start_step`. Each epoch is reshuffled."""
        epoch, offset = divmod(start_step * batch_size, len(self.training))
        indices = self._compute_permutation(epoch)[offset:]
        while True:
            while len(indices) < batch_size:
                epoch += 1
                indices = np.concatenate([indices, self._compute_permutation(epoch)])
            yield torch.from_numpy(self.training[indices[:batch_size]]).long()
            indices = indices[batch_size:]

    def _compute_permutation(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng([self.seed, epoch]).permutation(len(self.training))


def _encode_documents(paths: Iterable[Path], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yield the token ids in chunks. A plain-text file is one document, as is each JSON record."""
    encoder = ChunkedEncoder(tokenizer)

    def encode_text(substrings: Iterable[str]) -> Iterator[list[int]]:
        yield from encoder.encode(substrings, add_special_tokens=True)
        if tokenizer.eos_id is not None:
            yield [tokenizer.eos_id]

    for input_file in map(InputFile, paths):
        if not input_file.is_json:
            yield from encode_text(input_file.read_text())
            continue
        for record in input_file.read_records("text"):
            if "messages" in record.fields:
                text = _render_messages(record, tokenizer)
                yield from encoder.encode([text], add_special_tokens=False)
            else:
                yield from encode_text([record.get_string("text")])


def _render_messages(record: Record, tokenizer: Tokenizer) -> str:
    if not tokenizer.pretrained.chat_template:
        raise record.create_error(
            'the expert has no chat template, so use "text" instead of "messages".'
        )
    try:
        return str(tokenizer.pretrained.apply_chat_template(record.get_messages(), tokenize=False))
    except TemplateError as error:
        raise record.create_error(f"the chat template rejected the messages: {error}") from error
