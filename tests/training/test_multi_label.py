"""A matrix of labels stands for a binary problem in each column."""

import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score

from fastsgd import SGDClassifier

generator = np.random.default_rng(0)
X = generator.normal(size=(300, 4))
Y = (X @ generator.normal(size=(4, 3)) + generator.normal(size=(300, 3)) > 0.5).astype(int)


def classifier(loss="log_loss", **options):
    return SGDClassifier(loss, alpha=0.01, tol=1e-12, **options)


@pytest.mark.parametrize("n_labels", [2, 3])
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sp.coo_matrix, sp.csr_array])
def test_each_label_has_its_own_model(form, n_labels):
    labels = Y[:, :n_labels]
    model = pickle.loads(pickle.dumps(classifier().fit(X, form(labels))))
    alone = [classifier().fit(X, column) for column in labels.T]
    expected = np.transpose([one.predict(X) for one in alone])
    for fitted in (model, model.to_sklearn()):
        predictions = fitted.predict(X)
        assert sp.issparse(predictions) == sp.issparse(form(labels))
        assert_array_equal(sp.csr_array(predictions).toarray(), expected)
        probabilities = [one.predict_proba(X)[:, 1] for one in alone]
        assert_allclose(fitted.predict_proba(X).T, probabilities, atol=1e-5)
    assert model.score(X, form(labels)) == accuracy_score(labels, expected)


def test_streams_and_dask_give_the_same_model():
    expected, labels = classifier().fit(X, Y), sp.csr_array(Y)
    streamed = classifier().fit_stream(lambda: [(X[:99], labels[:99]), (X[99:], labels[99:])])
    assert_allclose(streamed.coef_, expected.coef_, atol=1e-5)
    rows = da.from_array(X, (100, 4))
    with dask.config.set(scheduler="synchronous"):
        for targets in (labels, da.from_array(Y, (70, 3))):
            model = classifier().fit(rows, targets)
            assert_allclose(model.coef_, expected.coef_, atol=1e-5)
            assert model.score(rows, targets) == expected.score(X, Y)


def test_partial_fit_needs_no_classes_and_keeps_the_labels():
    model = SGDClassifier("log_loss", random_state=0).partial_fit(X, sp.csr_array(Y))
    assert np.mean(model.predict(X).toarray() == classifier().fit(X, Y).predict(X)) > 0.95
    for other in (Y[:, :2], Y[:, 0]):
        with pytest.raises(ValueError, match="3 columns for some rows"):
            model.partial_fit(X, other)


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (classifier(), 2 * Y, "only 0 and 1"),
        (classifier(), np.where(Y, np.nan, 0), "only 0 and 1"),
        (classifier("multinomial"), Y, "argmax"),
        (classifier(class_weight="balanced"), Y, "sample_weight"),
    ],
)
def test_what_has_no_meaning_is_refused(model, labels, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, labels)
