"""The encoding of a frame as a scikit-learn transformer, which skl2onnx can also convert."""

from functools import partial
from operator import invert, itemgetter, methodcaller
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Binarizer, FunctionTransformer, OneHotEncoder, StandardScaler

from fastsgd._input.columns import BLANK, DATE, DURATION, NUMBER
from fastsgd._input.encoding import Encoding
from fastsgd._input.levels import Levels
from fastsgd._input.text import GAP_SPELLINGS, loose_key

_GAP_MARK = float(np.finfo(np.float32).max)  # ONNX computes in float32.


def encoder(encoding: Encoding) -> tuple[ColumnTransformer, list[int]]:
    """Return a fitted transformer, and for each column that it makes, its place in ``coef_``."""
    _check(encoding)
    terms: list[Any] = [
        Levels.first(BLANK, t.missing) if t.kind == BLANK else t for t in encoding.terms
    ]
    steps, places = [], []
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
        if isinstance(term, Levels):
            coders[f"levels_{j}"], own_places = _level_encoder(term, names[j])
            one_hot = coders[f"levels_{j}"][-1]
            steps.append((f"levels_{j}", one_hot, [keys[j]]))
            example[names[j]] = one_hot.categories_[0][:1].tolist()
            places += own_places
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


def _level_encoder(term: Levels, name: str) -> tuple[Any, list[int]]:
    """Each spelling of a level is a category, and gets that level's coefficient."""
    known = term.places()
    levels = [level for level in known if level is not None]
    if term.is_renamed or any(type(level) is int and abs(level) > 1 << 53 for level in levels):
        fault = "has levels that are neither text nor numbers that a float holds"
        raise _refusal(name, fault, "Convert the column to text and fit again")
    places: dict[Any, int]
    if levels and not any(type(level) is str for level in levels):
        places = {float(level): known[level] for level in sorted(levels)}
        places |= {np.nan: known[None]} if None in known else {}
        reading, categories = _cells(methodcaller("cast", nw.Float64)), np.array(list(places))
    else:
        places, reading = _spellings(term, name), _stripped_text()
        folded = {text.lower(): place for text, place in places.items()}
        if all(folded[text.lower()] == place for text, place in places.items()):
            places, reading = places | folded, _chain(reading, np.strings.lower)
        categories = np.array(list(places), object)
    one_hot = OneHotEncoder(categories=[categories], handle_unknown="ignore")
    one_hot.set_output(transform="default").fit(categories[:1, None])
    # skl2onnx refuses a step with a `func`. Its inputs are typed tensors that need no reading,
    # so it is shown a step without one, which it converts to the identity.
    step = FunctionTransformer(feature_names_out="one-to-one")
    step.transform = reading.set_output(transform="default").transform
    return make_pipeline(step, one_hot), list(places.values())


def _spellings(term: Levels, name: str) -> dict[str, int]:
    """Return the place for each text that the levels, or their values as numbers, are cast to."""
    values = [*term.places(), None, *sorted(GAP_SPELLINGS)]
    numbers = [key for key in map(loose_key, values) if type(key) in (int, bool)]
    places: dict[str, int] = {}
    for value in (*values, *numbers, *map(float, numbers)):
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


def _stripped_text() -> Any:
    """Gaps become empty: text times False. pandas 2 would cast them to "None" or "nan"."""
    text = _cells(methodcaller("cast", nw.String), methodcaller("fill_null", ""))
    is_present = _cells(methodcaller("is_null"), invert)
    both = make_union(_chain(text, partial(np.asarray, dtype=object)), is_present)
    product = partial(np.prod, axis=1, keepdims=True)
    return _chain(both, product, partial(np.asarray, dtype=str), np.strings.strip)
