"""The encoding of a frame as a scikit-learn transformer, which skl2onnx can also convert."""

import unicodedata
from collections import defaultdict
from functools import partial
from operator import invert, itemgetter, methodcaller
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Binarizer, FunctionTransformer, OneHotEncoder, StandardScaler

from fastsgd._estimator.export_onnx import number_converter, onnx_spellings, text_converter
from fastsgd._input.columns import DATE, DURATION, NUMBER
from fastsgd._input.encoding import Encoding
from fastsgd._input.levels import LARGEST_EXACT, Levels
from fastsgd._input.text import GAP_SPELLINGS, loose_key

_GAP_MARK = float(np.finfo(np.float32).max)  # ONNX computes in float32.


def encoder(encoding: Encoding) -> tuple[ColumnTransformer, list[int]]:
    """Return a fitted transformer, and for each column that it makes, its place in ``coef_``."""
    _check(encoding)
    terms, steps, places = encoding.terms, [], []
    names = list(map(encoding.name_of, range(len(terms))))
    keys: Any = names if encoding.has_text_names else range(len(names))
    example = {name: [0.0] for name in names}
    if numbers := [j for j, term in enumerate(terms) if term.kind == NUMBER]:
        means = [terms[j].mean.value for j in numbers]
        parts = [StandardScaler(with_mean=False, with_std=False)]  # It only converts to floats.
        if not np.isnan(means).any():
            parts.append(SimpleImputer())
            example |= {names[j]: [mean] for j, mean in zip(numbers, means, strict=True)}
        steps.append(("numbers", make_pipeline(*parts), [keys[j] for j in numbers]))
        places += [terms[j].place for j in numbers]
    if gapped := [j for j in numbers if terms[j].missing is not None]:
        marker = SimpleImputer(strategy="constant", fill_value=_GAP_MARK)
        parts = [StandardScaler(with_mean=False, with_std=False), marker]
        parts.append(Binarizer(threshold=_GAP_MARK / 2))  # skl2onnx has no MissingIndicator.
        steps.append(("missing", make_pipeline(*parts), [keys[j] for j in gapped]))
        places += [terms[j].missing for j in gapped]
    coders = {}
    for j, term in enumerate(terms):
        groups = _readings(term, names[j]) if isinstance(term, Levels) else {}
        for prefix, (step, own_places) in groups.items():
            one_hot = _one_hot(list(own_places))
            coders[f"{prefix}_{j}"] = make_pipeline(step, one_hot)
            steps.append((f"{prefix}_{j}", one_hot, [keys[j]]))
            example[names[j]] = list(own_places)[:1]
            places += own_places.values()
    library: Any = encoding.library
    frame = nw.from_dict(example, backend=library).to_native()
    if keys is not names:  # Only pandas has names that are not text.
        frame.columns = keys
    transformer = ColumnTransformer(steps, sparse_threshold=1.0)
    transformer.set_output(transform="default").fit(frame)
    # Put in afterwards, because fit clones its steps, and a clone would forget how it reads.
    transformer.transformers_ = [
        (name, coders.get(name, fitted), columns)
        for name, fitted, columns in transformer.transformers_
    ]
    return transformer, places


def _check(encoding: Encoding) -> None:
    by_hand = "Make its columns by hand, as numbers or text, and fit again"
    for j, term in enumerate(encoding.terms):
        if term.kind in (DATE, DURATION):
            raise _refusal(encoding.name_of(j), f"holds {term.kind}", by_hand)
    for term in encoding.interactions:
        first, second = map(encoding.name_of, term.columns)
        raise _refusal(first, f"interacts with {second!r}", by_hand)


def _refusal(name: str, fault: str, cure: str) -> ValueError:
    return ValueError(
        f"Column {name!r} {fault}, which scikit-learn's transformers would not read as the model "
        f"does. {cure}; or deploy the model as a pickle."
    )


def _readings(term: Levels, name: str) -> dict[str, tuple[Any, dict[Any, int]]]:
    """Return steps that read the column, each with the place of every value that it may give."""
    known = term.places()
    levels = [level for level in known if level is not None]
    if term.is_renamed or any(type(n) is int and abs(n) > LARGEST_EXACT for n in levels):
        fault = "has levels that are neither text nor numbers that a float holds"
        raise _refusal(name, fault, "Convert the column to text and fit again")
    if levels and not any(type(level) is str for level in levels):
        numbers = {float(spelt(n)): known[n] for spelt in (loose_key, float) for n in levels}
        gap = {np.nan: known[None]} if None in known else {}
        step = _step(_cells(methodcaller("cast", nw.Float64)))
        return {"levels": (step, dict(sorted(numbers.items())) | gap)}
    by_fold: dict[str, dict[str, int]] = defaultdict(dict)
    for text, place in _spellings(term, name).items():
        by_fold[unicodedata.normalize("NFKC", text).casefold()][text] = place
    caseless: dict[str, int] = {}
    exact: dict[str, int] = {}  # Levels that differ only in case, and gaps: "none" is not "None".
    for folded, texts in by_fold.items():
        place, *rivals = set(texts.values())
        if rivals or place == known.get(None):
            exact |= texts
        else:
            caseless |= dict.fromkeys([*texts, folded, *onnx_spellings(texts)], place)
    groups = ("levels", True, caseless), ("exact_levels", False, exact)
    return {prefix: (_text_step(folds), places) for prefix, folds, places in groups if places}


def _one_hot(values: list[Any]) -> OneHotEncoder:
    categories = np.array(values, object if isinstance(values[0], str) else float)
    one_hot = OneHotEncoder(categories=[categories], handle_unknown="ignore")
    if categories.dtype == float:
        one_hot.onnx_converter = number_converter(categories)
    return one_hot.set_output(transform="default").fit(categories[:1, None])


def _step(reading: Any) -> FunctionTransformer:
    """skl2onnx refuses a step with a `func`. One without, it converts to the identity."""
    step = FunctionTransformer(feature_names_out="one-to-one")
    step.transform = reading.set_output(transform="default").transform
    return step


def _spellings(term: Levels, name: str) -> dict[str, int]:
    """Return the place for each text that the levels, or their values as numbers, are cast to."""
    values = [*term.places(), None, *sorted(GAP_SPELLINGS)]
    keys = list(map(loose_key, values))
    numbers = [key for key in keys if type(key) in (int, bool, float)]
    numbers += [int(key) for key in keys if type(key) is float and key.is_integer()]
    places: dict[str, int] = {}
    for value in (*values, *numbers, False, True, 0, 1, *map(float, numbers)):
        try:
            place = term.place_of(value, name)
        except ValueError:  # The model refuses this value, so there is nothing to agree with.
            continue
        if place >= 0:
            places.setdefault("" if value is None else str(value), place)
    return places


def _chain(*steps: Any) -> Any:
    """Return a pipeline. Its functions are those of libraries, so that it needs no fastsgd."""
    return make_pipeline(*(FunctionTransformer(s) if callable(s) else s for s in steps))


def _cells(*series_methods: Any) -> Any:
    """Return the pipeline from a frame of one column, in any library, to an array of one."""
    as_series = nw.from_native, itemgetter((slice(None), 0))
    return _chain(*as_series, *series_methods, methodcaller("to_numpy"), itemgetter(np.s_[:, None]))


def _text_step(folds_case: bool) -> FunctionTransformer:
    # Gaps become empty: text times False. pandas 2 would cast them to "None" or "nan".
    text = _cells(methodcaller("cast", nw.String), methodcaller("fill_null", ""))
    is_present = _cells(methodcaller("is_null"), invert)
    both = make_union(_chain(text, partial(np.asarray, dtype=object)), is_present)
    changes: list[Any] = [str.strip, partial(unicodedata.normalize, "NFC")]
    if folds_case:
        changes += [partial(unicodedata.normalize, "NFKC"), str.casefold]
    each_cell = (partial(map, change) for change in changes)
    as_column = partial(np.fromiter, dtype=object), itemgetter(np.s_[:, None])
    step = _step(_chain(both, partial(np.prod, axis=1), *each_cell, *as_column))
    step.onnx_converter = text_converter(folds_case)
    return step
