from tests.pretrain.conftest import one_thread, pretrained, shards, text

__all__ = ["one_thread", "pretrained", "shards", "text"]
