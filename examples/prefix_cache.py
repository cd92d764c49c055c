"""Complete a prompt with a Transformers model, and keep the prompt's KV blocks in a folder for later runs.

Run it twice. The second process restores the blocks instead of computing them, and gives the same tokens. So does any
prompt that starts alike, as far as it does. It needs PyTorch and Transformers.
"""

import argparse
import contextlib
import fcntl
import hashlib
import inspect
import os
import sqlite3
import sys
from collections.abc import Iterator
from typing import Any

import common
import numpy as np

import gpufs

try:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
except ModuleNotFoundError as error:
    print(f"prefix_cache: {error}; run `pip install torch transformers`", file=sys.stderr)
    sys.exit(2)

BLOCK_TOKENS = 16
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A file system keeps bytes on a disk, and finds them again by name. A cache keeps the ones that are used most"


def complete(model: Any, tokens: list[int], past: Any, count: int) -> list[int]:
    """Return the likeliest next tokens, one at a time. `past` may hold the start of the prompt, and gets the rest."""
    ids = torch.tensor([tokens], device=model.device)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # By the version.
    options = {name: past, "use_cache": True, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    return model.generate(ids, max_new_tokens=count, **options)[0, len(tokens) :].tolist()


def fingerprint(model: Any) -> bytes:
    """Hash what decides a model's keys and values, besides its tokens: its settings and its weights."""
    digest = hashlib.sha256(model.config.to_json_string().encode())
    for name, weight in model.state_dict().items():
        digest.update(f"{name} {weight.dtype} {weight.shape}".encode())
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return digest.digest()


def stacked(past: Any) -> torch.Tensor:
    """Return one sequence's keys and values, in the shape (layers, 2, heads, tokens, width)."""
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in past.layers])


def by_block(kv: torch.Tensor) -> torch.Tensor:
    """Return a view of such a tensor with a row for each whole block. It is of bytes, since .npy has no bfloat16."""
    return kv.view(torch.uint8).unfold(3, BLOCK_TOKENS, BLOCK_TOKENS).permute(3, 0, 1, 2, 5, 4)


class PrefixCache:
    """A pool file with a block in each row, and an index of which block that is. `open_cache` makes one."""

    def __init__(self, fs: gpufs.Mount, pool: gpufs.Array, index: sqlite3.Connection, model: Any) -> None:
        self._fs, self._pool, self._index, self._model = fs, pool, index, model
        self._seed = fingerprint(model)

    def _hashes(self, tokens: list[int]) -> list[bytes]:
        """Return a hash for each whole block. It covers the model and all the tokens up to the block's end."""
        hashes = [self._seed]
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            hashes.append(hashlib.sha256(hashes[-1] + np.array(tokens[end - BLOCK_TOKENS : end], "<i8").data).digest())
        return hashes[1:]

    def _rows(self, hashes: list[bytes]) -> list[int]:
        """Return the rows of the blocks before the first that the pool lacks."""
        rows = []
        for key in hashes:
            if not (found := self._index.execute("SELECT row FROM blocks WHERE hash = ?", [key]).fetchone()):
                break
            rows.append(found[0])
        return rows

    def restore(self, tokens: list[int]) -> Any:
        """Return a Transformers cache with as much of a prompt as the pool has."""
        past = DynamicCache()
        if rows := self._rows(self._hashes(tokens)):
            _, layers, _, heads, _, width_bytes = self._pool.shape
            shape = layers, 2, heads, len(rows) * BLOCK_TOKENS, width_bytes
            kv = torch.empty(shape, dtype=torch.uint8, device=self._model.device).view(self._model.dtype)
            self._pool.gather(rows, by_block(kv))
            self._fs.synchronize()  # Raises if a read failed.
            for layer, (keys, values) in enumerate(kv[:, :, None, :, : len(tokens) - 1]):
                past.update(keys, values, layer)  # The last token is left to compute, since that gives the next one.
        return past

    def save(self, tokens: list[int], past: Any) -> int:
        """Store the prompt's blocks that the pool lacks, over the least recently used ones. Return how many."""
        hashes = self._hashes(tokens)[: len(self._pool)]
        kept = self._rows(hashes)
        by_age = self._index.execute("SELECT row FROM blocks ORDER BY used, row").fetchall()
        taken = [row for (row,) in by_age if row not in kept][: len(hashes) - len(kept)]
        if taken:
            with self._index:  # Forget the old blocks before their bytes change,
                self._index.executemany("UPDATE blocks SET hash = NULL, used = 0 WHERE row = ?", zip(taken))
            self._pool.scatter(taken, by_block(stacked(past))[len(kept) : len(hashes)])
            self._pool.fsync()  # and name the new ones only once theirs are durable.
        with self._index:
            (now,) = self._index.execute("SELECT max(used) FROM blocks").fetchone()
            ages = range(now + len(hashes), now, -1)  # A block is of no use without those before it, so it goes first.
            entries = zip(hashes, ages, kept + taken, strict=True)
            self._index.executemany("UPDATE blocks SET hash = ?, used = ? WHERE row = ?", entries)
        return len(taken)


@contextlib.contextmanager
def open_cache(fs: gpufs.Mount, folder: str, model: Any, blocks: int) -> Iterator[PrefixCache]:
    """Open the cache in a mount's folder, or make one of so many blocks. Another process waits until this is done."""
    complete(model, [0] * BLOCK_TOKENS, probe := DynamicCache(), 1)
    block_shape = by_block(stacked(probe)).shape[1:]
    with open(f"{folder}/lock", "a") as lock, contextlib.closing(sqlite3.connect(f"{folder}/index.db")) as index:
        fcntl.flock(lock, fcntl.LOCK_EX)
        index.execute("PRAGMA synchronous = EXTRA")
        index.execute("CREATE TABLE IF NOT EXISTS blocks (row INTEGER PRIMARY KEY, hash BLOB UNIQUE, used INTEGER)")
        if not (os.path.exists(f"{folder}/pool.npy") and index.execute("SELECT row FROM blocks LIMIT 1").fetchall()):
            with index:
                index.execute("DELETE FROM blocks")
            with fs.array("pool.npy", mode="w+", dtype=np.uint8, shape=(blocks, *block_shape)) as pool, index:
                pool.fsync()
                index.executemany("INSERT INTO blocks VALUES (?, NULL, 0)", zip(range(blocks)))
        with fs.array("pool.npy", mode="r+", cache=False) as pool:  # A block is read once, into the model's own cache.
            if pool.shape[1:] != block_shape:
                raise ValueError(f"{folder} holds blocks of another shape than this model's; choose another folder")
            yield PrefixCache(fs, pool, index, model)


def run(options: argparse.Namespace, _: str) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not (tokens := tokenizer.encode(options.prompt)):
        raise ValueError("the prompt is empty")
    os.makedirs(options.folder, exist_ok=True)
    with gpufs.mount(options.folder, cache_size=options.cache_size or "16MiB", device=options.device) as fs:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(common.torch_device(fs))
        with open_cache(fs, options.folder, model, options.blocks) as cache:
            past = cache.restore(tokens)
            print(f"restored {past.get_seq_length()} of {len(tokens)} tokens")
            answer = complete(model, tokens, past, options.tokens)
            print(f"blocks saved: {cache.save(tokens, past)}")
    print(f"answer: {tokenizer.decode(answer)!r}")
    return common.verdict("the same with no cache", answer == complete(model, tokens, DynamicCache(), options.tokens))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("prefix_cache", description=__doc__)
    parser.add_argument("folder", help="a folder for the cache alone, which is made if need be")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder (default: %(default)s)")
    parser.add_argument("--prompt", default=PROMPT, help="the text to complete")
    sizes = {"blocks": (16, 1024, f"blocks of {BLOCK_TOKENS} tokens in a new pool"), "tokens": (8, 32, "new tokens")}
    return common.main(run, parser, argv, None, **sizes)


if __name__ == "__main__":
    sys.exit(main())
