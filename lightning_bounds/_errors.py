"""The exceptions that the package raises for invalid input."""


class LightningBoundsError(ValueError):
    """The base class of the errors raised for an invalid argument, module, dataset or file.

    Example:
        >>> import lightning_bounds as lb
        >>> try:
        ...     lb.GeneralizationBounds(delta=2)
        ... except lb.LightningBoundsError as error:
        ...     print(error)
        delta must lie strictly between 0 and 1, such as 0.05, but got 2.
    """


class ArgumentTypeError(LightningBoundsError, TypeError):
    """An argument has a type that is not accepted."""


class SelectionError(LightningBoundsError, RuntimeError):
    """A model selection has started, but cannot select or install the best candidate."""
