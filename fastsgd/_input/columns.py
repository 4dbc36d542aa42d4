"""One column of a frame as numbers, codes or times, whatever its library."""

import datetime
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from fastsgd._design.column_matrix import is_readable
from fastsgd._input.codes import Codes, codes_of
from fastsgd._input.text import TIME_OF_DAY, as_times, is_gap, odd_number, odd_time
from fastsgd._jit.compilation import Array

# What a column holds, in the words of error messages. Pickles have them too.
NUMBER, DURATION, DATE = "numbers", "durations", "dates"
TEXT, CATEGORY, BLANK = "text", "categories", "no values"
_OBJECT_KINDS = {
    NUMBER: (Real, Decimal, np.bool_),
    DURATION: (datetime.timedelta,),
    DATE: (datetime.date, datetime.time, np.datetime64),
    # A spreadsheet gives numbers or dates, and text for the cells that are blank or faulty.
    TEXT: (str, Real, Decimal, np.bool_, datetime.date, datetime.time),
}
_USUAL_ARROW_TYPES = {"string_view": "large_string", "date64[ms]": "date32"}
_NUMBER_OBJECTS = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"


class Column:
    """A narwhals series with at least one row. Each reading is made once."""

    def __init__(self, series: Any, name: Any, is_enum: bool = False) -> None:
        is_arrow = series.implementation.is_pyarrow()
        if is_arrow and (usual := _USUAL_ARROW_TYPES.get(str(series.to_native().type))):
            series = nw.from_native(series.to_native().cast(usual), series_only=True)
        self.name, self._series, self._native = name, series, series.to_native()
        self._is_pandas = series.implementation.is_pandas_like()
        self.is_sparse = self._is_pandas and hasattr(self._native.dtype, "fill_value")
        self._is_objects = self._is_pandas and self._native.dtype == object
        # Known without narwhals, which reads all the levels of a type to name it.
        self._has_categories = is_enum or (self._is_pandas and self._native.dtype == "category")

    def __len__(self) -> int:
        return len(self._native)

    @cached_property
    def kind(self) -> str:
        """What its type says that it holds."""
        if self._is_objects:  # narwhals judges by a few rows.
            return self._kind_of_objects()
        if self.is_sparse and self._native.dtype.subtype.kind in "biufO":
            return NUMBER
        if self._has_categories:
            return CATEGORY
        if self._pandas_zone or self._is_periods:  # narwhals does not know all zones.
            return DATE
        dtype = self._series.dtype
        if dtype in (nw.Categorical, nw.Enum):
            return CATEGORY
        if dtype == nw.String:
            return TEXT
        if dtype.is_numeric() or dtype == nw.Boolean:
            return NUMBER
        if dtype.is_temporal():
            return DURATION if dtype == nw.Duration else DATE
        if self._series.null_count() == len(self):
            return BLANK
        if self._is_pandas and self._native.dtype.kind in "biuf":  # as big-endian ones are
            return NUMBER
        raise self._unreadable()

    @property
    def _pandas_zone(self) -> Any:
        return getattr(self._native.dtype, "tz", None) if self._is_pandas else None

    @property
    def _is_periods(self) -> bool:
        return self._is_pandas and hasattr(self._native.array, "to_timestamp")

    def _kind_of_objects(self) -> str:
        from pandas.api.types import infer_dtype

        if infer_dtype(self._native, skipna=True) in _NUMBER_OBJECTS:
            return NUMBER
        types = set(map(type, self.codes.values)) - {type(None)}
        for kind, allowed in _OBJECT_KINDS.items():
            if all(issubclass(found, allowed) for found in types):
                return kind
        raise self._unreadable()

    def _unreadable(self) -> ValueError:
        dtype = self._native.dtype if self._is_pandas else self._series.dtype
        return ValueError(
            f"Column {self.name!r} of X has type {dtype}, and its values are not all numbers, "
            "dates or text. Convert it to numbers, text or a category, or drop it."
        )

    @cached_property
    def is_blank(self) -> bool:
        """Whether it has no value. A reader of files may then have given it any type."""
        if self.kind in (TEXT, CATEGORY):
            return all(map(is_gap, self.codes.values))
        if self.kind not in (NUMBER, DURATION):
            return self._series.null_count() == len(self)
        if self.is_sparse or not np.isnan(self.numbers[0][0]):
            return False
        return all(np.isnan(chunk).all() for chunk in self.numbers)

    def refusal(self, expected: str) -> ValueError:
        cells = self.codes.values if self.kind in (TEXT, CATEGORY) else []
        example = f", such as {odd_number(cells)!r}" if cells else ""
        return ValueError(
            f"Column {self.name!r} of X holds {self.kind}{example}, but the model was fitted on "
            f"{expected} there. Convert it to {expected}, or if its values are codes, declare it a "
            "category and fit again."
        )

    @cached_property
    def numbers(self) -> list[Array]:
        """Chunks of one type, with NaN in the gaps: views, wherever the library has them."""
        native, library = self._native, self._series.implementation
        if self.kind == DURATION:
            return [self._seconds()]
        if self._is_pandas and hasattr(native.dtype, "pyarrow_dtype"):
            native = native.array.__arrow_array__()
        elif self._is_pandas:
            if isinstance(native.dtype, np.dtype) and is_readable(values := native.to_numpy()):
                return [values]
            return [self._pandas_numbers()]
        if library.is_polars():
            is_plain = self._series.dtype not in (nw.Int128, nw.UInt128, nw.Decimal)
            native = native if is_plain else self._series.cast(nw.Float64).to_native()
            chunks = [chunk.to_numpy() for chunk in native.get_chunks() if len(chunk)]
        else:
            chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in native.chunks if len(chunk)]
        if len({chunk.dtype for chunk in chunks}) == 1 and is_readable(chunks[0]):
            return chunks
        return [chunk.astype(np.float64, copy=False) for chunk in chunks]

    def _pandas_numbers(self) -> Array:
        array = self._native.array
        stored = getattr(array.dtype, "numpy_dtype", np.dtype(object))
        try:
            if is_readable(np.empty(0, stored)) and not array.isna().any():
                return array.to_numpy(stored)
            dtype = np.float32 if np.can_cast(stored, np.float32) else np.float64
            return self._native.to_numpy(dtype, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise self._unreadable() from error

    def _seconds(self) -> Array:
        if self._is_objects:
            spans = np.array(self.codes.values, "m8[us]").take(self.codes.codes)
        else:
            spans = _numpy_times(self._series, "m8")
        return spans / np.timedelta64(1, "s")

    @cached_property
    def non_zeros(self) -> tuple[Array, Array]:
        """The rows and values of a sparse column's entries. As in a matrix, NaN is no gap."""
        array = self._native.array
        if array.dtype.subtype.kind != "O":
            if array.sp_index.npoints < len(array) and array.isna().any():
                return np.zeros(1, np.int32), np.full(1, np.nan)  # Enough to be refused by name.
            if array.sp_index.npoints == len(array) or array.fill_value == 0:
                return array.sp_index.to_int_index().indices, array.sp_values
        rows = np.flatnonzero(self.numbers[0])
        return rows, self.numbers[0][rows]

    @cached_property
    def codes(self) -> Codes:
        """They cost the rows, however many levels the type declares."""
        try:
            return codes_of(self._series, self._has_categories)
        except (TypeError, NotImplementedError) as error:
            raise self._unreadable() from error

    def declared(self) -> list[Any] | None:
        """Return the levels that its type lists, in their order."""
        if self._is_pandas:
            return self._native.array.categories.tolist() if self._has_categories else None
        return list(self._series.dtype.categories) if self._series.dtype == nw.Enum else None

    @cached_property
    def times(self) -> tuple[Array, str | None] | None:
        """The times on the clock of their zone, and that zone. None if these are no times."""
        series = self._series
        if self._is_periods:
            return self._native.array.to_timestamp().to_numpy("M8[us]"), None
        if self.kind == DATE and not self._is_objects and series.dtype != nw.Time:
            if series.dtype == nw.Date:
                series = series.cast(nw.Datetime("us"))
            zone = _zone_name(self._pandas_zone) if self._pandas_zone else series.dtype.time_zone
            return _clock_times(series, zone), zone
        read = as_times(self.codes.values) if self.kind in (DATE, TEXT, CATEGORY) else None
        if read is None and self.kind == DATE:
            raise self._unreadable()
        return read and (read[0].take(self.codes.codes), read[1])

    def times_in(self, zone: str | None) -> Array:
        """Return the times on the clock of the zone that the model knows."""
        if self.times is None:
            if self.kind not in (TEXT, CATEGORY):
                raise self.refusal(DATE)
            raise ValueError(
                f"Column {self.name!r} of X holds {odd_time(self.codes.values)!r}, but the model "
                "was fitted on dates there. Convert it to dates, or to ISO 8601 text."
            )
        times, own = self.times
        if own == zone:
            return times
        if not (own and zone) or TIME_OF_DAY in (own, zone):
            raise zone_refusal(self.name, own, zone)
        series = self._series
        if self.kind != DATE or self._is_objects:
            series = nw.new_series("utc", times, backend=series.implementation)
            series = series.dt.replace_time_zone("UTC")
        if zone[0] not in "+-":
            return _clock_times(series.dt.convert_time_zone(zone), zone)
        offset = datetime.datetime.strptime(zone, "%z").utcoffset()  # polars has no such zones.
        return _clock_times(series.dt.convert_time_zone("UTC"), "UTC") + np.timedelta64(offset)


def _zone_name(zone: datetime.tzinfo) -> str:
    """Return the name that all libraries know, or an offset such as "-03:00"."""
    if (offset := zone.utcoffset(None)) is not None:
        return datetime.time(tzinfo=zone).isoformat().removeprefix("00:00:00") if offset else "UTC"
    return str(zone).rpartition("zoneinfo/")[2].removesuffix("')")  # dateutil gives a path.


def _clock_times(series: Any, zone: str | None) -> Array:
    series = series.dt.replace_time_zone(None) if zone else series
    return _numpy_times(series, "M8").astype("M8[us]", copy=False)


def _numpy_times(series: Any, kind: str) -> Array:
    """Convert dates or durations. ``to_numpy`` gives objects for some, and crashes polars 1.0."""
    dtype = f"{kind}[{series.dtype.time_unit}]"
    if series.implementation.is_pandas_like():
        return series.to_native().astype(dtype).to_numpy()
    return series.cast(nw.Int64).fill_null(np.iinfo(np.int64).min).to_numpy().view(dtype)


def zone_refusal(name: Any, zone: str | None, other: str | None) -> ValueError:
    words = {None: "dates without a time zone", TIME_OF_DAY: "times without a date"}
    given, known = (words.get(which, f"times in the zone {which}") for which in (zone, other))
    return ValueError(
        f"Column {name!r} of X holds {given}, but for earlier rows {known}. Convert it, as with "
        "pandas.to_datetime and dt.tz_localize, so that it has one type for all rows."
    )
