"""Search for slices: rules on one or two columns under which the loss is significantly higher than overall."""
