"""Construction of each candidate's LightningModule, and installation of the winner in the user's module."""
