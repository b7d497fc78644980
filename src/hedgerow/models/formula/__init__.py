"""Model formulas: `syntax` parses R's notation into `terms`, which are made of `variables`."""
