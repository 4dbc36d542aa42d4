"""Reading class labels exactly as the caller holds them."""

from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._input.frames import as_frame, without_dictionaries
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import check_sparse_structure


def read_labels(y: Any) -> Any:
    """Return a vector of one type with none missing, or for several columns a `LabelMatrix`."""
    labels: Any = y if type(y) is np.ndarray or sp.issparse(y) else _as_array(y)
    if labels.ndim == 2 and labels.shape[1] > 1:
        return _label_matrix(labels)
    if sp.issparse(labels):
        labels = labels.toarray()
    if type(labels) is np.ndarray and labels.ndim == 1 and labels.dtype.kind in "biuU":
        return labels
    labels = column_or_1d(labels.astype(object) if labels.dtype.kind == "T" else labels, warn=True)
    if labels.dtype == object:
        found = set(labels)
        if all(isinstance(label, bool | np.bool_) for label in found):  # once they had gaps
            return labels.astype(bool)
        if not all(isinstance(label, str) and label for label in found):  # Arrow reads gaps as "".
            raise ValueError(
                "Unknown label type: y holds missing values, empty text, or objects other than "
                "text. Drop rows without a label, and give the labels one type."
            )
    if labels.dtype.kind in "mM" and np.isnat(labels).any():
        raise ValueError("y contains NaT (a missing value). Drop rows without a label.")
    assert_all_finite(labels, input_name="y")
    if labels.dtype.kind in "fc" and np.any(labels != np.round(labels.real)):
        check_classification_targets(labels)  # It refuses them in scikit-learn's words.
    return labels


def _label_matrix(y: Any) -> LabelMatrix:
    if sp.issparse(y):
        check_sparse_structure(y)
        y = sp.csr_array(y, copy=True)
        y.check_format()
        y.sum_duplicates()
    values = y.data if sp.issparse(y) else y
    if values.dtype == object:  # Columns of several types, or of nullable ones.
        is_valid = all(isinstance(v, Real | np.bool_) and v in (0, 1) for v in set(values.flat))
    else:
        is_valid = values.dtype.kind in "biuf" and bool(np.all((values == 0) | (values == 1)))
    if not is_valid:
        raise ValueError(
            f"y has {y.shape[1]} columns, so it must hold only 0 and 1: a column for each label, "
            "with no value missing. Convert it with MultiLabelBinarizer, or fit a model for each "
            "column."
        )
    labels = LabelMatrix(y.astype(bool))
    labels.eliminate_zeros()
    return labels


def _as_array(y: Any) -> Array:
    """Convert without scikit-learn, which takes nullable integers through float64."""
    if np.ma.is_masked(y):
        raise ValueError("y has masked (missing) values. Drop rows without a label.")
    frame = as_frame(y := without_dictionaries(y))
    if frame is not None and frame.shape[1] == 1:
        return np.asarray(next(frame.iter_columns()).to_native())[:, None]
    labels = np.asarray(y)
    if labels.dtype.kind == "U" and not hasattr(y, "dtype"):
        objects = np.asarray(y, object)  # Beside text, NumPy spells a NaN out as "nan".
        if any(label != label for label in set(objects.flat)):
            return objects
    return labels


def weights_of_classes(class_weight: dict[Any, float], classes: Array) -> Array:
    """Look each class up in the dict. A class that is not there has weight one."""
    labels = classes.tolist()
    weights = class_weight
    if isinstance(labels[0], str):  # As in scikit-learn, the key 1 also serves the label "1".
        weights = {str(key): weight for key, weight in class_weight.items()} | class_weight
    absent = [label for label in labels if label not in weights]
    if absent and len(labels) - len(absent) < len(class_weight):
        raise ValueError(
            f"The classes, {absent}, are not in class_weight, which has keys that are not classes. "
            f"Its keys are {list(class_weight)}; use the labels as y holds them."
        )
    return np.array([weights.get(label, 1.0) for label in labels], np.float64)
