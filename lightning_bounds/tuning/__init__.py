"""Execution of the cross-validation jobs of ``ModelSelection``, from a candidate to its score on each fold."""
