"""Dispatch and combine for all ranks at once, in plain torch on the CPU, and a round trip checked by it."""

from dataclasses import dataclass

import torch

import formats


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


def add_sum(total, part, dtype, quantize):
    """Adds a rank's or a node's sum as it travels: rounded to the row type, and perhaps quantised."""
    if quantize is None:
        return total + part.to(dtype)
    data, scales = formats.quantize(part.to(dtype), quantize)
    return fma(scales.repeat_interleave(128, 1)[:, : data.shape[1]], data.float(), total)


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
    defined: torch.Tensor  # Tokens and padding, as against what the capacity leaves unused.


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
        self.by_expert = options.get("layout") != "rank"
        self.masked = options.get("layout") == "masked"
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
        self.place()

    def place(self):
        """Works out where the rows go. Call it again after changing the batches' ids."""
        self.origins = [self._origins(rank) for rank in range(len(self.batches))]
        # Only where rows are lost, so that the other jobs show that no error comes without cause.
        self.options.pop("drop", None)
        if any(origins.overflow for origins in self.origins):
            self.options["drop"] = True

    def local_experts(self, rank):
        return range(self.experts)[rank * self.per_rank : (rank + 1) * self.per_rank]

    def _origins(self, rank):
        def rows_where(test):
            parts = [test(batch.ids).nonzero() for batch in self.batches]
            return torch.cat(
                [torch.nn.functional.pad(part, (1, 0), value=source) for source, part in enumerate(parts)]
            )

        def blank(count):
            return torch.full((count, 3), -1)

        if self.by_expert:
            parts = [
                rows_where(lambda ids, expert=expert: ids == expert) for expert in self.local_experts(rank)
            ]
            parts = [torch.cat([rows, blank(-len(rows) % self.options.get("align", 1))]) for rows in parts]
        else:
            parts = [rows_where(lambda ids: (ids // self.per_rank == rank).any(1, keepdim=True))]
        kept, defined, overflow = [blank(0)], [torch.zeros(0, dtype=torch.bool)], 0
        for rows in parts if self.masked else [torch.cat([blank(0), *parts])]:
            capacity = self.options.get("capacity", len(rows))
            kept.append(torch.cat([rows, blank(capacity)])[:capacity])
            defined.append(torch.arange(capacity) < len(rows))
            overflow += int((rows[capacity:, 0] >= 0).sum())
        return Origins(*torch.cat(kept).T, overflow, torch.cat(defined))

    def rows_shape(self, rank):
        if self.masked:
            return len(self.local_experts(rank)), self.options["capacity"]
        return (len(self.origins[rank].source),)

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

    def combine_arguments(self, rank):
        """`outputs` on the rank's device, in the layout's shape."""
        shape = self.rows_shape(rank.index)
        return [tensor.unflatten(0, shape).to(rank.device) for tensor in self.outputs(rank.index)]

    def combined(self, rank, weighted, quantize=None):
        total = torch.zeros(len(self.batches[rank.index].x), self.hidden)
        node_sum = torch.zeros_like(total)
        for holder, origins in enumerate(self.origins):
            y, factors = self.outputs(holder)
            partial = torch.zeros_like(total)
            for column in origins.column.unique():
                rows = (origins.source == rank.index) & (origins.column == column)
                factor = factors[rows, None] if weighted else torch.ones(1)
                partial[origins.token[rows]] = fma(factor, y[rows], partial[origins.token[rows]])
            node_sum = add_sum(node_sum, partial, y.dtype, quantize)
            if (holder + 1) % rank.per_node == 0 or holder + 1 == rank.size:
                # The sum of the only node does not travel.
                total = add_sum(total, node_sum, y.dtype, quantize if rank.per_node < rank.size else None)
                node_sum.zero_()
        return total.to(y.dtype) + 0  # No sum is -0.

    def arguments(self, rank, ids_dtype=torch.int64):
        batch = self.batches[rank.index]
        x = batch.x.to(rank.device, copy=True)
        routing = batch.ids >= 0 if self.as_map else batch.ids.to(ids_dtype)
        rows = x if batch.scales is None else (x, batch.scales.to(rank.device))
        return rows, routing.to(rank.device, copy=True), batch.weights.to(rank.device, copy=True)

    def _as_sent(self, batch):
        if "quantize" not in self.options:
            return batch.x, batch.scales
        how = {name: self.options[name] for name in ("global_scale", "scale_layout") if name in self.options}
        return formats.quantize(batch.x, self.options["quantize"], **how)

    def check_dispatch(self, rank, got):
        origins = self.origins[rank.index]
        # Rows that capacity leaves unused are zeroed only while gradients are on.
        rows = origins.defined | torch.is_grad_enabled()
        shape = self.rows_shape(rank.index)
        data, scales = zip(*map(self._as_sent, self.batches), strict=True)
        assert (got.x.shape[:-1], got.x.dtype) == (shape, data[0].dtype)
        assert_bits(
            formats.as_bytes(got.x.flatten(0, -2))[rows],
            formats.as_bytes(self.gather(rank.index, data))[rows],
        )
        if scales[0] is None:
            assert got.scales is None
        else:
            padding = formats.one(scales[0].dtype) if "quantize" in self.options else 0
            want = self.gather(rank.index, scales, padding)
            stored = formats.read_scales(got.scales, self.options.get("scale_layout", "row"), shape, want)
            assert_bits(stored[rows], formats.as_bytes(want)[rows])
        ids, weights = self.ids_and_weights(rank.index)
        assert_bits(got.weights, weights.unflatten(0, shape))
        assert got.topk_idx is None if self.by_expert else torch.equal(got.topk_idx.cpu().long(), ids)
        assert got.counts.device == got.overflow.device == rank.device
        assert_bits(got.counts, ids[ids >= 0].bincount(minlength=len(self.local_experts(rank.index))).int())
        assert got.overflow.item() == origins.overflow

    def check_combine(self, rank, ex, route, weighted=True, direct=False, **options):
        y, factors = self.combine_arguments(rank)
        if direct:
            y = ex.empty(y.shape, y.dtype).copy_(y)
        assert_bits(
            ex.combine(y, route, factors if weighted else None, **options),
            self.combined(rank, weighted, options.get("quantize")),
        )

    def round_trip(self, rank, ex, **how):
        got = ex.dispatch(*self.arguments(rank), **self.options)
        self.check_dispatch(rank, got)
        self.check_combine(rank, ex, got.route, **how)
        ex.synchronize()
        return got
