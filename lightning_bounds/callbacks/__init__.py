"""The Lightning callbacks ``GeneralizationBounds``, ``CrossValidation`` and ``ModelSelection``."""
