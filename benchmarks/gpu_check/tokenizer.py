"""A synthetic byte-level BPE tokenizer with which a completion's text determines its token ids.

A word token is a space or a capital letter followed by lowercase letters, and each merge appends
one lowercase letter to a word. If no lowercase letter is generated as a token of its own, encoding
a completion returns the ids that were generated. The check therefore needs no `logprobs` field,
which would change the server's code path.
"""

import random
import string
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

EOS_TOKEN = "<|endoftext|>"
EOS_TOKEN_ID = 256  # ids 0 to 255 are the bytes
MAX_WORD_LENGTH = 10
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass(frozen=True)
class VocabularyLayout:
    """Token ids in order: bytes, EOS, punctuation sequences, independent words, shared words."""

    size: int

    @property
    def independent_ids(self) -> range:
        """The words after which the two models' logits are uncorrelated."""
        return range(EOS_TOKEN_ID + 1 + self.size // 64, self.size // 2)

    @property
    def shared_ids(self) -> range:
        """The words after which the two models' logits are correlated."""
        return range(self.size // 2, self.size)

    @property
    def suppressed_ids(self) -> list[int]:
        """The tokens that would end a completion or make its text ambiguous."""
        unambiguous = {*range(ord(" "), ord("~") + 1)} - {*string.ascii_lowercase.encode()}
        return [index for index in range(self.independent_ids.start) if index not in unambiguous]


def build_tokenizer(layout: VocabularyLayout) -> PreTrainedTokenizerFast:
    generator = random.Random(0)
    byte_symbols = bytes_to_unicode()  # type: ignore[no-untyped-call]
    vocabulary = {byte_symbols[byte]: byte for byte in range(256)} | {EOS_TOKEN: EOS_TOKEN_ID}

    # Tokens with quotes, backslashes and newlines miss llguidance's fast path for JSON strings.
    # They have no merges, so encoding never produces them.
    punctuation = [byte_symbols[byte] for byte in b'"\\\n{}[],:.()-']
    while len(vocabulary) < layout.independent_ids.start:
        token = "".join(generator.choices(punctuation, k=generator.randint(2, 4)))
        vocabulary.setdefault(token, len(vocabulary))

    prefixes = [byte_symbols[ord(" ")], *string.ascii_uppercase]
    merges = []
    while len(vocabulary) < layout.size:
        prefix, letter = generator.choice(prefixes), generator.choice(string.ascii_lowercase)
        if (word := prefix + letter) not in vocabulary:
            vocabulary[word] = len(vocabulary)
            merges.append((prefix, letter))
            if len(word) < MAX_WORD_LENGTH:
                prefixes.append(word)

    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        bos_token=EOS_TOKEN,
        eos_token=EOS_TOKEN,
        chat_template=CHAT_TEMPLATE,
    )
