"""ONNX nodes that strip text and lower its case, which skl2onnx does not have."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

_SPLIT_OPSET = 20  # the first with StringSplit
_IDENTITY = "skl2onnx.operator_converters.function_transformer:convert_sklearn_function_transformer"


def onnx_spellings(texts: Iterable[str]) -> list[str]:
    """Return what the nodes make of the usual cases of each text. They lower only ASCII."""
    cases = str, str.lower, str.upper, str.title, str.capitalize
    return [case(text).encode().lower().decode() for text in texts for case in cases]


@dataclass(frozen=True)
class TextConverter:
    """As the ``onnx_converter`` of a step, it gives skl2onnx the function that converts it."""

    folds_case: bool

    def __call__(self) -> Any:
        return self._convert

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled export must open without this package, so it converts to the identity."""
        return partial, (resolve_name, _IDENTITY)

    def _convert(self, scope: Any, operator: Any, container: Any) -> None:
        from onnx import TensorProto
        from skl2onnx.common.data_types import StringTensorType

        def node(kind: str, *inputs: str, n_outputs: int = 1, **attributes: Any) -> str:
            outputs = [scope.get_unique_variable_name(kind) for _ in range(n_outputs)]
            name = scope.get_unique_operator_name(kind)
            container.add_node(kind, list(inputs), outputs, name=name, **attributes)
            return outputs[0]

        def constant(kind: int, shape: list[int], values: list[Any]) -> str:
            name = scope.get_unique_variable_name("constant")
            container.add_initializer(name, kind, shape, values)
            return name

        (column,), (result,) = operator.inputs, operator.outputs
        if not isinstance(column.type, StringTensorType):
            return resolve_name(_IDENTITY)(scope, operator, container)
        text = node("Reshape", column.full_name, constant(TensorProto.INT64, [1], [-1]))
        if self.folds_case:  # A server need not have any other locale.
            text = node("StringNormalizer", text, case_change_action="LOWER", locale="C")
        if container.target_opset >= _SPLIT_OPSET:
            # Splitting no times strips. It gives no column at all if every cell is blank.
            stripped = node("StringSplit", text, n_outputs=2, maxsplit=0)
            empty = constant(TensorProto.STRING, [1], [b""])
            blanks = node("Expand", empty, node("Shape", column.full_name))
            both = node("Concat", stripped, blanks, axis=1)
            text = node("Gather", both, constant(TensorProto.INT64, [], [0]), axis=1)
        shape = constant(TensorProto.INT64, [2], [-1, 1])
        name = scope.get_unique_operator_name("Reshape")
        container.add_node("Reshape", [text, shape], result.full_name, name=name)
