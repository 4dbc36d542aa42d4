"""ONNX nodes that read levels as the model does, where those of skl2onnx would not."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array

_SPLIT_OPSET = 20  # the first with StringSplit
_FLOAT, _INT64, _STRING, _DOUBLE = 1, 7, 8, 11  # ONNX's numbers for these types


@dataclass(frozen=True)
class _Graph:
    scope: Any
    container: Any

    def node(self, kind: str, *inputs: str, n_outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        outputs = [self.scope.get_unique_variable_name(kind) for _ in range(n_outputs)]
        name = self.scope.get_unique_operator_name(kind)
        self.container.add_node(kind, list(inputs), outputs, name=name, **attributes)
        return outputs[0]

    def constant(self, kind: int, *values: Any) -> str:
        name = self.scope.get_unique_variable_name("constant")
        self.container.add_initializer(name, kind, [len(values)], list(values))
        return name


@dataclass(frozen=True)
class Converter:
    """As the ``onnx_converter`` of a step, it gives skl2onnx the function that converts it."""

    nodes: Callable[[_Graph, str], str]  # given the input, returns the name of the output
    usual: str  # the name of skl2onnx's own converter
    gives_text: bool = False

    def __call__(self) -> Any:
        return self._convert

    def _convert(self, scope: Any, operator: Any, container: Any) -> None:
        from skl2onnx.common.data_types import StringTensorType

        if self.gives_text:  # whatever the type of its input
            operator.outputs[0].type = StringTensorType([None, 1])
        result = self.nodes(_Graph(scope, container), operator.inputs[0].full_name)
        name = scope.get_unique_operator_name("Identity")
        container.add_node("Identity", result, operator.outputs[0].full_name, name=name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled export must open without this package, so it gets the usual converter."""
        module = f"skl2onnx.operator_converters.{self.usual}"
        return partial, (resolve_name, f"{module}:convert_sklearn_{self.usual}")


def text_converter(folds_case: bool) -> Converter:
    return Converter(partial(_plain_text, folds_case), "function_transformer", gives_text=True)


def number_converter(levels: Array) -> Converter:
    """skl2onnx would cut the levels to integers."""
    return Converter(partial(_indicators, levels), "one_hot_encoder")


def onnx_spellings(texts: Iterable[str]) -> list[str]:
    """Return what the nodes make of the usual cases of each text. They lower only ASCII."""
    cases = str, str.lower, str.upper, str.title, str.capitalize
    return [case(text).encode().lower().decode() for text in texts for case in cases]


def _plain_text(folds_case: bool, graph: _Graph, column: str) -> str:
    text = graph.node("Reshape", graph.node("Cast", column, to=_STRING), graph.constant(_INT64, -1))
    if folds_case:  # A server need not have any other locale.
        text = graph.node("StringNormalizer", text, case_change_action="LOWER", locale="C")
    if graph.container.target_opset < _SPLIT_OPSET:
        return graph.node("Reshape", text, graph.constant(_INT64, -1, 1))
    # Splitting no times strips. It gives no column at all if every cell is blank.
    stripped = graph.node("StringSplit", text, n_outputs=2, maxsplit=0)
    blanks = graph.node("Expand", graph.constant(_STRING, b""), graph.node("Shape", column))
    both = graph.node("Concat", stripped, blanks, axis=1)
    return graph.node("Gather", both, graph.constant(_INT64, 0), axis=1)


def _indicators(levels: Array, graph: _Graph, column: str) -> str:
    numbers = graph.node("Cast", column, to=_DOUBLE)
    # NaN equals nothing, so gaps are compared as infinity.
    is_gap = graph.node("IsNaN", graph.node("Cast", numbers, to=_FLOAT))
    numbers = graph.node("Where", is_gap, graph.constant(_DOUBLE, np.inf), numbers)
    known = graph.constant(_DOUBLE, *np.nan_to_num(levels, nan=np.inf))
    return graph.node("Cast", graph.node("Equal", numbers, known), to=_FLOAT)
