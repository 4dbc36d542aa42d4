"""How one read of X serves all outputs.

The solver of each problem is a coroutine, written as if it were alone. Whenever it needs
the data it yields a request. `run` lets all of them get that far, answers their requests
in one pass, and resumes them. A problem that has converged simply stops asking.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from fastsgd._design.design import RowSet
from fastsgd._design.sources import Source
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.threads import map_in_threads

Result = TypeVar("Result")
Task: TypeAlias = Generator["Request | Job | None", Any, Result]  # None waits for the others.

# A slice of a shared pass holds this many margins and factors, and so many entries of X that
# the second product with them still finds them in the cache.
_SLICE_VALUES, _SLICE_ENTRIES = 1 << 19, 1 << 20
_LEAST_SLICE_ROWS = 1024  # With fewer, the Python for each request would grow with their number.


class Minibatch(NamedTuple):
    """Rows in memory. Requests with the same key are for the same rows."""

    key: Hashable
    rows: Array


@dataclass(frozen=True)
class Answer:
    totals: Any
    sums: Array  # factors @ X; those with X squared come last

    def __add__(self, other: Self) -> "Answer":
        return Answer(self.totals + other.totals, self.sums + other.sums)


class Request:
    """Work of the form: multiply X by some vectors, then its transpose by factors made of that."""

    vectors: Array
    n_linear = n_squared = 0  # How many factors multiply X, and how many its square.
    batch: Minibatch | None = None

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Any, list[Array]]:
        """Return totals that can be summed, and the factors, for a slice of the rows."""
        raise NotImplementedError

    def answer_alone(self, table: Table) -> Answer:
        """Override this where a fused kernel can read X once instead of twice."""
        return _share_pass(table, [self])[0]


class Job(NamedTuple):
    """Work that shares the read of a block, but no arithmetic. Its results must add up."""

    function: Callable[[Table], Any]


class Each(list):
    """Results that add up one by one."""

    def __add__(self, other: list) -> "Each":
        return Each(mine + theirs for mine, theirs in zip(self, other, strict=True))


def run(source: Source, tasks: Iterable[Task[Result]]) -> list[Result]:
    """Run the tasks to their ends, with one pass for each round of their requests."""
    running = dict(enumerate(tasks))
    results: list[Any] = [None] * len(running)
    asked: dict[int, Any] = {}
    answers: dict[int, Any] = dict.fromkeys(running)
    while answers:
        for k in list(answers):
            try:
                asked[k] = running[k].send(answers.pop(k))
            except StopIteration as end:
                results[k] = end.value
        answers = {k: None for k, request in asked.items() if request is None}
        if served := _next_round({k: request for k, request in asked.items() if request}):
            answers.update(
                zip(served, source.total(_serve, [asked[k] for k in served]), strict=True)
            )
        asked = {k: request for k, request in asked.items() if k not in answers}
    return results


def _next_round(asked: dict[int, Any]) -> list[int]:
    """Minibatches go first, so that requests for whole passes pile up and share one."""
    keys = {k: getattr(request, "batch", None) for k, request in asked.items()}
    first = next((batch.key for batch in keys.values() if batch), None)
    return [k for k, batch in keys.items() if (batch.key if batch else None) == first]


def _serve(table: Table, requests: list[Request | Job]) -> Each:
    shared = [request for request in requests if isinstance(request, Request)]
    jobs = [request for request in requests if isinstance(request, Job)]
    answers = iter(
        [shared[0].answer_alone(table)] if len(shared) == 1 else _share_pass(table, shared)
    )
    results = iter(_run_jobs(table, jobs))
    return Each(next(results if isinstance(request, Job) else answers) for request in requests)


def _run_jobs(table: Table, jobs: list[Job]) -> list[Any]:
    """Give each thread whole jobs if there are enough; else each job gets all threads."""
    if not 1 < table.n_threads <= len(jobs):
        return [job.function(table) for job in jobs]
    alone, results, waiting = table.on_one_thread(), [None] * len(jobs), enumerate(jobs)

    def work(_: int) -> None:
        with np.errstate(all="ignore"):
            for k, job in waiting:
                results[k] = job.function(alone)

    map_in_threads(work, range(table.n_threads))
    return results


class _Layout:
    """Where each request's rows lie among all vectors, and among all factors: linear ones first."""

    def __init__(self, requests: list[Request]) -> None:
        n_linear = [request.n_linear for request in requests]
        factors = _ranges(n_linear + [request.n_squared for request in requests])
        self.vectors = _ranges([len(request.vectors) for request in requests])
        self.linear, self.squared = factors[: len(requests)], factors[len(requests) :]
        self.n_vectors, self.n_factors = self.vectors[-1].stop, factors[-1].stop
        self.n_linear = sum(n_linear)

    def place(self, k: int, parts: list[Array], factors: Array) -> None:
        """Write request k's factors. If it has any for X squared, they are its last part."""
        if self.squared[k].stop > self.squared[k].start:
            *parts, factors[self.squared[k]] = parts
        if parts:
            np.concatenate(parts, out=factors[self.linear[k]])

    def sums_of(self, k: int, sums: Array) -> Array:
        return np.concatenate([sums[self.linear[k]], sums[self.squared[k]]])


def _share_pass(table: Table, requests: list[Request]) -> list[Answer]:
    """For each slice of the rows: one product with all vectors, and one with all factors."""
    if not requests:
        return []
    design, batch, layout = table.design, requests[0].batch, _Layout(requests)
    multiply = design.multiplier(np.concatenate([request.vectors for request in requests]))

    def read(slices: Iterator[RowSet]) -> Answer:
        sums = design.column_sums(layout.n_factors, layout.n_linear)
        totals = Each([0.0] * len(requests))
        for rows in slices:
            products = multiply(rows)
            factors = np.empty((layout.n_factors, products.shape[1]))
            for k, request in enumerate(requests):
                total, parts = request.respond(table, rows, products[layout.vectors[k]])
                totals[k] = totals[k] + total
                layout.place(k, parts, factors)
            if layout.n_factors:
                sums.add(rows, factors)
        return Answer(totals, sums.total())

    row_values = layout.n_vectors + layout.n_factors
    most_rows = max(_SLICE_VALUES / (row_values + 8), _LEAST_SLICE_ROWS)
    most_rows = min(most_rows, _SLICE_ENTRIES / design.row_entries)
    whole = table.total(read, batch and batch.rows, int(most_rows) + 1, 1 + row_values / 8)
    return [Answer(total, layout.sums_of(k, whole.sums)) for k, total in enumerate(whole.totals)]


def _ranges(lengths: list[int]) -> list[slice]:
    ends = np.cumsum(lengths).tolist()
    return [slice(end - length, end) for end, length in zip(ends, lengths, strict=True)]
