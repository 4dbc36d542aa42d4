"""How the columns of X become coefficients."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import combinations, count
from typing import Any, Self

import numpy as np

from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._input.calendar import LABELS
from fastsgd._input.columns import BLANK, CATEGORY, DATE, DURATION, NUMBER, TEXT
from fastsgd._input.frames import Frame
from fastsgd._input.interactions import Interaction, NewPairs, check_count, check_entries, pair_keys
from fastsgd._input.levels import Levels
from fastsgd._input.matrix import assembled
from fastsgd._input.summary import ColumnSummary, Mean, Summaries
from fastsgd._input.terms import Blank, Date, Number, Run, Term
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix
from fastsgd._jit.threads import rows_in_cache


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns that a model was fitted on. Those of an array are all numbers, without terms.

    A fit gives the coefficients in the order of the columns, and then of the interactions.
    Those that later rows need come last, so a coefficient never changes its place.
    """

    n_columns: int
    names: list[str] | None = None  # of a frame's columns, as text
    has_text_names: bool = False  # Only then does scikit-learn know them.
    target_names: list[str] | None = None
    label_matrix: str | None = None  # "dense" or "sparse", as a multi-label y was given
    library: str | None = None  # of the frame
    terms: list[Any] = field(default_factory=list)  # a `Term` for each column of a frame
    pairs: Any = None  # the `stated_pairs`
    interactions: list[Interaction] = field(default_factory=list)
    n_places: int = 0  # those that the terms have taken

    @property
    def width(self) -> int:
        """The number of coefficients."""
        return self.n_places if self.terms else self.n_columns

    @cached_property
    def is_plain(self) -> bool:
        """Whether coefficient j is that of column j, a number."""
        return self.width == self.n_columns and all(
            term.kind == NUMBER and term.place == j for j, term in enumerate(self.terms)
        )

    @cached_property
    def takes_arrays(self) -> bool:
        """Whether an array with as many columns goes in as it is, and without a warning."""
        return self.is_plain and not self.has_text_names

    def extended(self, summaries: Summaries) -> Self:
        """Return the encoding that also serves these rows, but for the pairs that they hold."""
        free = count(self.n_places)
        terms = [
            (_first_term(term, seen, free) if term.kind == BLANK else term).extended(seen, free)
            for term, seen in zip(self.terms, summaries.columns, strict=True)
        ]
        return replace(self, terms=terms, n_places=next(free))

    def _all_interactions(self) -> list[Interaction]:
        """Return its own, and empty ones for pairs whose columns have only now shown their kind."""
        is_coded = [isinstance(term, Levels) for term in self.terms]
        pairs = self.pairs
        if pairs == "pairs":
            pairs = combinations(np.flatnonzero(is_coded).tolist(), 2)
        known = {term.columns: term for term in self.interactions}
        for j, k in pairs or ():
            if j == k and is_coded[j]:
                raise ValueError(
                    f"interactions pairs the categorical column {self.name_of(j)!r} with itself, "
                    "which adds nothing. Drop that pair."
                )
            if (j, k) not in known and BLANK not in (self.terms[j].kind, self.terms[k].kind):
                known[j, k] = Interaction((j, k), 2 - is_coded[j] - is_coded[k])
        return list(known.values())

    def name_of(self, column: int) -> str:
        return self.names[column] if self.names else str(column)

    def new_pairs(self, frame: Frame) -> NewPairs:
        interactions, found, width = self._all_interactions(), [], self.width
        check_entries(len(interactions), frame.n_rows)
        used = {j for term in interactions for j in term.columns}
        sides = {j: self.terms[j].entries(frame[j])[0] for j in used}
        for term in interactions:
            keys = pair_keys(frame, term.columns, [sides[j] for j in term.columns])[0]
            found.append(term.unknown(keys))
            check_count(width := width + len(found[-1]))
        return NewPairs(found)

    def with_pairs(self, new_pairs: NewPairs) -> Self:
        interactions, width = [], self.width
        for term, keys in zip(self._all_interactions(), new_pairs.keys, strict=True):
            interactions.append(term.extended(keys, width))
            check_count(width := width + len(keys))
        return replace(self, interactions=interactions, n_places=width)

    def matrix(self, frame: Frame) -> Matrix:
        """Return the rows of a frame, with a column for each coefficient."""
        terms = self.terms or [Number(NUMBER, j) for j in range(self.n_columns)]
        if self.is_plain and frame.table is not None:
            return _filled_table(frame, terms)
        frame.forget_table()  # It would be a second copy.
        check_entries(len(self.interactions), frame.n_rows)
        own = [term.entries(frame[j]) for j, term in enumerate(terms)]
        entries = [entry for some in own for entry in some]
        entries += [
            term.entry(frame, [own[j][0] for j in term.columns]) for term in self.interactions
        ]
        dates = (term for term in terms if term.kind == DATE)
        n_calendar = sum(int(np.sum(term.level_places >= 0)) for term in dates)
        return assembled(entries, (frame.n_rows, self.width), frame.in_place, n_calendar)

    def _runs(self) -> list[tuple[tuple[int, ...], Run]]:
        """Return all coefficients, each run with the columns that it comes from."""
        if not self.terms:
            return []
        runs = [((j,), run) for j, term in enumerate(self.terms) for run in term.runs()]
        return runs + [(term.columns, term.run()) for term in self.interactions]

    @cached_property
    def groups(self) -> Array:
        """The penalty group of each coefficient: 0 for plain numbers, else one for each run.

        They are numbered by their first coefficient, so more rows change no number.
        """
        groups = np.zeros(self.width, np.intp)
        own = [run.places for _, run in self._runs() if run.role not in ("number", "missing")]
        for group, places in enumerate(sorted(own, key=np.min), 1):
            groups[places] = group
        return groups

    @cached_property
    def is_level(self) -> Array:
        """Whether each coefficient is that of a column of zeros and ones which has no unit."""
        is_level = np.zeros(self.width, bool)
        for _, run in self._runs():
            is_level[run.places] = run.role in ("level", "calendar")
        return is_level

    @cached_property
    def number_columns(self) -> Array | None:
        """The places of the coefficients that belong to no level, or None if that is all."""
        terms = [term for term in self.terms if not isinstance(term, Levels)]
        runs = [run for term in terms for run in term.runs() if run.role != "calendar"]
        runs += [term.run() for term in self.interactions if term.n_numbers == 2]
        places = sorted(run.places[0] for run in runs)
        return np.array(places, np.intp) if self.terms and len(places) < self.width else None

    @property
    def coef_names(self) -> list[str]:
        names = np.empty(self.width, object)
        for j, term in enumerate(self.terms):
            labels = term.labels()
            names[list(labels)] = [self.name_of(j) + label for label in labels.values()]
        for interaction in self.interactions:
            names[interaction.places] = interaction.names(names)
        return names.tolist()

    def source_of(self, place: int) -> str:
        """Return the name of the column that a coefficient comes from."""
        own = (columns for columns, run in self._runs() if place in run.places)
        return ":".join(map(self.name_of, next(own)))

    def for_each_coefficient(self, values: Array) -> Array:
        """Spell out a value for each column of X. An interaction has the product of its two.

        True stands for a constraint on a column's slope or levels. It leaves the indicator of its
        gaps and its calendar levels free.
        """
        result = np.empty(self.width, values.dtype) if self.terms else values
        for columns, run in self._runs():
            is_free = values.dtype == bool and run.role in ("missing", "calendar")
            result[run.places] = not is_free and values[list(columns)].prod()
        return result

    def carried_over(self, coef: Array, old: Self) -> Array:
        """Return the coefficients of an earlier fit, moved to their places here. New ones are 0."""
        if not self.terms or old.names != self.names or np.shape(coef)[-1] != old.width:
            return coef
        known = dict(zip(old.coef_names, count()))
        places = np.array([known.get(name, -1) for name in self.coef_names])
        return np.where(places < 0, 0.0, np.asarray(coef)[..., places])

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {own.name: getattr(self, own.name) for own in fields(self)} | {
            "terms": [term.saved() for term in self.terms],
            "interactions": [term.saved() for term in self.interactions],
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        terms = [_RESTORERS[term["kind"]](term) for term in saved["terms"]]
        interactions = [Interaction(**term) for term in saved["interactions"]]
        return replace(cls(**saved), terms=terms, interactions=interactions)

    @classmethod
    def from_format_2(cls, old: dict[str, Any]) -> Self:
        """Read the attributes of an estimator that release 0.1 or 0.2 saved."""
        text_names, coding = old.get("feature_names_in_"), old.get("_coding", {})
        names = old.get("_X_columns", None if text_names is None else list(text_names))
        terms: list[Term] = []
        free = count()
        for j in range(len(names or ())):
            if levels := coding.get("levels", {}).get(j):
                places, is_renamed = dict(zip(levels, free, strict=False)), j in coding["renamed"]
                saved = {"kind": CATEGORY, "places": places, "is_renamed": is_renamed, "n_rows": 0}
                terms.append(Levels.restored(saved))
            else:
                terms.append(Number(NUMBER, next(free)))
        known = old["n_features_in_"], names, text_names is not None, old.get("_y_columns")
        return cls(*known, library=coding.get("library"), terms=terms, n_places=next(free))


@dataclass(frozen=True)
class SourceNames:
    """The `Block.names` of a frame whose columns are not its coefficients."""

    encoding: Encoding

    def __getitem__(self, place: int) -> str:
        return self.encoding.source_of(place)


_RESTORERS: dict[str, Any] = {
    BLANK: lambda saved: Blank(saved["missing"]),
    DATE: Date.restored,
    **dict.fromkeys((NUMBER, DURATION), Number.restored),
    **dict.fromkeys((TEXT, CATEGORY), Levels.restored),
}


def _first_term(blank: Blank, seen: ColumnSummary, free: Any) -> Term:
    """Return the term for a column's first values. It takes over the coefficient of the gaps."""
    if seen.kind == BLANK:
        return blank
    if seen.kind in (TEXT, CATEGORY):
        return Levels.first(seen.kind, blank.missing)
    if seen.cycles:
        origin, places = np.nan_to_num(seen.mean.value), np.full(len(LABELS), -1)
        return Date(next(free), float(origin), seen.zone, seen.cycles, places, blank.missing)
    # The rows that were learnt before this coefficient existed had a zero for it.
    fill = Mean() if blank.missing is None else Mean(0.0)
    return Number(seen.kind, next(free), fill, blank.missing)


def _filled_table(frame: Frame, terms: list[Number]) -> Array | ColumnMatrix:
    table: Any = frame.table
    fills = np.array([term.mean.value for term in terms])
    for j in np.flatnonzero(np.isnan(table[np.zeros(1, int)][0])).tolist():
        if frame[j].is_blank:
            terms[j].warn_of_blank(frame[j])
    if isinstance(table, ColumnMatrix):
        return table.with_fills(fills)
    step = rows_in_cache(table.shape[1])
    for start in range(0, len(table), step):
        if (gaps := np.isnan(table[start : start + step])).any():
            table = table.astype(np.float64, copy=False)
            np.copyto(table[start : start + step], fills, where=gaps)
    return table
