"""Checkpoints made from random arrays, and a reader for them that shares no code with the package."""

import itertools
import json
from math import prod

import numpy as np
import safetensors.torch
import torch
import xxhash

from sharded_sf.format.arrays import numpy_dtype
from sharded_sf.format.disk import write_companions
from sharded_sf.format.layouts import rank_entries, rank_file_name, save_prefix
from sharded_sf.format.manifest import Manifest, TensorInfo, encode_with_checksum, rank_state_name
from sharded_sf.format.writer import write_files
from sharded_sf.pieces import Piece

SLOTS = {
    "full": {"z": "float32", "x": "float32", "v": "float32"},
    "lean": {"y": "float32", "d": "float32", "v": "float32"},
    "compact": {"y": "float32", "d": "float16", "v": "bfloat16"},
    "plain": {"weight": "float32", "exp_avg": "float32", "exp_avg_sq": "float64"},
}
CONFIG = b'{"model_type": "toy", "dtype": "bfloat16"}'


def random_shape(rng):
    return tuple(int(n) for n in rng.integers(1, 8, rng.integers(0, 5)))


def cuts(rng, extent, most):
    points = [0, *sorted(int(n) for n in rng.integers(0, extent + 1, rng.integers(most))), extent]
    return list(itertools.pairwise(points))


def random_pieces(rng, name, shape):
    """A grid of boxes, each cut into flat ranges. Some are empty."""
    pieces = []
    for sides in itertools.product(*(cuts(rng, extent, 2) for extent in shape)):
        offset, size = tuple(low for low, _ in sides), tuple(high - low for low, high in sides)
        pieces += [Piece(name, shape, offset, size, *ends) for ends in cuts(rng, prod(size), 3)]
    return pieces


def elements(array, piece):
    box = array[tuple(slice(at, at + n) for at, n in zip(piece.offset, piece.size, strict=True))]
    return np.asarray(box).reshape(-1)[piece.start : piece.stop]


def write_sample(folder, seed=0, storage="full", ranks=3, edit_pieces=None, edit_arrays=None):
    """Write a checkpoint with small chunks and random pieces; return its arrays by name and slot."""
    rng = np.random.default_rng(seed)
    counters = {"step": 7, "warmup_step": 3, "weight_sum": 0.1, "beta1": 0.9}
    shapes = [(9, 11), *(random_shape(rng) for _ in range(4))]
    tensors = {
        f"layer{n}.w": TensorInfo("trainable", shape, "bfloat16", SLOTS[storage], [], n % 2, counters)
        for n, shape in enumerate(shapes)
    }
    tensors["layer0.w"].ties = ["head.w"]
    tensors["unused"] = TensorInfo("trainable", (3,), "float32", {"weight": "float32"}, group=0)
    tensors["frozen"] = TensorInfo("frozen", (5, 3), "bfloat16", {"weight": "bfloat16"})
    tensors["count"] = TensorInfo("buffer", (), "int64", {"weight": "int64"})
    tensors["mask"] = TensorInfo("buffer", (7,), "bool", {"weight": "bool"})
    tensors["nothing"] = TensorInfo("buffer", (0, 4), "float32", {"weight": "float32"})
    tensors[rank_state_name(0)] = TensorInfo("rank_state", (5,), "uint8", {"weight": "uint8"})
    arrays = {
        (name, slot): rng.uniform(0, 99, info.shape).astype(numpy_dtype(dtype))
        for name, info in tensors.items()
        for slot, dtype in info.slots.items()
    }
    pieces = [piece for name, info in tensors.items() for piece in random_pieces(rng, name, info.shape)]
    pieces = edit_pieces(pieces) if edit_pieces else pieces
    if edit_arrays:
        edit_arrays(arrays)
    groups = [{"lr": 0.01, "betas": [0.9, 0.99]}, {"lr": 0.02, "betas": [0.9, 0.99]}]
    manifest = Manifest(
        optimizer="toy.Optimizer",
        storage=storage,
        groups=groups,
        tensors=tensors,
        ranks=ranks,
        chunk_bytes=32,
    )
    manifest.extra = {"epoch": 2}
    owners = rng.integers(ranks, size=len(pieces))
    plan = {
        rank_file_name(manifest.save_id, rank): rank_entries(
            (piece, tensors[piece.name].slots) for piece in itertools.compress(pieces, owners == rank)
        )
        for rank in range(ranks)
    }
    folder.mkdir()
    manifest.files = write_files(folder, plan, lambda slot, p: elements(arrays[p.name, slot], p), manifest)
    manifest.companions = write_companions(folder, {"config.json": CONFIG}, save_prefix(manifest.save_id))
    (folder / "manifest.json").write_bytes(manifest.encode())
    return arrays


def read_plainly(folder):
    """Every slot by name, read as docs/format.md says, with `json` and `safetensors` alone."""
    manifest = json.loads((folder / "manifest.json").read_text())
    slots = {
        (name, slot): torch.zeros(info["shape"], dtype=getattr(torch, dtype))
        for name, info in manifest["tensors"].items()
        for slot, dtype in info["slots"].items()
    }
    for name in manifest["files"]:
        with safetensors.safe_open(folder / name, "pt") as file:
            for key, piece in json.loads(file.metadata()["pieces"]).items():
                box = slots[piece["name"], piece["slot"]]
                for dim, (at, n) in enumerate(zip(piece.get("offset", ()), piece.get("size", ()), strict=True)):
                    box = box.narrow(dim, at, n)
                flat = box.flatten()
                flat[piece["start"] : piece["stop"]] = file.get_tensor(key).flatten()
                box.copy_(flat.view(box.shape).clone())
    return slots


def bits(values):
    if isinstance(values, torch.Tensor):
        return tuple(values.shape), values.detach().flatten().view(torch.uint8).numpy().tobytes()
    return values.shape, values.tobytes()


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert bits(actual[key]) == bits(expected[key]), key


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_bit(path, byte, bit=0):
    content = bytearray(path.read_bytes())
    content[byte] ^= 1 << bit
    path.write_bytes(content)


def edit_manifest(folder, edit):
    """Change the manifest and give it a right checksum, so that the checks behind that one are reached."""
    document = json.loads((folder / "manifest.json").read_text())
    del document["checksum"]
    edit(document)
    (folder / "manifest.json").write_bytes(encode_with_checksum(document))


def edit_header(folder, name, edit):
    """The same for the header of a data file, which `edit` gets with its pieces parsed."""
    content = (folder / name).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    parsed = {"pieces": json.loads(header.pop("__metadata__")["pieces"]), "tensors": header}
    edit(parsed)
    tensors = parsed.get("tensors") if isinstance(parsed.get("tensors"), dict) else {}
    text = json.dumps({"__metadata__": {"pieces": json.dumps(parsed.get("pieces"))}, **tensors}).encode()
    encoded = len(text).to_bytes(8, "little") + text
    (folder / name).write_bytes(encoded + content[end:])
    info = {"size": len(encoded) + len(content) - end, "header_hash": xxhash.xxh3_64_hexdigest(encoded)}
    edit_manifest(folder, lambda document: document["files"].update({name: info}))
