"""The error that users can act on."""


class InputError(ValueError):
    """Data or settings that cannot be used. The message names the place, the cause and the way out.

    Example:
        >>> try:
        ...     corpus = Corpus.load("corpus")
        ... except InputError as error:
        ...     print(error)
    """
