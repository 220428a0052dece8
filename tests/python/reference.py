"""Dispatch and combine for all ranks at once, in plain torch on the CPU, and a round trip checked by it."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn


def assert_bits(got, want):
    assert got.dtype == want.dtype, (got.dtype, want.dtype)
    assert got.shape == want.shape, (got.shape, want.shape)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.element_size()]
    wrong = (got.detach().cpu().view(integer) != want.cpu().view(integer)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} elements differ, first at {wrong[0].tolist()}"


def fma(a, b, c):
    """FP32 a * b + c with one rounding. Rounding the FP64 sum to odd keeps it from being rounded twice."""
    product, c = a.double() * b.double(), c.double()
    total = product + c
    share = total - product
    error = (product - (total - share)) + (c - share)
    inexact_and_even = (error != 0) & (total.view(torch.int64) % 2 == 0)
    return torch.where(inexact_and_even, total.nextafter(error * torch.inf), total).float()


@dataclass
class Batch:
    """One rank's inputs. A map's `ids` have e or -1 in column e."""

    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass
class Origins:
    """For each output row of a rank; `source` is -1 for padding. By rank, `column` is 0."""

    source: torch.Tensor
    token: torch.Tensor
    column: torch.Tensor
    overflow: int
    used: int


class Job:
    """Seeded inputs for all ranks, and what each rank must get."""

    def __init__(
        self, tokens, experts=4, hidden=512, topk=2, dtype=torch.bfloat16, seed=0, as_map=False, **options
    ):
        self.experts, self.hidden, self.as_map, self.seed, self.options = (
            experts,
            hidden,
            as_map,
            seed,
            options,
        )
        self.by_expert = options.get("layout", "expert") == "expert"
        self.per_rank = -(-experts // len(tokens))
        random = torch.Generator().manual_seed(seed)
        self.batches = []
        for count in tokens:
            ids = torch.randint(-1, experts, (count, topk), generator=random)
            if as_map:
                ids = torch.arange(experts).where(
                    torch.rand(count, experts, generator=random) < topk / experts, -1
                )
            x = torch.randn(count, hidden, generator=random).to(dtype)
            scales = torch.rand(count, -(-hidden // 128), generator=random) if dtype.itemsize == 1 else None
            self.batches.append(Batch(x, scales, ids, torch.randn(ids.shape, generator=random)))
        self.origins = [self._origins(rank) for rank in range(len(tokens))]

    def local_experts(self, rank):
        return range(self.experts)[rank * self.per_rank : (rank + 1) * self.per_rank]

    def _origins(self, rank):
        def rows_where(test):
            parts = [test(batch.ids).nonzero() for batch in self.batches]
            return torch.cat(
                [torch.nn.functional.pad(part, (1, 0), value=source) for source, part in enumerate(parts)]
            )

        rows = torch.zeros(0, 3, dtype=torch.int64)
        if self.by_expert:
            for expert in self.local_experts(rank):
                rows = torch.cat([rows, rows_where(lambda ids, expert=expert: ids == expert)])
                rows = torch.cat([rows, torch.full((-len(rows) % self.options.get("align", 1), 3), -1)])
        else:
            rows = rows_where(lambda ids: (ids // self.per_rank == rank).any(1, keepdim=True))
        capacity = self.options.get("capacity", len(rows))
        kept = torch.cat([rows, torch.full((capacity, 3), -1)])[:capacity]
        return Origins(*kept.T, int((rows[capacity:, 0] >= 0).sum()), min(capacity, len(rows)))

    def gather(self, rank, matrices, fill=0):
        """Row `token` of each source's matrix, for each output row of `rank`."""
        origins = self.origins[rank]
        dtype = matrices[0].dtype
        matrices = [matrix.view(torch.uint8) if dtype.itemsize == 1 else matrix for matrix in matrices]
        rows = matrices[0].new_full((len(origins.source), matrices[0].shape[1]), fill)
        for source, matrix in enumerate(matrices):
            rows[origins.source == source] = matrix[origins.token[origins.source == source]]
        return rows.view(dtype) if dtype.itemsize == 1 else rows

    def ids_and_weights(self, rank):
        ids = self.gather(rank, [batch.ids for batch in self.batches], fill=-1)
        weights = self.gather(rank, [batch.weights for batch in self.batches])
        here = ids // self.per_rank == rank
        ids, weights = (ids % self.per_rank).where(here, -1), weights.where(here, 0)
        if self.by_expert:
            picked = (torch.arange(len(ids)), self.origins[rank].column)
            return ids[picked], weights[picked]
        columns = list(self.local_experts(rank)) if self.as_map else slice(None)
        return ids[:, columns], weights[:, columns]

    def outputs(self, rank):
        """What the rank's experts return, and a factor for each row."""
        random = torch.Generator().manual_seed(self.seed * 1000 + rank)
        rows, dtype = len(self.origins[rank].source), self.batches[0].x.dtype
        y = torch.randn(rows, self.hidden, generator=random).to(
            torch.bfloat16 if dtype.itemsize == 1 else dtype
        )
        return y, torch.randn(rows, generator=random)

    def combined(self, rank, weighted):
        total = torch.zeros(len(self.batches[rank.index].x), self.hidden)
        node_sum = torch.zeros_like(total)
        for holder, origins in enumerate(self.origins):
            y, factors = self.outputs(holder)
            partial = torch.zeros_like(total)
            for column in origins.column.unique():
                rows = (origins.source == rank.index) & (origins.column == column)
                factor = factors[rows, None] if weighted else torch.ones(1)
                partial[origins.token[rows]] = fma(factor, y[rows], partial[origins.token[rows]])
            node_sum += partial.to(y.dtype)
            if (holder + 1) % rank.per_node == 0 or holder + 1 == rank.size:
                total += node_sum.to(y.dtype)
                node_sum.zero_()
        return total.to(y.dtype)

    def arguments(self, rank, ids_dtype=torch.int64):
        batch = self.batches[rank.index]
        x = batch.x.to(rank.device, copy=True)
        routing = batch.ids >= 0 if self.as_map else batch.ids.to(ids_dtype)
        rows = x if batch.scales is None else (x, batch.scales.to(rank.device))
        return rows, routing.to(rank.device, copy=True), batch.weights.to(rank.device, copy=True)

    def check_dispatch(self, rank, got):
        origins = self.origins[rank.index]
        # Rows that capacity leaves unused are zeroed only while gradients are on.
        rows = slice(None if torch.is_grad_enabled() else origins.used)
        assert len(got.x) == len(origins.source)
        assert_bits(got.x[rows], self.gather(rank.index, [batch.x for batch in self.batches])[rows])
        if self.batches[0].scales is not None:
            assert_bits(
                got.scales[rows], self.gather(rank.index, [batch.scales for batch in self.batches])[rows]
            )
        ids, weights = self.ids_and_weights(rank.index)
        assert_bits(got.weights, weights)
        assert got.topk_idx is None if self.by_expert else torch.equal(got.topk_idx.cpu().long(), ids)
        assert got.counts.device == got.overflow.device == rank.device
        assert_bits(got.counts, ids[ids >= 0].bincount(minlength=len(self.local_experts(rank.index))).int())
        assert got.overflow.item() == origins.overflow

    def check_combine(self, rank, ex, route, weighted=True, direct=False):
        y, factors = (tensor.to(rank.device) for tensor in self.outputs(rank.index))
        if direct:
            y = ex.empty(y.shape, y.dtype).copy_(y)
        assert_bits(ex.combine(y, route, factors if weighted else None), self.combined(rank, weighted))

    def round_trip(self, rank, ex, **how):
        got = ex.dispatch(*self.arguments(rank), **self.options)
        self.check_dispatch(rank, got)
        self.check_combine(rank, ex, got.route, **how)
        ex.synchronize()
        return got
