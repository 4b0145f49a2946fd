"""Saving the model of a live run without the optimizer's state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sharded_sf.checkpoint.commit import write_and_commit
from sharded_sf.checkpoint.companions import model_companions
from sharded_sf.checkpoint.live import LiveRun
from sharded_sf.checkpoint.save import PendingSave, finish_saves
from sharded_sf.checkpoint.shares import copy_to_host, share_of, writing_replica
from sharded_sf.checkpoint.together import together
from sharded_sf.format.arrays import read_model
from sharded_sf.format.convert import CheckpointContents
from sharded_sf.format.layouts import rank_entries
from sharded_sf.pieces import Piece
from sharded_sf.ranks import Ranks


def save_weights(path: Path, model: Any, optimizer: Any, files: Mapping[str, bytes]) -> PendingSave:
    """Copy x to host memory, and write it in the background as a checkpoint with no state. Call on every rank.

    Each rank writes its own share, so none gathers the model. `export_model` makes a model folder of the result.
    """
    finish_saves()
    live, ranks = LiveRun(model, optimizer), Ranks()
    with live.others_at_x():
        live.prepare_save()
        with together(ranks):
            live.synchronize()
            whole = live.describe()
            tensors = {
                name: replace(info, slots={"weight": info.model_dtype}, counters={})
                for name, info in whole.tensors.items()
            }
            manifest = replace(whole, tensors=tensors, storage="plain", owners=[])

            def read_x(slot: str, piece: Piece) -> np.ndarray:
                return read_model(live.read, whole.tensors[piece.name], piece)

            entries = rank_entries(share_of(live, manifest))
            companions = {**model_companions(live), **files} if ranks.rank == 0 else {}
            contents = CheckpointContents(manifest, copy_to_host(entries, read_x), companions)
    write = partial(write_and_commit, path.absolute(), contents, entries, writing_replica(live))
    return PendingSave(partial(write, ranks.for_background()))
