"""The demonstration, ``python -m fastsgd``: a line through 20 houses, then a race."""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count
from numba.core import event
from threadpoolctl import threadpool_limits

from fastsgd._jit.compilation import Array
from fastsgd.datasets import load_houses
from fastsgd.regressor import SGDRegressor
from fastsgd.schedules import Schedule

_N_ROWS, _N_COLUMNS, _N_FACTORS = 200_000, 50, 5
_BATCH_SIZE = 16
_EXCESS = 1e-3
_BUDGETS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384  # Epochs


class _Finish(NamedTuple):
    epochs: int
    seconds: float
    excess: float


class _Race:
    """Least squares on correlated columns, standardised so that textbook descent can cope."""

    def __init__(self, n_rows: int) -> None:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((n_rows, _N_COLUMNS))
        X += rng.standard_normal((n_rows, _N_FACTORS)) @ rng.normal(size=(_N_FACTORS, _N_COLUMNS))
        self.X = X = (X - X.mean(axis=0)) / X.std(axis=0)
        self.y = X @ rng.normal(0, _N_COLUMNS**-0.5, _N_COLUMNS) + rng.standard_normal(n_rows)
        hessian = X.T @ X / n_rows
        self.curvatures = np.linalg.eigvalsh(hessian)
        self._optimum = self._loss(np.linalg.solve(hessian, self.y @ X / n_rows), self.y.mean())

    def _loss(self, coef: Array, intercept: Any) -> float:
        return float(np.mean((self.X @ coef + intercept - self.y) ** 2))

    def falling_rate(self, batch_size: int) -> Schedule:
        """Start at a safe rate, and end as 1 / (least curvature * step), as the theory advises."""
        least, most = self.curvatures[0], self.curvatures[-1]
        first = 0.5 / (most + self.curvatures.sum() / batch_size)
        return lambda step: first / (1 + first * least * step)

    def entrants(self, n_threads: int) -> dict[str, dict[str, Any]]:
        best_step = 2 / (self.curvatures[0] + self.curvatures[-1])
        return {
            "per-sample": {"learning_rate": self.falling_rate(1)},
            f"minibatch of {_BATCH_SIZE}": {
                "learning_rate": self.falling_rate(_BATCH_SIZE),
                "batch_size": _BATCH_SIZE,
            },
            f"parallel, n_jobs={n_threads}": {
                "learning_rate": self.falling_rate(1),
                "n_jobs": n_threads,
            },
            "automatic": {},
            "full-batch": {"learning_rate": "constant", "eta0": best_step, "batch_size": None},
        }

    def run(self, options: dict[str, Any]) -> _Finish:
        """Time the automatic solver's whole fit, or the shortest textbook run that gets there."""
        if "learning_rate" not in options:
            self._fit(tol=_EXCESS)  # Compiles.
            return self._fit(tol=_EXCESS)
        self._fit(tol=None, max_iter=1, **options)
        for epochs in _BUDGETS:
            finish = self._fit(tol=None, max_iter=epochs, **options)
            if finish.excess <= _EXCESS:
                break
        return finish

    def _fit(self, **options: Any) -> _Finish:
        started = time.perf_counter()
        model = SGDRegressor(penalty=None, random_state=0, **options).fit(self.X, self.y)
        seconds = time.perf_counter() - started
        excess = self._loss(model.coef_, model.intercept_) / self._optimum - 1
        return _Finish(model.n_iter_, seconds, max(excess, 0.0))


def _show_houses() -> None:
    size, price = load_houses()
    model = SGDRegressor(penalty=None, tol=1e-14, random_state=0).fit(size, price)
    lines: dict[str, Any] = {
        "fastsgd": (model.coef_[0], model.intercept_[0]),
        "closed form": np.polyfit(size[:, 0], price, 1),
    }
    print("The price of 20 houses, on their size in square feet")
    print("(the Houses table of the R package Stat2Data, by Cannon et al.)\n")
    for name, (slope, intercept) in lines.items():
        print(f"  {name:<12} price = {slope:.6f} * size + {intercept:.3f}")


def _show_race(n_rows: int) -> None:
    race = _Race(n_rows)
    print(
        f"\nA race on {n_rows:,} generated rows of {_N_COLUMNS} correlated, standardised columns,"
    )
    print(f"to an excess of {_EXCESS:g} (the loss over the exact least-squares loss, minus 1)\n")
    print(f"  {'descent':<20}{'epochs':>8}{'seconds':>10}{'excess':>10}")
    finishes = {}
    for name, options in race.entrants(min(cpu_count(), 4)).items():
        epochs, seconds, excess = finishes[name] = race.run(options)
        short = "" if excess <= _EXCESS else "  not there yet"
        print(f"  {name:<20}{epochs:>8}{seconds:>10.3f}{excess:>10.1e}{short}", flush=True)
    _show_leads(finishes)
    print(
        "\nThe automatic solver picks its method and its steps, and stops by itself. The others are"
        "\ngiven rates from the exact curvature (full-batch descent, the optimal fixed step) and"
        "\nare stopped once they get there. Times are of a whole fit, without compilation."
    )


def _show_leads(finishes: dict[str, _Finish]) -> None:
    baseline = finishes["full-batch"]
    bound = "" if baseline.excess <= _EXCESS else "over "
    print("\nThe lead over full-batch gradient descent (its time over theirs)\n")
    for name, finish in finishes.items():
        if finish is not baseline and finish.excess <= _EXCESS:
            print(f"  {name:<20}{bound}{baseline.seconds / finish.seconds:.1f} times")


class _CompilationNotice(event.Listener):
    """Says why the first run is slow. Code that is loaded from the cache raises no event."""

    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            print("Compiling, for some seconds at a time. Later runs use the cache.\n", flush=True)
        self.said = True

    def on_end(self, _: Any) -> None:
        pass


def main(n_rows: int = _N_ROWS) -> None:
    # BLAS only scores the fits here. Its idle threads would spin on the parallel run's cores.
    with event.install_listener("numba:compile", _CompilationNotice()), threadpool_limits(1):
        _show_houses()
        _show_race(n_rows)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m fastsgd", description=__doc__).parse_args()
    main()
