"""Rewrites an annotation as one that pydantic accepts.

Pydantic refuses a whole type for one part that it does not know or cannot resolve, refuses `typing.TypedDict`
before Python 3.12, and ignores plain text in `Annotated`. A tool may have any of these, at any depth.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import sys
import types
import typing
from collections import abc
from typing import Annotated, Any, Literal

import typing_extensions as extensions
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
)
from pydantic.fields import FieldInfo

Mode = Literal["validation", "serialization"]
#: What names in quotes, and type variables, stand for.
Scope = dict[Any, Any]

_SCALARS = (str, bool, int, float, type(None))
_LISTS = (list, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
_DICTS = (dict, abc.Mapping, abc.MutableMapping)
_OTHER_CONTAINERS = (tuple, set, frozenset, abc.Set, collections.deque, collections.OrderedDict)
_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_SAY_NOTHING = (inspect.Parameter.empty, BaseModel, enum.Enum, abc.Generator)
_OWN_RULES = ("__get_pydantic_core_schema__", "__pydantic_core_schema__")


def signature_of(function: abc.Callable[..., Any]) -> inspect.Signature:
    """It may have a name which exists only for a type checker."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=extensions.Format.FORWARDREF)
    return inspect.signature(function)


class Rewriter:
    """Rewrites the annotations of one tool's arguments, or of its result."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._records: dict[tuple[type, str], Any] = {}
        self._is_plain = True

    def __call__(self, annotation: Any, scope: Scope) -> tuple[Any, bool]:
        """The new annotation, and whether it is plain: one whose values JSON carries as they are."""
        self._is_plain = True
        return self._rewrite(annotation, scope), self._is_plain

    def _rewrite(self, annotation: Any, scope: Scope) -> Any:
        if isinstance(annotation, (str, typing.ForwardRef)):
            # An alias that refers to itself ends here the second time.
            name = getattr(annotation, "__forward_arg__", annotation)
            return self._rewrite(_resolve(annotation, scope), {**scope, name: Any})
        if isinstance(annotation, typing.TypeVar):
            return scope.get(annotation, Any)
        if isinstance(annotation, dataclasses.InitVar):
            return self._rewrite(annotation.type, scope)
        if hasattr(annotation, "__supertype__"):
            return self._rewrite(annotation.__supertype__, scope)
        origin: Any = typing.get_origin(annotation) or annotation
        members = typing.get_args(annotation)
        if origin in (*_SCALARS, None, Any, ...):
            return origin
        if origin in _SAY_NOTHING:
            return Any
        if origin in (Literal, extensions.Literal):
            return self._literal(annotation, members)
        if origin is Annotated:
            return self._annotated(self._rewrite(members[0], scope), members[1:])
        if origin is extensions.ReadOnly:
            return self._rewrite(members[0], scope)
        if origin in (extensions.Required, extensions.NotRequired):
            return origin[self._rewrite(members[0], scope)]
        if origin in (*_UNIONS, *_LISTS, *_DICTS, *_OTHER_CONTAINERS):
            return self._container(origin, tuple(self._rewrite(member, scope) for member in members))
        is_record = extensions.is_typeddict(origin) or (isinstance(origin, type) and dataclasses.is_dataclass(origin))
        if is_record and not any(hasattr(origin, name) for name in _OWN_RULES):
            self._is_plain = False
            return self._record(origin, tuple(self._rewrite(member, scope) for member in members))
        if not self._has_schema(annotation):
            return Any
        self._is_plain = False
        return annotation

    def _literal(self, annotation: Any, members: tuple[Any, ...]) -> Any:
        self._is_plain &= all(type(member) in _SCALARS for member in members)
        # Pydantic finds a member of an enum only if that equals its own value.
        apart = [member for member in members if isinstance(member, enum.Enum) and member != member.value]
        find = BeforeValidator(lambda given: next((member for member in apart if member.value == given), given))
        return Annotated[annotation, find] if apart else annotation

    def _annotated(self, inner: Any, extras: tuple[Any, ...]) -> Any:
        notes = [extra for extra in extras if isinstance(extra, str)]
        rules = [extra for extra in extras if not isinstance(extra, str)]
        self._is_plain &= all(isinstance(rule, FieldInfo) and not rule.metadata for rule in rules)
        return Annotated[(inner, *rules, *([Field(description=" ".join(notes))] if notes else []))]

    def _container(self, origin: Any, members: tuple[Any, ...]) -> Any:
        if origin in _UNIONS:
            return Any if Any in members else typing.Union[members]
        if origin in _LISTS:
            origin = list
        elif origin in _DICTS:
            origin, members = dict, members if len(members) == 2 else ()
            self._is_plain &= not members or members[0] in (str, Any)
        else:
            self._is_plain = False
        return origin[members] if members else origin

    def _record(self, kind: Any, members: tuple[Any, ...]) -> Any:
        """A TypedDict that stands in for a dataclass or a TypedDict."""
        key = (kind, repr(members))
        if key in self._records:
            return self._records[key]
        fields, optional = self._fields(kind)
        blank = {name: extensions.NotRequired[Any] if name in optional else Any for name in fields}
        stand_in = typing.cast(Any, extensions.TypedDict)(kind.__name__, blank)
        is_dict = extensions.is_typeddict(kind)
        config = ConfigDict(extra="allow" if is_dict else "forbid")
        stand_in.__pydantic_config__ = {**config, **getattr(kind, "__pydantic_config__", {})}
        # Known before its fields are, since they may refer to it.
        self._records[key] = stand_in if is_dict else Annotated[stand_in, AfterValidator(lambda given: kind(**given))]
        scope: Scope = {}
        for base in reversed(kind.__mro__[:-1]):
            scope.update(getattr(sys.modules.get(base.__module__), "__dict__", {}), **{base.__name__: base})
        for variable, member in zip(getattr(kind, "__parameters__", ()), members):
            scope.update({variable.__name__: variable, variable: member})
        stand_in.__annotations__ = {name: self._rewrite(field, scope) for name, field in fields.items()}
        return self._records[key]

    def _fields(self, kind: Any) -> tuple[dict[str, Any], abc.Container[str]]:
        """Their annotations, and the names of those that may be left out."""
        if extensions.is_typeddict(kind):
            return extensions.get_annotations(kind, format=extensions.Format.FORWARDREF), kind.__optional_keys__
        if self._mode == "serialization":
            return {field.name: field.type for field in dataclasses.fields(kind)}, ()
        fields, optional = {}, set()
        for name, found in signature_of(kind).parameters.items():
            if isinstance(found.default, FieldInfo):
                fields[name] = Annotated[found.annotation, found.default]
            elif found.kind not in (found.VAR_POSITIONAL, found.VAR_KEYWORD):
                fields[name] = found.annotation
                if found.default is not found.empty:
                    optional.add(name)
        return fields, optional

    def _has_schema(self, annotation: Any) -> bool:
        if hasattr(annotation, "__pydantic_core_schema__") and annotation.__pydantic_complete__:
            return True
        try:
            return bool(TypeAdapter(annotation).json_schema(mode=self._mode))
        except (PydanticUserError, PydanticUndefinedAnnotation, TypeError):
            return False


def _resolve(annotation: Any, scope: Scope) -> Any:
    """One at a time, so that a name which exists only for a type checker spoils no other."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, scope, {}, include_extras=True)["it"]
    except (NameError, TypeError, AttributeError, SyntaxError):
        return Any
