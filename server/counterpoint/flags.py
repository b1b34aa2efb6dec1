"""Derives command-line flags from the fields of pydantic models.

A field is the only declaration of a setting: its name, type, default and docstring. argparse
splits the command line into strings, and pydantic validates them.
"""

import argparse
import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from counterpoint.errors import StartupError

_METAVAR_BY_TYPE = {int: "N", float: "NUMBER", dict: "JSON", Path: "PATH"}


@dataclass(frozen=True)
class Flag:
    """`Annotated` metadata for a field that needs more than the default `--field-name` flag."""

    short_name: str | None = None  # such as "-i"
    is_positional: bool = False
    is_hidden: bool = False  # omitted from --help


class Options(BaseModel):
    """A model whose fields are flags. A field's alias, if it has one, is the name of its flag.

    In --help, the class docstring is the description, and each field is listed under the `title`
    of the class that declares it.
    """

    model_config = ConfigDict(use_attribute_docstrings=True, extra="forbid", title="options")

    @classmethod
    def from_command_line(cls, command: str, arguments: Sequence[str]) -> Self:
        """Create an instance from the arguments that follow `counterpoint COMMAND`."""
        [values] = parse_flags(command, arguments, [cls])
        return cls.from_flags(values)

    @classmethod
    def from_flags(cls, values: dict[str, Any]) -> Self:
        """Validate the result of `parse_flags`. An error names the flag."""
        return cls._validate_values(values, format_flag)

    @classmethod
    def from_keywords(cls, /, **values: Any) -> Self:
        """Validate keyword arguments. An error names the keyword."""
        return cls._validate_values(values, str)

    @classmethod
    def _validate_values(cls, values: dict[str, Any], format_name: Callable[[str], str]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])
            label = format_name(name)
            if first_error["type"] == "extra_forbidden":
                raise StartupError(f"{label} is not a known setting.") from None
            if name not in values:  # only an environment variable can have supplied the value
                label = f"{cls.model_config.get('env_prefix')}{name.upper()}"
            reason = first_error["msg"].removeprefix("Value error, ")
            # Without `from None`, a traceback would print the invalid value, such as an API key.
            raise StartupError(f"{label} is not valid: {reason[0].lower()}{reason[1:]}.") from None


def parse_flags(
    command: str,
    arguments: Sequence[str],
    option_classes: Sequence[type[Options]],
    excluded_names: Collection[str] = (),
) -> list[dict[str, Any]]:
    """Return, for each of `option_classes`, the unvalidated values of its flags in `arguments`.

    If several classes declare a name, the flag belongs to the first of them.
    """
    parser = argparse.ArgumentParser(
        f"counterpoint {command}",
        description=option_classes[0].__doc__,
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    groups = {"options": parser.add_argument_group("options")}
    groups["options"].add_argument("-h", "--help", action="help", help="Show this help and exit.")
    class_by_name: dict[str, type[Options]] = {}
    usage_parts = ["%(prog)s"]
    for option_class in option_classes:
        for field_name, field in option_class.model_fields.items():
            name = field.alias or field_name
            if name in class_by_name or name in excluded_names:
                continue
            class_by_name[name] = option_class
            title = _get_group_title(option_class, field_name)
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            action = _add_argument(groups[title].add_argument, name, field)
            if field.is_required() or not action.option_strings:
                usage_parts.append(_format_usage(action))
    parser.usage = " ".join([*usage_parts, "[flags]"])

    values = vars(parser.parse_args(arguments))
    return [
        {name: value for name, value in values.items() if class_by_name[name] is option_class}
        for option_class in option_classes
    ]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_items(value: Any) -> Any:
    """If `value` is a string, parse it as a JSON array or split it at commas and newlines."""
    if not isinstance(value, str):
        return value
    if value.startswith("["):
        return json.loads(value)
    return [item.strip() for item in re.split("[,\n]", value) if item.strip()]


def _parse_list_flag(text: str) -> Any:
    try:
        return split_items(text)
    except ValueError:
        raise argparse.ArgumentTypeError("the value starts with [ but is not valid JSON") from None


def _get_group_title(option_class: type[Options], field_name: str) -> str:
    """Return the `title` of the base class that declares `field_name`."""
    declaring_class = next(
        base
        for base in reversed(option_class.__mro__)
        if issubclass(base, Options) and field_name in base.model_fields
    )
    return str(declaring_class.model_config["title"])


def _add_argument(
    add_argument: Callable[..., argparse.Action], name: str, field: FieldInfo
) -> argparse.Action:
    flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    help_text = argparse.SUPPRESS if flag.is_hidden else _format_help(field)
    value_type = _unwrap_annotation(field.annotation)
    is_list = get_origin(value_type) is list
    if flag.is_positional:
        nargs = "+" if is_list else "?"
        return add_argument(name, nargs=nargs, metavar=name.upper(), help=help_text)

    keywords: dict[str, Any] = {"dest": name, "required": field.is_required(), "help": help_text}
    if value_type is bool:
        keywords["action"] = argparse.BooleanOptionalAction
    elif is_list:
        item_type = _unwrap_annotation(get_args(value_type)[0])
        keywords.update(action="extend", type=_parse_list_flag)
        keywords["metavar"] = _get_metavar(name, item_type)
    else:
        keywords["metavar"] = _get_metavar(name, value_type)
    short_names = [flag.short_name] if flag.short_name else []
    return add_argument(*short_names, format_flag(name), **keywords)


def _unwrap_annotation(annotation: Any) -> Any:
    """Return `T` for `Annotated[T, ...]` and for `T | None`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _get_metavar(name: str, value_type: Any) -> str:
    if get_origin(value_type) is Literal:
        return "{" + ",".join(get_args(value_type)) + "}"
    last_word = name.rpartition("_")[2]
    return _METAVAR_BY_TYPE.get(get_origin(value_type) or value_type, last_word.upper())


def _format_help(field: FieldInfo) -> str:
    help_text = field.description or ""
    default = field.default
    if isinstance(default, list):
        default = ",".join(default)
    if default is True:
        default = "on"
    if default is not False and default != "" and isinstance(default, str | int | float | Path):
        help_text += f" Default: {default}."
    return help_text.replace("%", "%%")  # argparse applies % formatting


def _format_usage(action: argparse.Action) -> str:
    if action.option_strings:
        return f"{action.option_strings[0]} {action.metavar}"
    return f"{action.metavar}..." if action.nargs == "+" else f"[{action.metavar}]"
