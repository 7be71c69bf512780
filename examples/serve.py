"""Serves a few requests from a paged cache: chunked prefill, and then decode from a CUDA graph.

The model is one random layer with MiniMax-M3's kind of attention. On the CPU, decode is eager.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

import foveal
from foveal import reference

HEADS, KV_HEADS, HEAD_DIM, TOPK, VOCABULARY = 8, 2, 128, 3, 500
PAGE_SIZE, PAGES, MOST_PAGES = 128, 24, 8  # a request has at most MOST_PAGES
CHUNK_TOKENS, DECODE_BATCH = 320, 4
WORKLOAD = ((700, 6), (125, 12), (390, 3))  # the tokens of each prompt, and of its reply
ERROR_BOUND = 3e-3
LEAST_AGREEMENT = 0.999  # of lists with the reference's: a near tie may go either way


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    lists: list[Tensor] = field(default_factory=list)  # these two are kept for the check
    outputs: list[Tensor] = field(default_factory=list)


class Batch(NamedTuple):
    """All that changes between steps."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    seq_lens: Tensor


class Step(NamedTuple):
    lists: Tensor
    out: Tensor
    next_tokens: Tensor


class Model:
    def __init__(self, device: str) -> None:
        self._widths = [HEADS, KV_HEADS, KV_HEADS, KV_HEADS, 1]
        rows = (VOCABULARY, MOST_PAGES * PAGE_SIZE)
        tables = torch.randn(sum(rows), sum(self._widths), HEAD_DIM) * 0.5**0.5
        self._by_token, self._by_position = tables.to(device, torch.bfloat16).split(rows)
        self.head = torch.randn(HEADS * HEAD_DIM, VOCABULARY).to(device)

    def project(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """q, k and v, and the indexer's queries and key."""
        features = self._by_token[tokens] + self._by_position[positions]
        return tuple(features.split(self._widths, dim=1))


class Engine:
    def __init__(self, model: Model, device: str) -> None:
        self._model, self._device = model, device
        self._free_pages: list[int] = torch.randperm(PAGES).tolist()
        # An unused slot may hold anything. The extra page takes the index keys of padding.
        shape = (PAGES + 1, PAGE_SIZE, 2 * KV_HEADS + 1, HEAD_DIM)
        pool = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)
        self._k_cache, self._v_cache, self._index_cache = pool.split(KV_HEADS, dim=2)
        self._decode_batch = self._schedule([], [], padding=DECODE_BATCH)
        self._decode = self._captured(lambda: self._forward(self._decode_batch))

    def prefill(self, requests: list[Request]) -> None:
        """The next chunk of each prompt."""
        rows = [min(len(each.tokens) - each.cached, CHUNK_TOKENS) for each in requests]
        offsets = torch.tensor([0, *itertools.accumulate(rows)], device=self._device)
        self._accept(requests, rows, self._forward(self._schedule(requests, rows), offsets))

    def decode(self, requests: list[Request]) -> None:
        """A token for each request, in the buffers that the graph reads."""
        rows = [1] * len(requests)
        batch = self._schedule(requests, rows, padding=DECODE_BATCH - len(requests))
        for buffer, values in zip(self._decode_batch, batch, strict=True):
            buffer.copy_(values)
        self._accept(requests, rows, self._decode())

    def _forward(self, batch: Batch, offsets: Tensor | None = None) -> Step:
        q, k, v, index_q, index_k = self._model.project(batch.tokens, batch.positions)
        caches, requests = (self._k_cache, self._v_cache), (batch.block_table, batch.seq_lens)
        foveal.append_kv(k, v, *caches, batch.slots)
        self._index_cache.flatten(0, 1)[batch.slots] = index_k
        lists = foveal.select_blocks(
            index_q, self._index_cache, *requests, topk=TOPK, cu_seqlens_q=offsets
        )
        out = foveal.paged_attention(q, *caches, *requests, blocks=lists, cu_seqlens_q=offsets)
        return Step(lists, out, (out.flatten(1).float() @ self._model.head).argmax(1))

    def _schedule(self, requests: list[Request], rows: list[int], padding: int = 0) -> Batch:
        """Gives the new tokens their slots. A padded request has no keys, and slot -1."""
        tokens, positions, slots, lengths = [], [], [], []
        table = torch.zeros(len(requests) + padding, MOST_PAGES, dtype=torch.int32)
        for index, (request, count) in enumerate(zip(requests, rows, strict=True)):
            for position in range(request.cached, request.cached + count):
                if position % PAGE_SIZE == 0:
                    request.pages.append(self._free_pages.pop())
                tokens.append(request.tokens[position])
                positions.append(position)
                slots.append(request.pages[-1] * PAGE_SIZE + position % PAGE_SIZE)
            table[index, : len(request.pages)] = torch.tensor(request.pages)
            lengths.append(request.cached + count)

        def padded(values: list[int], filler: int = 0) -> Tensor:
            return torch.tensor(values + [filler] * padding, device=self._device)

        table = table.to(self._device)
        return Batch(padded(tokens), padded(positions), padded(slots, -1), table, padded(lengths))

    def _accept(self, requests: list[Request], rows: list[int], step: Step) -> None:
        lists, out, next_tokens = (each.to("cpu", copy=True) for each in step)
        for request, count, end in zip(requests, rows, itertools.accumulate(rows), strict=True):
            request.lists.append(lists[end - count : end])
            request.outputs.append(out[end - count : end])
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(int(next_tokens[end - 1]))
            if len(request.tokens) == request.final_length:
                self._free_pages += request.pages

    def _captured(self, forward: Callable[[], Step]) -> Callable[[], Step]:
        if self._device == "cpu":
            return forward
        forward()  # PyTorch sets up its libraries outside a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step = forward()

        def replay() -> Step:
            graph.replay()
            return step

        return replay


def serve(model: Model, device: str) -> list[Request]:
    engine = Engine(model, device)
    requests = [
        Request(torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + reply)
        for prompt, reply in WORKLOAD
    ]
    while reading := [each for each in requests if len(each.tokens) - each.cached > 1]:
        engine.prefill(reading)
    while writing := [each for each in requests if len(each.tokens) < each.final_length]:
        engine.decode(writing)
    return requests


def check(model: Model, request: Request) -> tuple[float, float]:
    """The outputs' error and the share of lists that agree, against one fp64 pass in order."""
    length, device = request.cached, model.head.device
    pages = -(-length // PAGE_SIZE)
    tokens = request.tokens[:length] + [0] * (pages * PAGE_SIZE - length)
    features = model.project(torch.tensor(tokens).to(device), torch.arange(len(tokens)).to(device))
    q, index_q = features[0][:length], features[3][:length]
    _, k, v, _, index_k = (each.unflatten(0, (pages, PAGE_SIZE)) for each in features)
    in_order = (torch.arange(pages)[None], torch.tensor([length]))

    lists = torch.cat(request.lists).numpy()
    best = reference.select_blocks(
        index_q, index_k[:, :, 0], *in_order, topk=TOPK, request_tokens=length
    )
    exact = reference.paged_attention(q, k, v, *in_order, blocks=lists, request_tokens=length)
    agreement = float((lists == best).all(-1).mean())
    return reference.relative_error(torch.cat(request.outputs), exact), agreement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    device = parser.parse_args().device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = Model(device)
    for (prompt, _), request in zip(WORKLOAD, serve(model, device), strict=True):
        error, agreement = check(model, request)
        print(f"{prompt} tokens, then {request.tokens[prompt:]}")
        print(f"  against fp64: error {error:.1e}, and {agreement:.1%} of the lists agree")
        if not (error <= ERROR_BOUND and agreement >= LEAST_AGREEMENT):
            sys.exit("The results differ from the reference.")


if __name__ == "__main__":
    main()
