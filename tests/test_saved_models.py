import pickle
import pickletools
from pathlib import Path

import joblib
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_models.make import examples, margins
from support import run_python

from fastsgd import SGDRegressor
from fastsgd._base import FORMAT_VERSION

FIXTURES = sorted(Path(__file__).parent.glob("saved_models/*.pickle"))


def test_this_format_has_fixtures():
    assert any(path.name.startswith(f"format_{FORMAT_VERSION}_") for path in FIXTURES)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_models_predict_and_resume(path):
    saved, X, y, before, after = pickle.loads(path.read_bytes())
    model = pickle.loads(saved)
    assert_allclose(margins(model, X), before, rtol=1e-10)
    assert_allclose(margins(model.partial_fit(X, y), X), after, rtol=1e-7)


def test_a_newer_format_is_refused():
    state = SGDRegressor().__getstate__() | {"_format_version": FORMAT_VERSION + 1}
    with pytest.raises(ValueError, match="Upgrade fastsgd"):
        SGDRegressor().__setstate__(state)


def test_pickles_hold_plain_data_and_public_classes():
    public = {"fastsgd.regressor", "fastsgd.classifier", "fastsgd.schedules", "fastsgd.losses"}
    for _, model, _, _ in examples():
        words = {str(word) for _, word, _ in pickletools.genops(pickle.dumps(model))}
        assert {word for word in words if word.startswith(("fastsgd", "numba"))} <= public


def test_another_process_resumes_to_the_same_bits(tmp_path):
    path, cases = tmp_path / "models.pickle", [case[1:] for case in examples()]
    path.write_bytes(pickle.dumps(cases))
    code = """
        import pathlib, pickle, sys
        path = pathlib.Path(sys.argv[1])
        cases = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps([model.partial_fit(X, y).coef_ for model, X, y in cases]))
    """
    run_python(code, path)
    for coef, (model, X, y) in zip(pickle.loads(path.read_bytes()), cases, strict=True):
        assert_array_equal(coef, model.partial_fit(X, y).coef_)


def test_memory_mapped_models_predict_and_resume(tmp_path):
    for name, model, X, y in examples():
        joblib.dump(model, tmp_path / name)
        loaded = joblib.load(tmp_path / name, mmap_mode="r")
        assert_allclose(margins(loaded, X), margins(model, X), rtol=1e-12)
        assert_array_equal(loaded.partial_fit(X, y).coef_, model.partial_fit(X, y).coef_)
