"""Text to tokens, with any Hugging Face tokenizer or as plain bytes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sharded_sf.pretrain.data import fingerprint
from sharded_sf.pretrain.data.documents import Passage
from sharded_sf.pretrain.errors import ConfigError

BYTES = "bytes"


class Tokenizer:
    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.pretrained = _byte_tokenizer() if name == BYTES else AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load the tokenizer {name}: {error}") from None
        self.size = max(self.pretrained.get_vocab().values()) + 1
        self.dtype = np.dtype(np.uint16 if self.size <= 1 << 16 else np.uint32)
        ends = (self.pretrained.eos_token_id, self.pretrained.sep_token_id)
        if ends == (None, None):
            raise ConfigError(f"the tokenizer {name} has no end-of-text token to put between documents")
        self.end_of_text: int = next(token for token in ends if token is not None)

    def pack(self, documents: Sequence[str]) -> np.ndarray:
        """Return the documents' tokens in one array, with an end-of-text token after each."""
        return self.pack_passages([Passage(document) for document in documents])

    def pack_passages(self, passages: Sequence[Passage]) -> np.ndarray:
        """Return the passages' tokens in one array, with an end-of-text token after each that ends a document."""
        end = np.array([self.end_of_text], self.dtype)
        encoded = zip(self._encode([passage.text for passage in passages]), passages, strict=True)
        return np.concatenate([piece for tokens, passage in encoded for piece in (tokens, end[: passage.ends])])

    def _encode(self, documents: Sequence[str]) -> list[np.ndarray]:
        if self.name == BYTES:
            return [np.frombuffer(document.encode(), np.uint8) for document in documents]
        return [np.array(tokens, self.dtype) for tokens in self._token_ids(list(documents))]

    def _token_ids(self, documents: list[str]) -> list[list[int]]:
        """Encode documents as plain text. A document that spells out "<|endoftext|>" does not end there."""
        if not self.pretrained.is_fast:
            return self.pretrained(
                documents, add_special_tokens=False, split_special_tokens=True, verbose=False
            ).input_ids
        # Through `transformers`, the same call would also work out offsets and masks, while it holds the GIL.
        backend = self.pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return [encoding.ids for encoding in backend.encode_batch_fast(documents, add_special_tokens=False)]

    @functools.cached_property
    def fingerprint(self) -> str:
        vocabulary = sorted(self.pretrained.get_vocab().items())
        # How it splits its own vocabulary shows the merges and the normalisation too.
        probe = self.pack([" ".join(word for word, _ in vocabulary)])
        return fingerprint.of_value([vocabulary, probe.tolist()])


def _byte_tokenizer() -> Any:
    """Build a tokenizer of plain bytes.

    Byte n is token n, and 256 ends a text. It saves and loads as any other tokenizer does.
    """
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
