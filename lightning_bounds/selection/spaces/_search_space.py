"""The space of hyperparameters that are drawn from distributions, and may depend on one another."""

import json
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._extras import import_optional
from lightning_bounds.reporting._candidate_format import encode_candidate
from lightning_bounds.selection.spaces._definitions import Definition, Point, ProductDefinition
from lightning_bounds.selection.spaces._domains import Domain, ValueComparator
from lightning_bounds.selection.spaces._space import BuiltInSpace, Node, SortKey

if TYPE_CHECKING:
    from optuna import Trial

#: The name of the trial parameter that chooses among a list of spaces.
_ALTERNATIVE_PARAMETER = "space"


class SampledCandidate(dict[str, Any]):
    """The values of a candidate of a `SearchSpace`, with the `coordinates` and `alternative` that reproduce them."""

    def __init__(self, alternative: int, point: Point) -> None:
        super().__init__(point.values)
        self.alternative, self.coordinates = alternative, point.coordinates


class SearchSpace(BuiltInSpace):
    """Hyperparameters that are drawn from lists and distributions. A candidate is a dict.

    By default an Optuna sampler proposes the candidates, and successive halving prunes them. `search="halving"` draws
    them at random instead, and does not need Optuna. The candidates are unordered and equally complex.

    Args:
        parameters: The parameters by name, for names that cannot be keyword arguments. A list of such dicts, or of
            other `SearchSpace` objects, gives alternatives, and each candidate comes from one of them.
        complexity: `candidate -> number`, for `rule="one_se"` and for ties.
        **named_parameters: A list of values, a scipy distribution or an Optuna distribution for each parameter.
            They belong to every alternative.

    Raises:
        ValueError: If there is no parameter, or one is neither a list nor a valid distribution.

    Example:
        >>> import lightning_bounds as lb
        >>> from scipy.stats import loguniform
        >>> from sklearn import datasets, svm
        >>> kernels = [{"kernel": ["linear"]}, {"kernel": ["rbf"], "gamma": loguniform(1e-3, 1)}]
        >>> space = SearchSpace(kernels, C=loguniform(0.01, 100))
        >>> result = lb.select_model(space, svm.SVC(), *datasets.load_iris(return_X_y=True), max_nodes=12)
        >>> len(result.nodes), result.risk < 0.1
        (12, True)
    """

    def __init__(
        self,
        parameters: Mapping[str, Any] | Sequence[Any] | None = None,
        *,
        complexity: Callable[[Node], float] | None = None,
        **named_parameters: Any,
    ) -> None:
        shared_domains = ProductDefinition(named_parameters).domains
        alternatives = parameters if isinstance(parameters, list | tuple) else [parameters or {}]
        definitions = [
            definition for alternative in alternatives for definition in _list_definitions(alternative)
        ]
        for definition in definitions:
            if repeated_names := sorted(definition.domains.keys() & shared_domains.keys()):
                raise LightningBoundsError(f"The parameter {repeated_names[0]!r} is given twice. Remove one.")
            definition.domains |= shared_domains
        if not any(definition.domains for definition in definitions):
            raise LightningBoundsError(
                "The space is empty: give it a parameter, as in SearchSpace(lr=loguniform(1e-4, 1e-1))."
            )
        self._definitions: Sequence[Definition] = definitions
        super().__init__(complexity)

    @classmethod
    def from_function(
        cls,
        function: "Callable[[Trial], Mapping[str, Any]]",
        *,
        complexity: Callable[[Node], float] | None = None,
    ) -> Self:
        """Return the space that an Optuna define-by-run function describes. It needs the `optuna` extra.

        Args:
            function: `trial -> dict` of a candidate's values, which must depend only on the trial's suggestions. It
                is also called on random trials to find the parameters. It may reject a trial by raising `TrialPruned`.
            complexity: `candidate -> number`, for `rule="one_se"` and for ties.

        Raises:
            TypeError: If `function` does not return a dict.
            ValueError: If it suggests no parameter, or returns different values for the same suggestions.

        Example:
            >>> import random
            >>> def suggest_parameters(trial):
            ...     depth = trial.suggest_int("depth", 1, 3)
            ...     return {"widths": [trial.suggest_int(f"width_{i}", 8, 64) for i in range(depth)]}
            >>> list(SearchSpace.from_function(suggest_parameters).sample(random.Random(0)))
            ['widths']
        """
        if not callable(function):
            raise ArgumentTypeError(f"`function` must be a function (trial) -> dict, but got {function!r}.")
        import_optional("optuna")
        from lightning_bounds.selection.spaces._function_definition import FunctionDefinition

        space = cls.__new__(cls)
        space._definitions = [FunctionDefinition(function)]
        candidate = space.sample(random.Random(0))
        if not candidate.coordinates:
            raise LightningBoundsError(
                f"{space!r} has no parameter. Call trial.suggest_float or the like in it."
            )
        if not space.find_candidates([space.key(candidate)]):
            raise LightningBoundsError(
                f"{space!r} returned different values for the same suggestions, so a search could not be resumed. "
                "Compute the values from trial.suggest_float and the like alone."
            )
        BuiltInSpace.__init__(space, complexity)
        return space

    def __repr__(self) -> str:
        if self.function is not None:
            return self._format_repr(self._definitions[0]).replace("(", ".from_function(", 1)
        if len(self._definitions) == 1:
            return self._format_repr(self._definitions[0])
        return self._format_repr(f"[{', '.join(f'({definition!r})' for definition in self._definitions)}]")

    def __iter__(self) -> Iterator[Node]:
        """Iterate over the candidates. Raise unless `size` is finite."""
        if self.size == math.inf:
            raise LightningBoundsError(
                f"The candidates of {self!r} cannot be listed. Draw some with its `sample` method."
            )
        return (
            SampledCandidate(alternative, point)
            for alternative, definition in enumerate(self._definitions)
            for point in definition.iterate_points()
        )

    @property
    def size(self) -> float:
        """The number of candidates. It is `inf` for a continuous parameter, and for a function."""
        return sum(definition.size for definition in self._definitions)

    @property
    def function(self) -> Callable[..., Any] | None:
        """The function that was passed to `from_function`, or None."""
        return getattr(self._definitions[0], "function", None)

    def above(self, node: Node) -> list[Node]:
        """Return an empty list, since the candidates are unordered."""
        return []

    def below(self, node: Node) -> list[Node]:
        """Return an empty list, since the candidates are unordered."""
        return []

    def sample(self, rng: random.Random) -> Node:
        """Return a candidate of a uniformly random alternative, drawn from its distributions with `rng`."""
        alternative = rng.randrange(len(self._definitions))
        return SampledCandidate(alternative, self._definitions[alternative].sample_point(rng))

    def suggest_candidate(self, trial: "Trial") -> Node:
        """Return the candidate that the Optuna `trial` suggests."""
        indices = list(range(len(self._definitions)))
        alternative = trial.suggest_categorical(_ALTERNATIVE_PARAMETER, indices) if indices[1:] else 0
        point = self._definitions[alternative].suggest_point(trial, self._get_prefix(alternative))
        return SampledCandidate(alternative, point)

    def match_values(self, values: Mapping[str, Any], is_same: ValueComparator) -> list[Node]:
        """Return a list of the first candidate that agrees with `values`, or an empty list, as for any function."""
        points = (definition.find_point(values, is_same) for definition in self._definitions)
        return [SampledCandidate(index, point) for index, point in enumerate(points) if point is not None][:1]

    def get_trial_parameters(self, node: Node) -> dict[str, Any]:
        """Return the parameters of the Optuna trial for which `suggest_candidate` returns `node`."""
        prefix = self._get_prefix(node.alternative)
        return ({_ALTERNATIVE_PARAMETER: node.alternative} if prefix else {}) | {
            prefix + name: domain.to_trial_value(node.coordinates[name])
            for name, domain in self.get_domains(node).items()
        }

    def get_domains(self, node: Node) -> Mapping[str, Domain]:
        """Return the domain of each parameter that was sampled for `node`."""
        return self._definitions[node.alternative].build_point(node.coordinates).domains

    def iterate_examples(self) -> Iterator[Node]:
        """Yield fixed candidates that together show every parameter and every listed value."""
        return iter(self._examples)

    def sort_key(self, node: Node) -> SortKey:
        """Return the alternative and the coordinates of `node`. Raise unless this space created `node`."""
        if not isinstance(node, SampledCandidate):
            raise ArgumentTypeError(
                f"A candidate of a SearchSpace must come from its `sample` method or a search, but got {node!r}."
            )
        return node.alternative, tuple(node.coordinates.items())

    def key(self, node: Node) -> str:
        """Return JSON text of the coordinates and values of `node`, from which `find_candidates` rebuilds it."""
        return json.dumps([*self.sort_key(node), encode_candidate(node)])

    def find_candidates(self, keys: Collection[str]) -> dict[str, Node]:
        """Rebuild the candidates from their `keys`, and omit those whose values are no longer the same."""
        candidates = {}
        for key in keys:
            with suppress(Exception):  # A function that has changed may raise anything.
                alternative, coordinates, _ = json.loads(key)
                point = self._definitions[alternative].build_point(dict(coordinates))
                if self.key(candidate := SampledCandidate(alternative, point)) == key:
                    candidates[key] = candidate
        return candidates

    @cached_property
    def _examples(self) -> list[Node]:
        rng = random.Random(0)
        return [
            SampledCandidate(alternative, point)
            for alternative, definition in enumerate(self._definitions)
            for point in definition.iterate_examples(rng)
        ]

    def _compute_default_complexity(self, candidate: Node) -> int:
        """Return 0, since a learning rate or a kernel has no complexity."""
        return 0

    def _get_prefix(self, alternative: int) -> str:
        """Return the prefix of the trial parameters of `alternative`. Alternatives may give one name two domains."""
        return f"{alternative}/" if len(self._definitions) > 1 else ""


def _list_definitions(alternative: object) -> list[ProductDefinition]:
    """Return new definitions for `alternative`, a dict of parameters or a `SearchSpace` without a function."""
    if isinstance(alternative, Mapping):
        return [ProductDefinition(alternative)]
    if isinstance(alternative, SearchSpace) and alternative.function is None:
        return [ProductDefinition(vars(definition)["domains"]) for definition in alternative._definitions]
    raise ArgumentTypeError(
        f"`parameters` must be a dict, or a list of dicts or SearchSpaces, but got {alternative!r}. "
        "Pass a function to SearchSpace.from_function, and choose among any alternatives inside it."
    )
