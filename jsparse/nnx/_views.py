"""Shows what a layer holds as plain arrays as one variable, whose value is a matrix or a table."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, Self

from flax import nnx

from jsparse.nnx._variables import PatternVariable


class _View(nnx.Variable):
    """A variable whose value is computed by `read`, and stored by `write`.

    Flax's own methods work on it, because they all go through the slot that is a property here.
    """

    __slots__ = ("_read", "_write", "companions", "stored")
    _read: Callable[[], Any]
    _write: Callable[[Any], None]
    stored: Any
    companions: dict[str, Any]  # the attributes that go with it into another layer
    _plain_type: type[nnx.Variable]

    @classmethod
    def of(
        cls, stored: Any, read: Callable[[], Any], write: Callable[[Any], None], **companions: Any
    ) -> Self:
        view, model = object.__new__(cls), stored
        if not isinstance(model, nnx.Variable):
            model = nnx.Variable(None)
        shared = {name: getattr(model, name) for name in ("_trace_state", "_var_metadata")}
        own = {"_read": read, "_write": write, "stored": stored, "companions": companions}
        for name, value in (shared | own).items():
            object.__setattr__(view, name, value)
        return view

    @property
    def _raw_value(self) -> Any:
        return self._read()

    @_raw_value.setter
    def _raw_value(self, value: Any) -> None:
        self._write(value)

    @classmethod
    def _new(cls, value: Any, metadata: dict[str, Any]) -> Any:  # a copy is an ordinary variable
        return cls._plain_type._new(value, metadata)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._new, (self._raw_value, self.get_metadata())

    def __getitem__(self, key: Any) -> Any:
        return self.stored[key] if isinstance(self.stored, nnx.Param) else self._read()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.stored[key] = value

    @property
    def var_type(self) -> NoReturn:
        # Flax asks this of each variable in a model, where a view would be trained a second time.
        raise TypeError(
            "A jsparse layer's kernel, pattern or embedding cannot be used apart from its layer. "
            "To tie weights, or to pass them to a transformation, give the layer or layer.matrix."
        )


class ParamView(_View, nnx.Param):
    _plain_type = nnx.Param


class PatternView(_View, PatternVariable):
    _plain_type = PatternVariable


def viewed(name: str, view: Callable[[Any, Any], Any]) -> Any:
    """A property for the attribute `name`, which gives `view(layer, what the layer holds)`.

    Flax reads a module through `vars`, so it sees only what the layer holds.
    """

    def get(layer: nnx.Module) -> Any:
        if name not in vars(layer):
            raise AttributeError(name)
        return view(layer, vars(layer)[name])

    def set(layer: nnx.Module, value: Any) -> None:
        # Later versions of Flax leave it to a property to unwrap `nnx.data`, and to record it.
        value = value.metadata["nnx_value"] if isinstance(value, dataclasses.Field) else value
        vars(layer)["_pytree__nodes"] = layer._pytree__nodes.update({name: True})
        vars(layer)[name] = value.stored if isinstance(value, _View) else value
        for other, own in value.companions.items() if isinstance(value, _View) else ():
            if own is not getattr(layer, other):
                setattr(layer, other, nnx.data(own))

    return property(get, set)
