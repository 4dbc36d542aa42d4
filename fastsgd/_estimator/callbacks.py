"""scikit-learn's callback API, in the versions that have it."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing

if find_spec("sklearn.callback"):
    from sklearn.callback import CallbackSupportMixin, with_callbacks
else:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """This scikit-learn has no callbacks."""

    def with_callbacks(method: Callable[..., Any]) -> Callable[..., Any]:
        return method


def follow(
    estimator: Any,
    epochs: Iterator[bool],
    max_epochs: int,
    data: dict[str, Any],
    fitted_attributes: Callable[[], dict[str, Any]],
) -> bool:
    """Run the epochs, each a task for the callbacks. Return whether a callback stopped them."""
    if not hasattr(estimator, "_skl_callbacks"):
        for _ in epochs:
            pass
        return False
    beginning = _hook_arguments(estimator, data, "on_fit_task_begin")
    ending = _hook_arguments(estimator, data, "on_fit_task_end")
    ending["reconstruction_attributes"] = fitted_attributes
    fit = estimator._init_callback_context(max_subtasks=max_epochs)
    fit.call_on_fit_task_begin(**beginning)
    last = stopped = False
    while not (last or stopped):
        epoch = fit.subcontext(task_name="epoch")
        epoch.call_on_fit_task_begin(**beginning)
        last = next(epochs)
        stopped = epoch.call_on_fit_task_end(**ending)
    fit.call_on_fit_task_end(**ending)
    return stopped


def _hook_arguments(estimator: Any, data: dict[str, Any], hook: str) -> dict[str, Any]:
    """From scikit-learn 1.10, a hook may be given only the metadata that a callback requests."""
    arguments = {"estimator": estimator, **data}
    routes = hasattr(estimator, "_add_callback_routing") and get_config()["enable_metadata_routing"]
    if routes and "metadata" in data:
        routed = process_routing(estimator, "fit", **data["metadata"])
        arguments["metadata"] = routed["callback"][hook]
    return arguments
