"""Application of a Grid's axes to a module, its optimizer and its data."""
