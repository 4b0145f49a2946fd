import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from sharded_sf.pretrain.tokenize import main as tokenize
from tests.pretrain.support import TINY_LLAMA, documents, write_fineweb


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """These models are too small to gain from more, and a busy machine makes threads wait for each other."""
    earlier = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(earlier)


@pytest.fixture
def unplotted(monkeypatch):
    """A plot takes longer than a tiny run does."""
    monkeypatch.setattr("sharded_sf.pretrain.exports.plot_losses", lambda _, path: path.write_text("a plot"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_fineweb(tmp_path_factory.mktemp("text") / "000_00000.parquet", documents(300))


@pytest.fixture(scope="session")
def shards(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens") / "shards"
    assert tokenize([str(text), str(folder), "--shard_tokens", "5000", "--validation_tokens", "150"]) == 0
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Options that start from saved weights, which are then the same under every engine."""
    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA, vocab_size=257, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(folder)  # DeepSpeed in bf16 would round any others
    return {"model.name": folder, "model.pretrained": True}
