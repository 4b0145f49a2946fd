"""How ranks meet when an attempt ends at an awkward moment. Threads stand for the ranks."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from sharded_sf.pretrain import rendezvous
from sharded_sf.pretrain.rendezvous import meet_the_ranks

TIMEOUT = timedelta(seconds=40)


@pytest.fixture(autouse=True)
def launcher(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "RANK": 0, "WORLD_SIZE": 2}
    for name, value in (variables | {"TORCHELASTIC_USE_AGENT_STORE": True}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(rendezvous, "_FIRST_TRY", timedelta(seconds=0.1))
    return store


def test_a_rank_finds_the_next_attempt_when_the_last_ends_as_it_connects(monkeypatch):
    _, last_store = meet_the_ranks(0, 1, TIMEOUT)
    alive, has_ended, connect = [last_store], threading.Event(), socket.create_connection
    del last_store

    def connect_and_end_the_last_attempt(*arguments):
        connection = connect(*arguments)
        alive.clear()
        has_ended.set()
        return connection

    monkeypatch.setattr(socket, "create_connection", connect_and_end_the_last_attempt)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(meet_the_ranks, 1, 2, TIMEOUT)
        assert has_ended.wait(TIMEOUT.seconds)
        attempt, _store = meet_the_ranks(0, 2, TIMEOUT)
        assert late.result()[0] == attempt


def test_a_connection_waits_for_a_key_longer_than_it_tried_to_connect():
    attempt, store = meet_the_ranks(0, 1, TIMEOUT)
    client = attempt.connect(TIMEOUT)
    threading.Timer(0.5, store.set, ["late", "here"]).start()
    assert client.get("late") == b"here"
