"""The second loaded graph of a model, for requests that are not as the first assumes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gerund.errors import GerundError
from gerund.format.model import CompiledModel
from gerund.plan.tasks import Sizes
from gerund.runtime.assumptions import Departures, allowing, check_operators_accept

if TYPE_CHECKING:
    from gerund.runtime.model import LoadedModel


class Fallback:
    """Loaded on first need. It allows every departure seen so far, so there is only ever one."""

    def __init__(
        self, original: CompiledModel, load: Callable[[CompiledModel], LoadedModel]
    ) -> None:
        self._original, self._load = original, load
        self._allowed = Departures()
        self.model: LoadedModel | None = None

    def model_for(self, departures: Departures, shapes: Mapping[str, Sizes]) -> LoadedModel:
        wanted = self._allowed.joined(departures)
        if self.model is None or wanted != self._allowed:
            self._check(departures, shapes)
            self.close()
            self.model, self._allowed = self._load(allowing(self._original, wanted)), wanted
        return self.model

    def _check(self, departures: Departures, shapes: Mapping[str, Sizes]) -> None:
        if not departures.sizes:
            return
        try:
            check_operators_accept(self._original.source, shapes)
        except GerundError as error:
            names = " and ".join(map(repr, sorted(departures.sizes)))
            given = ", ".join(f"{name!r} is {list(shape)}" for name, shape in shapes.items())
            message = f"{error}; the inputs disagree about {names}: {given:.400}"
            raise GerundError(error.code, message) from None

    def describe(self) -> dict[str, list[str]] | None:
        if self.model is None:
            return None
        return {"sizes": sorted(self._allowed.sizes), "weights": sorted(self._allowed.weights)}

    def close(self) -> None:
        model, self.model = self.model, None
        if model:
            model.close()
