"""The base class and the value types of all request objects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from counterpoint.errors import RequestError

MAX_LOGPROBS = 20
MAX_WEIGHT = 100


def is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def convert_array(value: Any) -> Any:
    """Convert a NumPy array or scalar, a tensor or a tuple to built-in lists and numbers."""
    if isinstance(value, list | tuple):
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _coerce_whole_float(value: Any) -> Any:
    return int(value) if is_whole_float(value) else value


def _coerce_whole_floats(values: Any) -> Any:
    """Convert a list's whole-valued floats to integers."""
    # The `map` test avoids a Python-level loop over a long list that has no floats.
    if isinstance(values, list) and float in map(type, values):
        return [_coerce_whole_float(value) for value in values]
    return values


UnitInterval = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=MAX_WEIGHT)]
TokenIds = Annotated[
    list[Annotated[int, Field(ge=0)]], Field(fail_fast=True), BeforeValidator(_coerce_whole_floats)
]


class Schema(BaseModel):
    """The base class of request objects.

    Null means omitted, and unknown fields are ignored. The only type coercion is of a whole-valued
    float to an integer, such as `8.0` to `8`.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_values(cls, data: Any) -> Any:
        if isinstance(data, dict):
            # In a field of type `float`, pydantic converts the coerced integer back to a float.
            return {
                name: _coerce_whole_float(value)
                for name, value in data.items()
                if value is not None
            }
        return data

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Show only the fields that were set."""
        return ((name, value) for name, value in self if name in self.model_fields_set)

    def __str__(self) -> str:
        return repr(self)


def reject_unsupported_fields(
    data: Any, noop_values: Mapping[str, Sequence[Any]], param_prefix: str = ""
) -> Any:
    """Return `data` without the fields in `noop_values`.

    `noop_values` maps each unsupported field to the values that do not affect the output. Raises
    `RequestError` if such a field has any other value except null.
    """
    if not isinstance(data, dict):
        return data
    for name, values in noop_values.items():
        if data.get(name) not in [None, *values]:
            param = param_prefix + name
            message = f"{param} is not supported by this server; leave it out."
            raise RequestError(message, param, "unsupported_parameter")
    return {name: value for name, value in data.items() if name not in noop_values}
