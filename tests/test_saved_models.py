import pickle
import pickletools
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_models.make import examples, go_on, load, margins
from support import assert_optimal, chunks, one_hot_table, plain_table, run_python

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._estimator.pickling import FORMAT_VERSION

FIXTURES = sorted(Path(__file__).parent.glob("saved_models/*.pickle"))
# Since these were saved, FTRL was replaced, and a Newton step's prior was given a limit.
CHANGED_METHOD = (
    "format_1_loss_object",
    "format_1_mid_stream_wide",
    "format_1_multiclass_fit_wide",
    "format_1_multiclass_online_wide",
)
# Since these were saved, a Newton step's prior is renewed a little less often.
CHANGED_PRIOR = "format_1_classifier", "format_2_classifier", "format_2_loss_object"
# Saving takes a step on rows that wait, and brings absent columns up to date. These are the
# shares by which that may alter what the next chunk does.
ALTERED_BY_SAVING = {
    "online_whitened": 0.5,
    "online_ftrl": 0.01,
    "online_ftrl_each_output": 0.01,
    "online_two_blocks": 0.01,
}


def released(name):
    return load(FIXTURES[0].with_stem(name))


def as_saved(model):
    """Most models go on to the same bits whether they were saved or not."""
    return pickle.loads(pickle.dumps(model)) if model.solver_ in ALTERED_BY_SAVING else model


def test_this_format_has_fixtures():
    assert any(path.name.startswith(f"format_{FORMAT_VERSION}_") for path in FIXTURES)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_models_predict_and_resume(path):
    model, X, y, before, after = load(path)
    assert_allclose(margins(model, X), before, rtol=1e-10)
    assert model.solver_
    assert model.get_params().keys() == type(model)().get_params().keys()
    twin, alteration = pickle.loads(pickle.dumps(model)), ALTERED_BY_SAVING.get(model.solver_, 0)
    assert_allclose(margins(twin, X), before, rtol=1e-10)
    resumed, step = margins(go_on(model, X, y), X), np.linalg.norm(before - after)
    assert np.linalg.norm(margins(go_on(twin, X, y), X) - resumed) <= alteration * step
    if path.stem in CHANGED_METHOD:
        assert np.linalg.norm(resumed - after) < step
    elif path.stem in CHANGED_PRIOR:
        assert np.linalg.norm(resumed - after) < 1e-3 * step
    else:
        assert_allclose(resumed, after, rtol=1e-7)


@pytest.mark.parametrize("name", CHANGED_METHOD)
def test_released_models_go_on_to_the_optimum(name):
    model = released(name)[0]
    X, y = plain_table(20_000) if name == "format_1_loss_object" else one_hot_table(20_000, 160)
    is_classifier = isinstance(model, SGDClassifier)
    y = np.digitize(y, np.quantile(y, [0.3, 0.6])) if is_classifier else y
    for chunk in 3 * chunks(X, y, size=20_000):
        model.partial_fit(*chunk)
    if is_classifier:
        model.coef_, model.intercept_ = model.coef_[2], model.intercept_[2:]
        assert_optimal(Task(X, np.where(y == 2, 1.0, -1.0), "log_loss"), model, 0.05)
    else:
        epsilon = 0.5 if name == "format_1_loss_object" else 0.1
        assert_optimal(Task(X, y, "huber", epsilon=epsilon), model, 0.05)


def test_a_change_by_hand_to_a_released_model_is_seen():
    model, X, y, before, _ = released("format_1_mid_stream")
    model.intercept_ = model.intercept_ + 1000
    assert np.mean(model.partial_fit(X[:1], y[:1]).predict(X) - before) > 500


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
        assert_array_equal(coef, as_saved(model).partial_fit(X, y).coef_)


def test_memory_mapped_models_predict_and_resume(tmp_path):
    for name, model, X, y in examples():
        joblib.dump(model, tmp_path / name)
        loaded = joblib.load(tmp_path / name, mmap_mode="r")
        assert_allclose(margins(loaded, X), margins(model, X), rtol=1e-12)
        assert_array_equal(loaded.partial_fit(X, y).coef_, as_saved(model).partial_fit(X, y).coef_)
