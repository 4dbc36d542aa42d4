"""Vowpal Wabbit on its own binary cache. Writing and parsing its text format is not timed.

It always reads on a second thread, so it gets one more than the other entrants. It runs
without a penalty: with adaptive rates its --l2 minimises another objective, and ends
much further from this one's optimum.
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import scipy.sparse as sp

from benchmarks.support.objective import Array, Problem

_LOSSES = {"squared_error": "squared", "log_loss": "logistic", "poisson": "poisson"}
_CONSTANT = 11650396  # The index of its intercept, before masking.
_BITS = 18  # Numbers as feature names are their own hashes, so nothing collides below this.
_BLOCK_ENTRIES = 1 << 21
_RATE = 0.25  # Over several passes this ends nearer the optimum than its default of 0.5.


def prepare(problem: Problem, threads: int) -> Callable[[int], Any]:
    folder = Path(mkdtemp())  # Inside the folder that the heat removes.
    text, cache = folder / "rows.txt", folder / "rows.cache"
    with text.open("wb") as file:
        file.writelines(_lines(problem))
    common = ["--quiet", "--holdout_off", "-b", str(_BITS), "--cache_file", str(cache)]
    _run([*common, "--data", str(text), "--noop"]).finish()
    text.unlink()
    options = [*common, f"--loss_function={_LOSSES[problem.loss]}", f"--learning_rate={_RATE}"]
    options += ["--min_prediction=-1e9", "--max_prediction=1e9"]  # It would clip to the labels.
    return lambda passes: partial(_model, _run([*options, f"--passes={passes}"]), problem)


def _run(arguments: list[str]) -> Any:
    from vowpalwabbit import Workspace

    workspace = Workspace(arg_list=arguments)
    if not workspace.parser_ran:
        workspace.run_parser()
    return workspace


def _model(workspace: Any, problem: Problem) -> Array:
    indices = [*range(problem.X.shape[1]), _CONSTANT % (1 << _BITS)]
    model = np.array([workspace.get_weight(index) for index in indices])
    workspace.finish()
    return model


def _lines(problem: Problem) -> Iterator[bytes]:
    """Yield "label | index:value ...". Formatting 10^8 numbers in Python would take minutes."""
    import polars as pl

    n_rows = _BLOCK_ENTRIES * len(problem.y) // problem.X.size + 1
    for first in range(0, len(problem.y), n_rows):
        block, buffer = sp.csr_matrix(problem.X[first : first + n_rows]), io.BytesIO()
        entries = pl.DataFrame({"index": block.indices, "value": block.data.astype(np.float32)})
        entries.write_csv(buffer, include_header=False, separator=":", line_terminator=" ")
        text = buffer.getvalue()
        starts = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" ")) + 1)
        spans = pairwise(starts[block.indptr].tolist())
        for target, (start, stop) in zip(problem.y[first : first + n_rows], spans, strict=True):
            yield b"%.9g | %b\n" % (target, text[start:stop])
