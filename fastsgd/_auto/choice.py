"""The loss and the penalty of each output. docs/choosing-alpha.md gives the rules."""

import numpy as np

from fastsgd._auto import classification, evidence, regression, spreads
from fastsgd._auto.columns import Columns
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd.losses import Loss


def chosen_problems(
    dataset: Dataset,
    problem: Problem,
    auto: Auto,
    groups: Array,
    is_level: Array,
    is_classifier: bool,
) -> list[Problem]:
    """Return a problem for each output, with what ``auto`` leaves open chosen from the data."""
    mix, is_tall = problem.penalty, evidence.is_tall(dataset.targets.effective_rows, groups)
    unpenalised = is_tall and not (is_classifier or mix.has_l1)
    if not auto.epsilon and (not auto.alpha or (unpenalised and not dataset.may_have_constants)):
        return [problem._replace(penalty=Penalty()) if auto.alpha else problem] * dataset.n_outputs

    spread = spreads.of_columns(dataset)
    columns = Columns.of(dataset, spread, groups, is_level, problem.fit_intercept)
    kept = dataset.kept(np.arange(dataset.n_features))
    distinct: dict[tuple[Loss, bytes], Problem] = {}  # Outputs with one problem share their work.

    def of_all_columns(values: Array, power: int) -> Array:
        """An empty column gets a typical strength, and a constant one enough to keep it at zero."""
        typical = values.mean() if len(values) else 1.0
        strengths = np.full(dataset.n_features, typical)
        strengths[kept] = np.where(spread.share > 0, np.abs(spread.mean) ** power, typical)
        strengths[kept[columns.places]] = values
        return strengths

    def as_problem(loss: Loss, strengths: Array) -> Problem:
        if not auto.alpha:
            return problem._replace(loss=loss)
        l1 = mix.l1 and mix.l1 * of_all_columns(strengths[0], 1)
        l2 = mix.l2 and mix.l2 * of_all_columns(strengths[1] * (not unpenalised), 2)
        own = Problem(loss, Penalty(l1, l2), problem.fit_intercept)
        return distinct.setdefault((loss, np.append(l1, l2).tobytes()), own)

    if is_classifier:
        strengths = classification.for_all_classes(dataset, problem, columns, spread)
        return [as_problem(problem.loss, strengths)] * dataset.n_outputs
    chosen = regression.for_each_output(dataset, problem, columns, auto.epsilon)
    return [as_problem(*choice) for choice in chosen]
